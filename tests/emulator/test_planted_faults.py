"""The witnesses are only worth something if they fail when the emulator misreads the manual."""

import inspect
import re
import textwrap

import pytest

from convgen.emulator import kernel, scalars, tensor_map
from convgen.emulator.barriers import BlockBarrier
from convgen.emulator.global_memory import GlobalMemory
from convgen.emulator.instructions import convert, matrix, synchronise, warp, wgmma
from convgen.emulator.tensor_map import TensorMap
from convgen.errors import KernelFault
from tests.emulator.witnesses import WITNESSES

# The function, a piece of its source, what to plant there, and a witness that must object.
FAULTS = [
    (matrix.accumulator, "position >> 1 & 1", "position >> 1 & 1 ^ 1", "mma-f16"),
    (matrix.accumulator, "+ (position & 1)", "+ (position & 1 ^ 1)", "wgmma-tf32"),
    (
        matrix.assemble,
        "position % height, :, position // height",
        "~position % height, :, position // height",
        "mma-tf32",
    ),
    (
        matrix.assemble,
        "position % height, :, position // height",
        "position // 2, :, position % 2",
        "wgmma-a-in-registers",
    ),
    (matrix.to_registers, "-1, 4, WARP)", "-1, WARP, 4).swapaxes(2, 3)", "mma-f16"),
    (matrix.to_rows, "[:, :, position]", "[:, :, position ^ 1]", "tma-swizzle-128"),
    (matrix.transpose, ".swapaxes(1, 2)", "", "mma-bf16-transposed"),
    (scalars.factors, "<< 16", "<< 15", "mma-bf16-transposed"),
    (scalars.factors, "0xFFFFE000", "0x7FFFE000", "mma-tf32"),
    (convert.convert, "[one(low), one(high)]", "[one(high), one(low)]", "tma-swizzle-64"),
    (convert.convert_float8, "[one(b), one(a)]", "[one(a), one(b)]", "e4m3-from-f32"),
    (scalars.factors, "packed.view(np.uint8)", "packed.view(np.uint8) & 127", "wgmma-s8"),
    (warp.shuffle, "lane ^ b", "lane | b", "shuffles"),
    (wgmma.operand_cells, "(0, 16, 32)", "(0, 32, 16)", "wgmma-f16-two-warpgroups"),
    (wgmma.operand_cells, "SWIZZLE_SPANS[", "(16, 32, 64, 128)[", "tma-swizzle-32"),
    (wgmma.operand_cells, "cell // 2 * span", "cell // 2 * 128", "tma-swizzle-64"),
    (wgmma.operand_cells, "cell % 2 *", "cell % 2 * 2 *", "wgmma-tf32"),
    (wgmma.operand_cells, "// span * leading", "// span * stride", "wgmma-bf16-transposed"),
    (wgmma.operand_cells, "cell // 8 * stride", "cell // 8 * leading", "wgmma-bf16-transposed"),
    (
        wgmma.operand_cells,
        "swizzle(start + offsets, span)",
        "(start + swizzle(offsets, span))",
        "tma-swizzle-128",
    ),
    (wgmma.multiply, "warps.stop) % 4", "warps.stop) // 2 % 4", "wgmma-f16-two-warpgroups"),
    (wgmma.multiply, "a_transposed, b_transposed =", "b_transposed, a_transposed =", "tma-swizzle-64"),
    (tensor_map.swizzle, ">> 3", ">> 4", "im2col-swizzle-128"),
    (tensor_map.swizzle, "addresses >> 3", "addresses // span * 16", "im2col-swizzle-32"),
    (TensorMap.span.fget, "SWIZZLE_SPANS[", "(16, 128, 64, 32)[", "im2col-swizzle-32"),
    (TensorMap.pieces, "(row < extent)", "(row < extent - 1)", "tma-swizzle-128"),
    (TensorMap.pieces, "(columns < width)", "(columns <= width)", "tma-tf32"),
    (TensorMap.tile_rows, "+ row *", "+ row[::-1] *", "tma-swizzle-32"),
    (TensorMap.im2col_rows, "lower + position", "position", "im2col-swizzle-128"),
    (TensorMap.im2col_rows, "- 1 + upper", "- 1 - upper", "im2col-swizzle-128"),
    (TensorMap.im2col_rows, "[axis - 1]", "[2 - axis]", "im2col-swizzle-128"),
    (TensorMap.im2col_rows, "self.steps[axis]", "self.steps[3 - axis]", "im2col-swizzle-128"),
    (
        TensorMap.im2col_rows,
        "self.lower, self.upper",
        "self.lower[::-1], self.upper[::-1]",
        "im2col-swizzle-128",
    ),
    (synchronise.block_barrier, '"arrive", "red")', '"arrive", "red").replace("arrive", "sync")', "arrival"),
    (BlockBarrier.settle, "present == self._expected", "present >= WARP", "arrival"),
    (
        synchronise.block_barrier,
        "number = d.source(operands[0]",
        "number = d.source(operands[-1]",
        "counted-votes",
    ),
    (synchronise.block_barrier, "ayes == voters", "ayes == lanes.shape[1]", "counted-votes"),
    (synchronise.block_barrier, "ayes > 0", "ayes > 1", "counted-votes"),
    (synchronise.wait_for_earlier_launches, "Kind.GRID_WAIT", "Kind.DEVICE_FENCE", "dependent-launch"),
    (GlobalMemory.load, " and allocation.written_by_a_kernel", "", "dependent-launch"),
]


def forget():
    kernel.load.cache_clear()
    wgmma.operand_cells.cache_clear()


def planted(function, right, wrong):
    """The function's code with one piece changed."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1, f"{right!r} no longer stands once in {function.__name__}"
    namespace = {}
    exec(re.sub(r"\A(@.*\n)*", "", source.replace(right, wrong)), function.__globals__, namespace)
    return namespace[function.__name__].__code__


@pytest.mark.parametrize(
    ("function", "right", "wrong", "witness"), FAULTS, ids=[fault[2] for fault in FAULTS]
)
def test_a_witness_objects(function, right, wrong, witness, monkeypatch, request):
    function = inspect.unwrap(function)
    request.addfinalizer(forget)
    forget()
    monkeypatch.setattr(function, "__code__", planted(function, right, wrong))
    with pytest.raises((AssertionError, KernelFault)):
        WITNESSES[witness]()
