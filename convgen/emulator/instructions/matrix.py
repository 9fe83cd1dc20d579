"""A warp's matrix instructions: ldmatrix, stmatrix, movmatrix and mma.

A register of fragments holds an 8 by 8 matrix of halves, or 8 by 4 of words, row by row across the warp:
lane 4g + t has word t of row g.
"""

import numpy as np

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.instructions import spaces
from convgen.emulator.lanes import WARP, Fault, Lanes
from convgen.emulator.scalars import TYPES, Array, factors, join, split

ROW = 16  # bytes
MAX_FRAGMENTS = 48
FACTOR_BYTES = {"u8": 1, "s8": 1, "e4m3": 1, "f16": 2, "bf16": 2, "tf32": 4}


def collective(d: Decoder) -> None:
    d.need("sync")
    d.need("aligned")
    d.whole_warps = True


def require_whole_warps(lanes: Lanes) -> None:
    if not lanes.whole_warps:
        raise Fault("only part of a warp runs an instruction that needs all 32 lanes")


def transpose(matrices: Array) -> Array:
    """Transposes each run of 64 halves, as an 8 by 8 matrix."""
    halves = np.ascontiguousarray(matrices).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(halves.swapaxes(1, 2)).view(matrices.dtype).reshape(matrices.shape)


def to_registers(rows: Array) -> Array:
    """From (blocks, threads, 16 bytes), where lane 8j + i has row i of matrix j, to (4, blocks, threads)."""
    matrices = rows.view(np.uint32).reshape(len(rows), -1, 4, WARP)
    return matrices.transpose(2, 0, 1, 3).reshape(4, len(rows), -1)


def to_rows(registers: list[Array], lanes: Lanes) -> Array:
    blocks, threads = lanes.shape
    matrices = np.zeros((blocks, threads // WARP, 4, WARP), np.uint32)
    for position, register in enumerate(registers):
        matrices[:, :, position] = lanes.widen(register).reshape(len(register), -1, WARP)
    return matrices.view(np.uint8).reshape(blocks, threads, ROW)


@handles("ldmatrix", "stmatrix")
def move_matrices(d: Decoder) -> Run:
    collective(d)
    d.need("m8n8")
    d.need("b16")
    count, transposed, space = int(d.need("x1", "x2", "x4")[1]), d.take("trans"), spaces.take_space(d)
    loads = d.name == "ldmatrix"
    fragments, place = d.operands(2)[:: 1 if loads else -1]
    address = d.address(place)
    writers = [d.target(item, "b32") for item in d.items(fragments, count)] if loads else []
    sources = [] if loads else [d.source(item, "b32") for item in d.items(fragments, count)]

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        require_whole_warps(lanes)
        addressing = lanes if count == 4 else lanes.like(lanes.mask & (cohort.thread % WARP < 8 * count))
        addresses = spaces.in_shared(space, address(registers), addressing)
        if loads:
            rows = spaces.load(cohort, "shared", addresses, ROW, addressing)
            for write, value in zip(
                writers, to_registers(transpose(rows) if transposed else rows), strict=False
            ):
                write(registers, value)
        else:
            rows = to_rows([source(registers) for source in sources], lanes)
            spaces.store(cohort, "shared", addresses, transpose(rows) if transposed else rows, addressing)

    return run


@handles("movmatrix")
def transpose_matrix(d: Decoder) -> Run:
    collective(d)
    for modifier in ("m8n8", "trans", "b16"):
        d.need(modifier)
    target, source = d.operands(2)
    write, read = d.target(target, "b32"), d.source(source, "b32")
    return lambda cohort, registers, lanes: write(registers, transpose(lanes.widen(read(registers))))


def assemble(fragments: list[Array], height: int, type_name: str, lanes: Lanes) -> Array:
    """The matrix (blocks, warps, 8 * height, k) in registers that go down it first, and then along k."""
    blocks, threads = lanes.shape
    words = np.empty((blocks, threads // WARP, height, 8, len(fragments) // height), np.complex128)
    for position, fragment in enumerate(fragments):
        rows = np.ascontiguousarray(lanes.widen(fragment)).view(np.complex128).reshape(len(fragment), -1, 8)
        words[:, :, position % height, :, position // height] = rows
    return factors(words, type_name).reshape(blocks, threads // WARP, 8 * height, -1)


def accumulator(product: Array, position: int) -> Array:
    """Register `position` of a result (blocks, warps, 16, n), as (blocks, warps, 8, 4)."""
    row, column = 8 * (position >> 1 & 1), 8 * (position >> 2) + (position & 1)
    return product[:, :, row : row + 8, column : column + 7 : 2]


def _operand(cohort: Cohort, fragments: list[Array], height: int, type_name: str, lanes: Lanes) -> Array:
    """A tile's fragments each feed several products, so the latest few are kept in assembled form."""
    key = (height, type_name, *map(id, fragments))
    if key not in cohort.fragments:
        if len(cohort.fragments) >= MAX_FRAGMENTS:
            del cohort.fragments[next(iter(cohort.fragments))]
        matrix = assemble(fragments, height, type_name, lanes)
        # Holding the fragments keeps their ids from being used again.
        cohort.fragments[key] = (
            fragments,
            matrix if height == 2 else np.ascontiguousarray(matrix.swapaxes(2, 3)),
        )
    return cohort.fragments[key][1]


def factor_types(d: Decoder, result: str) -> tuple[str, str]:
    """Of A and of B, which differ at most in being signed."""
    if result == "s32":
        return d.need("u8", "s8"), d.need("u8", "s8")
    factor = d.need("f16", "bf16", "tf32", "e4m3")
    return factor, d.need(factor)


@handles("mma")
def multiply(d: Decoder) -> Run:
    collective(d)
    depth = int(d.need("m16n8k32", "m16n8k16", "m16n8k8", "m16n8k4").partition("k")[2])
    result = d.need("f32", "f16", "s32")
    factor, b_factor = factor_types(d, result)
    for modifier in ("row", "col", result):
        d.need(modifier)
    saturates = result == "s32" and d.take("satfinite")
    slices = depth * FACTOR_BYTES[factor] // ROW
    if slices not in (1, 2):
        raise Fault(f"this shape does not exist for .{factor}")
    count, held = (2, "b32") if result == "f16" else (4, result)
    target, left, right, addend = d.operands(4)
    a = [d.word(item) for item in d.items(left, 2 * slices)]
    b = [d.word(item) for item in d.items(right, slices)]
    c = [d.source(item, held) for item in d.items(addend, count)]
    writers = [d.target(item, held) for item in d.items(target, count)]

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        require_whole_warps(lanes)
        rows, columns = [source(registers) for source in a], [source(registers) for source in b]
        product = _operand(cohort, rows, 2, factor, lanes) @ _operand(cohort, columns, 1, b_factor, lanes)
        if result == "s32":  # 32 products of bytes are exact in float32
            product = product.astype(np.int64 if saturates else np.int32)
        addends = [source(registers) for source in c]
        if result == "f16":
            addends = [split(pair, TYPES["f16"])[..., half] for pair in addends for half in (0, 1)]
        sums = [accumulator(product, n).reshape(lanes.shape) + value for n, value in enumerate(addends)]
        if result == "f16":
            halves = [value.astype(np.float16) for value in sums]
            sums = [join(halves[n : n + 2]).view(np.uint32)[..., 0] for n in (0, 2)]
        if saturates:
            sums = [value.clip(-(2**31), 2**31 - 1).astype(np.int32) for value in sums]
        for write, value in zip(writers, sums, strict=True):
            write(registers, value)

    return run
