"""Logic, shifts and bit fields. NumPy's shifts saturate past the width, as PTX's do."""

import numpy as np

from convgen.emulator.decoder import Decoder, Run, handles
from convgen.emulator.scalars import BITS, INTEGERS, TYPES, Array, bits_of, split

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@handles(*LOGIC)
def logic(d: Decoder) -> Run:
    name = d.need(*BITS, "pred")
    return d.compute(LOGIC[d.name], name, name, name)


@handles("not", "cnot")
def invert(d: Decoder) -> Run:
    name = d.need(*BITS, "pred")
    return d.compute(np.invert if d.name == "not" else lambda a: (a == 0).astype(a.dtype), name, name)


@handles("lop3")
def look_up(d: Decoder) -> Run:
    name, table = d.need("b32"), d.constant(d.operands(5)[4], range(256))

    def function(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result = result | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
        return result

    return d.compute(function, *[name] * 5)


@handles("shl", "shr")
def shift(d: Decoder) -> Run:
    name = d.need(*BITS, *INTEGERS)
    dtype, function = TYPES[name], np.left_shift if d.name == "shl" else np.right_shift
    if dtype == np.uint32:
        return d.compute(function, name, name, "u32")
    return d.compute(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), name, name, "u32")


def _pair(low: Array, high: Array) -> Array:
    pair: Array = high.astype(np.uint64) << 32 | low
    return pair


@handles("shf")
def funnel_shift(d: Decoder) -> Run:
    left, wraps, name = d.need("l", "r") == "l", d.need("wrap", "clamp") == "wrap", d.need("b32")

    def function(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wraps else np.minimum(count, 32)
        shifted: Array = _pair(low, high) >> (32 - count if left else count)
        return shifted.astype(np.uint32)

    return d.compute(function, *[name] * 4)


@handles("prmt")
def permute(d: Decoder) -> Run:
    def function(a: Array, b: Array, selector: Array) -> Array:
        pool, result = _pair(a, b), np.zeros_like(a)
        for position in range(4):
            choice = selector >> 4 * position
            byte = (pool >> 8 * (choice & 7)).astype(np.uint32) & 0xFF
            if np.count_nonzero(choice & 8):
                byte = np.where(choice & 8, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * position
        return result

    return d.compute(function, *[d.need("b32")] * 4)


def _low_ones(count: Array, like: Array) -> Array:
    ones: Array = ~(~np.zeros((1, 1), like.dtype) << count.astype(like.dtype))
    return ones


@handles("bfe")
def extract_field(d: Decoder) -> Run:
    name = d.need("u32", "u64", "s32", "s64")

    def function(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        ones = _low_ones(length, a)
        field: Array = a >> start & ones
        if name[0] == "s":
            field = np.where((a >> start + length - 1 & 1 != 0) & (length > 0), field | ~ones, field)
        return field

    return d.compute(function, name, name, "u32", "u32")


@handles("bfi")
def insert_field(d: Decoder) -> Run:
    name = d.need("b32", "b64")

    def function(field: Array, base: Array, start: Array, length: Array) -> Array:
        ones = _low_ones(length & 0xFF, base) << (start & 0xFF)
        inserted: Array = base & ~ones | field << (start & 0xFF) & ones
        return inserted

    return d.compute(function, name, name, name, "u32", "u32")


def _bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    length: Array = np.bitwise_count(a).astype(np.uint32)
    return length


@handles("popc")
def population(d: Decoder) -> Run:
    return d.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", d.need("b32", "b64"))


@handles("clz")
def leading_zeros(d: Decoder) -> Run:
    return d.compute(lambda a: 8 * a.itemsize - _bit_length(a), "u32", d.need("b32", "b64"))


@handles("bfind")
def highest_bit(d: Decoder) -> Run:
    as_shift = d.take("shiftamt")

    def function(a: Array) -> Array:
        length = _bit_length(bits_of(np.where(a < 0, ~a, a)))
        return np.where(length > 0, 8 * a.itemsize - length if as_shift else length - 1, np.uint32(2**32 - 1))

    return d.compute(function, "u32", d.need("u32", "u64", "s32", "s64"))


@handles("brev")
def reverse(d: Decoder) -> Run:
    name = d.need("b32", "b64")
    return d.compute(
        lambda a: REVERSED_BYTES.take(split(a, TYPES["u8"])[..., ::-1]).view(a.dtype)[..., 0], name, name
    )


@handles("bmsk")
def field_mask(d: Decoder) -> Run:
    limit, name = 31 if d.need("wrap", "clamp") == "wrap" else 2**32 - 1, d.need("b32")
    return d.compute(
        lambda start, length: _low_ones(length & limit, start) << (start & limit), name, name, name
    )


@handles("szext")
def extend(d: Decoder) -> Run:
    wraps, name = d.need("wrap", "clamp") == "wrap", d.need("u32", "s32")

    def function(a: Array, length: Array) -> Array:
        spare = (32 - (length & 31 if wraps else np.minimum(length, 32))).astype(a.dtype)
        extended: Array = a << spare >> spare
        return extended

    return d.compute(function, name, name, "u32")
