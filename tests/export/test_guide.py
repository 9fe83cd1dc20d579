"""docs/export.md, as written. Its programs then run in the emulator, behind the stand-in runtime."""

import ctypes
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from convgen.cli import app
from tests.export.standin_runtime import emulated, link, needs_nvcc, run

pytestmark = needs_nvcc

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "export.md").read_text()
BUILD, NVCC, CMAKE = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
(MAIN,) = re.findall(r"```cpp\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    for name in ("specs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)

    def execute(script):
        """Python's commands stay in this process, which saves starting another for each."""
        for line in script.splitlines():
            command, *arguments = shlex.split(line)
            if command == "convgen":
                app(arguments, standalone_mode=False)
            elif command == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                run("sh", "-c", line)

    return execute


def test_one_nvcc_line(shell, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv(
        "NVCC_APPEND_FLAGS", "--keep -Xcompiler=-fPIC"
    )  # so that its objects can be loaded here
    Path("main.cpp").write_text(MAIN)
    shell(BUILD + NVCC)
    assert not re.search(
        "cuda|nvrtc|cudnn|python", " ".join(re.findall(r"NEEDED.*", run("readelf", "-d", "edges")))
    )

    library = link(tmp_path / "edges.so", "-DWITH_MEMORY", "edges.o", "main.o")
    runtime = emulated(library, "nets/edges")
    assert library.main() == 0, runtime.errors
    printed = capfd.readouterr().out.splitlines()[-1]
    assert f"prints `{printed}`" in GUIDE


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_and_its_self_test(shell, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("CXXFLAGS", "-fPIC")  # so that the same object can be loaded here
    shell(CMAKE)
    (self_test,) = Path("build").glob("**/self_test.cpp.o")
    library = link(tmp_path / "self_test.so", "-DWITH_MEMORY", self_test, "build/libnet.a")
    arguments = (ctypes.c_char_p * 2)(b"self_test", b"nets/block/self_test")
    runtime = emulated(library, "nets/block")
    assert library.main(2, arguments) == 0, runtime.errors

    # It notices one element that is off by 1, and a file that is cut short.
    path = Path("nets/block/self_test/limits.bin")
    limits = np.fromfile(path)
    limits[-2:] += 1
    limits.tofile(path)
    assert library.main(2, arguments) == 1
    limits[:-2].tofile(path)
    assert library.main(2, arguments) == 2
    assert "made for another build" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_self_test_takes_named_sizes(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-fPIC")
    shell(CMAKE.replace("2,64,14,14", "2,64,height,width --size height=5 --size width=9"))
    (self_test,) = Path("build").glob("**/self_test.cpp.o")
    library = link(tmp_path / "self_test.so", "-DWITH_MEMORY", self_test, "build/libnet.a")
    runtime = emulated(library, "nets/block")
    assert library.main(2, (ctypes.c_char_p * 2)(b"self_test", b"nets/block/self_test")) == 0, runtime.errors


def test_a_deep_net_needs_a_tolerance(shell, capfd):
    layers = '[[layers]]\nop = "conv"\nout_channels = 32\nkernel_size = 3\npadding = 1\n' * 6
    Path("deep.toml").write_text(
        f'input = [1, 32, 4, 4]\ndtype = "float16"\nlayout = "channels_last"\n{layers}'
    )
    with pytest.raises(SystemExit):
        shell("convgen build deep.toml -o nets\npython examples/cmake/oracle_values.py nets/deep")
    assert "pass --tolerance" in capfd.readouterr().err

    shell("python examples/cmake/oracle_values.py nets/deep --tolerance 0.02")
    low, high = np.fromfile("nets/deep/self_test/limits.bin").reshape(-1, 2).T
    np.testing.assert_allclose((high - low) / 2, 0.02 * np.sqrt(np.mean(np.square((high + low) / 2))))
