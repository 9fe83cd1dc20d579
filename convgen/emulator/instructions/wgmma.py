"""A warpgroup's asynchronous matrix product. Warp w of the four computes rows 16w to 16w + 15."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NoReturn, cast

import numpy as np

from convgen.emulator.clocks import MAX_PENDING_GROUPS, Kind
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.instructions import matrix
from convgen.emulator.lanes import WARP, Fault, Lanes, in_warps
from convgen.emulator.scalars import TYPES, Array, DType, factors
from convgen.emulator.syntax import Vector
from convgen.emulator.tensor_map import swizzle

CHUNK = 16
SWIZZLE_SPANS = (16, 128, 64, 32)  # by a descriptor's top two bits: not the order that tensor maps use
SHAPES = {f"m64n{width}k{depth}": (width, depth) for width in range(8, 257, 8) for depth in (8, 16, 32)}


@dataclass(eq=False)
class Accumulator:
    """A result that is still under way. It stays a matrix, which is what the next wgmma wants."""

    values: Array  # (blocks, warps, 16, n)
    first_warp: int
    time: int


class Pending:
    """Stands in a register until the wait. Any instruction that looks at it faults."""

    __slots__ = ("position", "product")

    def __init__(self, product: Accumulator, position: int) -> None:
        self.product = product
        self.position = position

    def __getattr__(self, name: str) -> NoReturn:
        raise Fault("an accumulator is used before the wgmma.wait_group that covers it")


@lru_cache(maxsize=512)
def operand_cells(descriptor: int, rows: int, transposed: bool) -> Array:
    """The 16-byte cells of shared memory that hold an operand: sixteen for each eight rows."""
    if descriptor >> 49 & 7:
        raise Fault("a descriptor with a base offset is not supported")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span = SWIZZLE_SPANS[descriptor >> 62]
    group, cell = np.ogrid[: rows // 8, :16]
    if not transposed:  # a cell is half of one row
        offsets = group * stride + cell // 2 * span + cell % 2 * (leading if span == CHUNK else CHUNK)
    elif span == CHUNK:  # a cell is one k of all eight rows
        offsets = group * stride + cell % 8 * CHUNK + cell // 8 * leading
    else:
        offsets = (
            group * CHUNK % span + group * CHUNK // span * leading + cell % 8 * span + cell // 8 * stride
        )
    return swizzle(start + offsets, span) // CHUNK


def _fetch(
    cohort: Cohort, descriptor: int, rows: int, transposed: bool, type_name: str, lanes: Lanes, is_a: bool
) -> Array:
    """An operand as (blocks, rows, k). Each warp reads all of B, but only its own quarter of A."""
    cells = operand_cells(descriptor, rows, transposed)
    shared = cohort.shared
    key = (descriptor, rows, transposed, is_a, lanes)
    if (access := cohort.wgmma_reads.get(key)) is None:
        for cell in (cells.min(), cells.max()):
            shared.check_range(np.full((1, 1), cell * CHUNK), CHUNK, CHUNK, lanes)
        touched = cells.reshape(4, -1)[cohort.thread // WARP % 4] if is_a else cells.reshape(1, 1, -1)
        access = shared.access(CHUNK, lanes.mask & (cohort.thread % WARP == 0), touched)
        if access.same_in_all_blocks:
            cohort.wgmma_reads[key] = access
    shared.note_read(access, cohort.tick(), Kind.WGMMA)
    values = factors(shared.cells(CHUNK).take(cells, axis=1), type_name)
    if transposed:
        values = values.reshape(len(values), -1, 16, 8).swapaxes(2, 3)
    return values.reshape(len(values), rows, -1)


def _addend(values: list[Any], warps: slice) -> Array | None:
    """The accumulators as a matrix, if they are exactly the result of a wgmma that is under way."""
    product = values[0].product if isinstance(values[0], Pending) else None
    if not product or product.values.shape[3] != 2 * len(values):
        return None
    if not all(type(v) is Pending and v.product is product and v.position == n for n, v in enumerate(values)):
        return None
    return product.values[:, warps.start - product.first_warp : warps.stop - product.first_warp]


def _gather_accumulators(values: list[Array], warps: slice, lanes: Lanes, dtype: DType) -> Array:
    gathered = np.empty((lanes.shape[0], warps.stop - warps.start, 16, 2 * len(values)), dtype)
    for position, value in enumerate(values):
        fragments = in_warps(lanes.widen(value.view(dtype)))[:, warps]
        matrix.accumulator(gathered, position)[...] = fragments.reshape(len(fragments), -1, 8, 4)
    return gathered


@handles("wgmma.mma_async")
def multiply(d: Decoder) -> Run:
    matrix.collective(d)
    if not (shape := d.take(*SHAPES)):
        raise Fault("this shape is not supported")
    (width, depth), result = SHAPES[shape], d.need("f32", "s32")
    (factor, b_factor), whole, dtype = matrix.factor_types(d, result), result == "s32", TYPES[result]
    if depth * matrix.FACTOR_BYTES[factor] != 2 * CHUNK or (whole and width > 24 and width % 16):
        raise Fault(f"this shape does not exist for .{factor}")
    saturates = whole and d.take("satfinite")
    target, left, right, keep, *flags = d.operands(4, 8)
    in_registers = isinstance(left, Vector)
    d.operands(4 if whole else 6 if depth != 16 else 7 if in_registers else 8)
    sign = prod(d.constant(flag, (1, -1)) for flag in flags[:2])
    a_transposed, b_transposed = [False, False, *(d.constant(flag, (0, 1)) == 1 for flag in flags[2:])][-2:]
    read_a = [d.source(item, "b32") for item in d.items(left, 4)] if in_registers else [d.source(left, "u64")]
    read_b, read_keep = d.source(right, "u64"), d.source(keep, "pred")
    accumulators = [d.register(item) for item in d.items(target, width // 2)]
    if any(d.names.bits[number] != 32 for number in accumulators):
        raise Fault("the accumulators must be 32-bit registers")
    d.defines += accumulators

    def operand_a(cohort: Cohort, registers: Registers, lanes: Lanes, warps: slice) -> Array:
        if in_registers:
            return matrix.assemble([read(registers) for read in read_a], 2, factor, lanes)[:, warps]
        a = np.zeros((lanes.shape[0], warps.stop - warps.start, 16, depth), np.float32)
        for descriptor, part in lanes.by_value(read_a[0](registers)):
            quarters = _fetch(cohort, descriptor, 64, a_transposed, factor, part, is_a=True).reshape(
                -1, 4, 16, depth
            )
            np.copyto(
                a, quarters[:, np.arange(warps.start, warps.stop) % 4], where=part.warps[:, warps, None, None]
            )
        return a

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        matrix.require_whole_warps(lanes)
        if cohort.shape[1] < 4 * WARP:
            raise Fault("a wgmma needs a warpgroup of 128 threads")
        present = np.flatnonzero(lanes.warps.any(axis=0))
        warps = slice(int(present[0]), int(present[-1]) + 1)
        held = [registers[number] for number in accumulators]
        addend = _addend(held, warps)
        if addend is None or in_registers:
            lanes.require(
                cohort.wgmma_fenced, "missing wgmma.fence before a wgmma that takes ordinary registers"
            )

        a = operand_a(cohort, registers, lanes, warps)
        values = np.empty((*a.shape[:3], width), np.float32)
        for descriptor, part in lanes.by_value(read_b(registers)):
            b = _fetch(cohort, descriptor, width, b_transposed, b_factor, part, is_a=False)
            product = (sign * a.reshape(len(a), -1, depth) @ b.swapaxes(1, 2)).reshape(values.shape)
            values = product if part is lanes else np.where(part.warps[:, warps, None, None], product, values)
        # 32 products of bytes are exact in float32.
        values = values.astype(np.int64 if saturates else dtype, copy=False)
        if keeping := lanes.where(read_keep(registers)):
            addend = _gather_accumulators(held, warps, lanes, dtype) if addend is None else addend
            np.add(values, addend, out=values, where=keeping is lanes or keeping.warps[:, warps, None, None])
        if saturates:
            values = values.clip(-(2**31), 2**31 - 1).astype(dtype)
        pending = Accumulator(values, warps.start, cohort.clocks.now)
        for position, number in enumerate(accumulators):
            registers[number] = cast(Array, Pending(pending, position))

    return run


@handles("wgmma.fence")
def fence(d: Decoder) -> Run:
    matrix.collective(d)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        cohort.wgmma_fenced = cohort.wgmma_fenced | lanes.mask

    return run


@handles("wgmma.commit_group")
def commit(d: Decoder) -> Run:
    matrix.collective(d)
    return lambda cohort, registers, lanes: cohort.clocks.commit(Kind.WGMMA, lanes)


@handles("wgmma.wait_group")
def wait(d: Decoder) -> Run:
    matrix.collective(d)
    pending = d.constant(d.operands(1)[0], range(MAX_PENDING_GROUPS))

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        cohort.clocks.wait(Kind.WGMMA, lanes, pending)
        cohort.wgmma_fenced = cohort.wgmma_fenced & ~lanes.mask
        finished = lanes.pick(cohort.clocks.finished[:, Kind.WGMMA]).min()
        for number, value in cast(dict[int, object], registers).items():
            if isinstance(value, Pending) and value.product.time <= finished:
                fragments = matrix.accumulator(value.product.values, value.position)
                register = np.zeros((lanes.shape[0], lanes.shape[1] // WARP, 8, 4), fragments.dtype)
                register[:, value.product.first_warp :][:, : fragments.shape[1]] = fragments
                registers[number] = register.reshape(lanes.shape)

    return run
