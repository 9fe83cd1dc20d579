"""The examples in generated/ are what `convgen build` gives today."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {"block": "sm_80", "edges": "sm_80", "hopper_conv": "sm_90"}


@pytest.mark.parametrize(("name", "arch"), EXAMPLES.items())
def test_an_example_is_current(cli, name, arch):
    assert cli("build", ROOT / f"specs/{name}.toml", "--arch", arch).status == 0
    for fresh in Path("generated", name).iterdir():
        committed = (ROOT / fresh).read_text()
        assert committed == fresh.read_text(), f"run: convgen build specs/{name}.toml --arch {arch}"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_example_compiles_with_nvcc(tmp_path):
    source = ROOT / "generated/block/block.cu"
    subprocess.run(["nvcc", "-arch=sm_80", "-c", source, "-o", tmp_path / "block.o"], check=True)
    assert (tmp_path / "block.o").stat().st_size > 0
