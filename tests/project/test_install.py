"""An installed copy, with its templates inside the package, does the main job away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_builds_and_checks_a_spec(tmp_path, way):
    pip, lean = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if way == "wheel":
        run(*pip, "wheel", *lean, "--wheel-dir", tmp_path, ROOT)
    source = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+{ROOT.as_uri()}"
    run(*pip, "install", *lean, "--no-compile", "--target", tmp_path / "site", source)

    shutil.copy(ROOT / "specs/block.toml", tmp_path)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in run(sys.executable, "-c", "import convgen; print(convgen.__file__)", **there)
    command = tmp_path / "site/bin/convgen"
    run(command, "build", "block.toml", "--input-shape", "1,64,8,8", **there)
    assert "passed" in run(command, "check", "generated/block", **there)
