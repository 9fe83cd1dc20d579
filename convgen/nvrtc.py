"""CUDA text to PTX and a cubin, through NVRTC and the cache. No driver or toolkit is needed."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cuda.bindings import nvrtc

from convgen.base import cache
from convgen.errors import CompileError
from convgen.program.target import instruction_set

_OPTIONS = ("--std=c++17", "-lineinfo", "--ptxas-options=-v")
# ptxas only remarks that it ignored setmaxnreg, or made each wgmma wait for the last. Either ruins a kernel.
# The second has a code for each cause, of which C7510 is one.
_RUINOUS_REMARK = re.compile(r".*(\(C7508\)|\(C7510\)|instructions are serialized).*")


@dataclass(frozen=True)
class Usage:
    """What ptxas gave one kernel."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True, repr=False)
class Binary:
    arch: str
    ptx: str
    cubin: bytes
    log: str
    elsewhere: Mapping[str, "Binary"] = field(default_factory=dict, hash=False)  # kernels compiled apart

    def of(self, kernel: str) -> "Binary":
        """The one whose own code holds it."""
        return self.elsewhere.get(kernel, self)

    def beside(self, other: "Binary") -> "Binary":
        """With the kernels of another too."""
        own = dict.fromkeys(re.findall(r"\.entry (\w+)", other.ptx), other)
        return replace(self, elsewhere={**self.elsewhere, **other.elsewhere, **own})

    def usage(self, kernel: str) -> Usage:
        _, _, log = self.of(kernel).log.partition(f"Compiling entry function '{kernel}'")
        report = log.partition("Compiling entry")[0]

        def figure(unit: str) -> int:
            found = re.search(rf"(\d+) {unit}", report)
            return int(found[1]) if found else 0

        return Usage(*map(figure, ("registers", "bytes spill stores", "bytes stack frame", "bytes smem")))


@functools.cache
def version() -> tuple[int, int]:
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except RuntimeError as error:
        raise CompileError(f"NVRTC did not load ({error}); run `pip install nvidia-cuda-nvrtc`") from error
    return major, minor


def capabilities() -> list[int]:
    """The architectures that this NVRTC compiles for, as in 80 for sm_80."""
    version()
    return list(_call(nvrtc.nvrtcGetSupportedArchs)[0])


def compile_cuda(source: str, arch: str, file_name: str = "kernel.cu") -> Binary:
    options = [f"--gpu-architecture={instruction_set(arch)}", *_OPTIONS]
    key = cache.key_of("nvrtc", version(), options, file_name, source)
    entry = cache.read(key)
    if entry is None:
        ptx, cubin, log = _compile(source, file_name, options)
        entry = json.dumps([ptx, log]).encode() + b"\n" + cubin
        cache.write(key, entry)
    text, _, cubin = entry.partition(b"\n")
    ptx, log = json.loads(text)
    return Binary(arch, ptx, cubin, log)


def _compile(source: str, file_name: str, options: list[str]) -> tuple[str, bytes, str]:
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), file_name.encode(), 0, [], [])

    def fetch(size_of: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytearray(_call(size_of, program)[0])
        _call(get, program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)[:-1].decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC refused {file_name} ({status.name}):\n{log}")
        if remark := _RUINOUS_REMARK.search(log):
            raise CompileError(f"ptxas could not build {file_name} as it is written:\n{remark[0]}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)[:-1].decode()
        return ptx, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _call(function: Callable[..., Any], *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return list(results)
