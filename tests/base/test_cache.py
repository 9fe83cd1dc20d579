import subprocess
import sys

import pytest

from convgen import CompileError, nvrtc
from convgen.base import cache
from convgen.compiler.driver import lower_model
from convgen.frontends.source import read_source
from convgen.program.target import PORTABLE

SOURCE = 'extern "C" __global__ void one(float *p) { *p = 1; }'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: pytest.fail("the cache missed"))


def test_sixteen_processes_share_one_entry(folder, monkeypatch):
    script = f"from convgen.nvrtc import compile_cuda; assert compile_cuda({SOURCE!r}, 'sm_80').cubin"
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(16)]
    assert [process.wait() for process in processes] == [0] * 16
    assert len(list(folder.iterdir())) == 1
    forbid_compiling(monkeypatch)
    assert ".entry one" in nvrtc.compile_cuda(SOURCE, "sm_80").ptx


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_mended(folder, monkeypatch, damage):
    first = nvrtc.compile_cuda(SOURCE, "sm_80")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert nvrtc.compile_cuda(SOURCE, "sm_80").cubin == first.cubin
    forbid_compiling(monkeypatch)
    assert nvrtc.compile_cuda(SOURCE, "sm_80").cubin == first.cubin


def test_the_key_covers_source_architecture_options_and_version(folder, monkeypatch):
    nvrtc.compile_cuda(SOURCE, "sm_80")
    nvrtc.compile_cuda(SOURCE + " ", "sm_80")
    nvrtc.compile_cuda(SOURCE, "sm_86")
    monkeypatch.setattr(nvrtc, "_OPTIONS", ("--std=c++17",))
    nvrtc.compile_cuda(SOURCE, "sm_80")
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    nvrtc.compile_cuda(SOURCE, "sm_80")
    assert len(list(folder.iterdir())) == 5


def test_a_cache_that_cannot_be_written_warns_once_and_goes_on_in_memory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVGEN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="CONVGEN_CACHE_DIR") as warnings:
        cache.write("a", b"1")
        cache.write("b", b"2")
    assert len(warnings) == 1
    assert (cache.read("a"), cache.read("b"), cache.read("c")) == (b"1", b"2", None)


def test_a_compile_error_carries_the_line(folder):
    with pytest.raises(CompileError, match=r"kernel\.cu\(2\).*nonsense"):
        nvrtc.compile_cuda("\n__global__ void k() { nonsense; }", "sm_80")


def test_without_nvrtc_source_is_still_emitted_and_compiling_names_the_remedy(monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so.13 not found")

    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", missing)
    monkeypatch.setattr(nvrtc, "version", nvrtc.version.__wrapped__)
    source = lower_model(read_source({"input": [1, 4], "layers": [{"op": "relu"}]}), None, PORTABLE).source
    with pytest.raises(CompileError, match="pip install nvidia-cuda-nvrtc"):
        nvrtc.compile_cuda(source, "sm_80")
