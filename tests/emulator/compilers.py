"""PTX from the compilers in Triton's wheel: Triton, Gluon and LLVM.

`opcodes` are patterns that the PTX must have, or the witness says nothing about them.
"""

import atexit
import functools
import re
import sys
import warnings
from pathlib import Path

import pytest
import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource


def compile_kernel(kernel, signature, constants, capability, opcodes, warps=4):
    compiled = _compile(kernel, tuple(signature), tuple(constants), capability, warps)
    return _having(opcodes, compiled.asm["ptx"]), compiled.metadata


def compile_llvm(name, opcodes):
    llvm.init_targets()
    source = Path(__file__).with_name(name).read_text()
    ptx = llvm.translate_to_asm(source, "nvptx64-nvidia-cuda", "sm_90a", "+ptx80", [], False, False, False)
    return _having(opcodes, ptx)


def _having(opcodes, ptx):
    for opcode in opcodes:
        if not re.search(opcode, ptx):
            pytest.fail(f"the compiler emitted no {opcode}")
    return ptx


@functools.cache
def _compile(kernel, signature, constants, capability, warps):
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature) if kind[0] in "*u"}
    types = dict(zip(kernel.arg_names, (*signature, *["constexpr"] * len(constants)), strict=True))
    values = dict(zip(kernel.arg_names[len(signature) :], constants, strict=True))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, types, values, aligned)
    with warnings.catch_warnings(action="ignore"):
        return triton.compile(
            source, GPUTarget("cuda", capability, 32), {"num_warps": warps, "num_stages": 3}
        )


@atexit.register
def _let_go_of_gluon():
    """Gluon's C++ holds its layout classes for good, and through their modules the types of its builder.

    nanobind would list those as leaks after pytest's last line. Empty modules hold nothing.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.experimental.gluon"):
            vars(module).clear()
