"""Single instructions against Python's own integers and exact fractions."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.support import evaluate

BF16 = ml_dtypes.bfloat16
NAN, INF = math.nan, math.inf


def truncated(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
@pytest.mark.parametrize(
    ("opcode", "model"),
    [
        ("add", lambda a, b, bits: a + b),
        ("sub", lambda a, b, bits: a - b),
        ("mul.lo", lambda a, b, bits: a * b),
        ("mul.hi", lambda a, b, bits: a * b >> bits),
        ("div", lambda a, b, bits: truncated(a, b)),
        ("rem", lambda a, b, bits: a - truncated(a, b) * b),
        ("min", lambda a, b, bits: min(a, b)),
        ("max", lambda a, b, bits: max(a, b)),
    ],
)
def test_integer_arithmetic_at_the_extremes(opcode, model, kind):
    bits = int(kind[1:])
    dtype = np.dtype(f"{kind[0].replace('s', 'i')}{bits // 8}")
    edges = np.array(
        [1, 2, 7, 12345, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 7, 2**bits - 1], f"u{bits // 8}"
    )
    a, b = np.array(list(itertools.product(edges.view(dtype), repeat=2))).T
    expected = [model(x, y, bits) % 2**bits for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert evaluate(f"{opcode}.{kind}", edges.dtype, a, b).tolist() == expected


@pytest.mark.parametrize(
    ("opcode", "inputs", "expected"),
    [
        ("shl.b32", (1, 31), 2**31),
        ("shl.b32", (1, 32), 0),
        ("shr.u32", (2**31, 300), 0),
        ("shr.s32", (2**31, 300), 2**32 - 1),
        ("shf.l.wrap.b32", (0xAABBCCDD, 0x11223344, 40), 0x223344AA),
        ("shf.r.clamp.b32", (0xAABBCCDD, 0x11223344, 40), 0x11223344),
        ("shf.r.wrap.b32", (0xAABBCCDD, 0x11223344, 8), 0x44AABBCC),
        ("prmt.b32", (0x33221100, 0x77665544, 0x5410), 0x55441100),
        ("prmt.b32", (0x3322F100, 0x77665544, 0xA991), 0x00FFFFF1),
        ("bfe.u32", (0xABCD1234, 12, 8), 0xD1),
        ("bfe.s32", (0xABCD1234, 12, 8), 0xFFFFFFD1),
        ("bfe.s32", (0xABCD1234, 28, 8), 0xFFFFFFFA),
        ("bfe.s32", (0xABCD1234, 4, 0), 0),
        ("bfe.u32", (0xABCD1234, 0, 32), 0xABCD1234),
        ("bfi.b32", (0xFFF, 0, 28, 8), 0xF0000000),
        ("bfi.b32", (0x15, 0xFFFFFFFF, 4, 4), 0xFFFFFF5F),
        ("popc.b32", (0xF0F1,), 9),
        ("clz.b32", (0,), 32),
        ("clz.b32", (0x00800001,), 8),
        ("bfind.u32", (0,), 2**32 - 1),
        ("bfind.s32", (0xFFFFFF00,), 7),
        ("bfind.shiftamt.u32", (0x100,), 23),
        ("brev.b32", (0x80000006,), 0x60000001),
        ("dp2a.lo.u32.u32", (0x01000002, 0x09090403, 1), 1031),
        ("dp2a.hi.s32.u32", (0xFFFF0002, 0x03040909, 1), 6),
        ("dp4a.u32.s32", (0x01020304, 0x010101FF, 10), 12),
        ("max.s16x2", (0xFFFF0005, 0x00010002), 0x00010005),
        ("bmsk.clamp.b32", (28, 40), 0xF0000000),
        ("szext.wrap.s32", (0x1F8, 36), 0xFFFFFFF8),
        ("cnot.b32", (0,), 1),
        ("mad.hi.u32", (2**31, 6, 1), 4),
        ("mul24.lo.s32", (0x12FFFFFF, 3), 2**32 - 3),
        ("add.sat.s32", (2**31 - 1, 5), 2**31 - 1),
        ("sad.u32", (3, 10, 100), 107),
        ("max.relu.s32", (2**32 - 1, 2**32 - 2), 0),
        ("cvt.s32.s8", (0x1F0,), 2**32 - 16),
        ("cvt.sat.u8.s32", (300,), 255),
        ("cvt.rna.tf32.f32", (0x3F801000,), 0x3F802000),
        ("cvt.rn.tf32.f32", (0x3F801000,), 0x3F800000),
        ("cvt.rn.f16x2.f32", (0x3F800000, 0xC0000000), 0x3C00C000),
        ("cvt.rn.relu.bf16x2.f32", (0x3F800000, 0xC0000000), 0x3F800000),
        ("fma.rn.f16x2", (0x40003C00, 0x42004000, 0x3C00BC00), 0x47003C00),
        ("max.bf16x2", (0x7FC03F80, 0xBF804000), 0xBF804000),
        ("set.gt.u32.f16x2", (0x40003C00, 0x3C004000), 0xFFFF0000),
        ("set.gt.f16x2.f16x2", (0x40003C00, 0x3C004000), 0x3C000000),
    ],
)
def test_words(opcode, inputs, expected):
    assert evaluate(opcode, np.uint32, *(np.array([value], np.uint32) for value in inputs)) == expected


@pytest.mark.parametrize("table", [0x00, 0x6A, 0x96, 0xE8, 0xFE])
def test_lop3_applied_to_its_defining_constants_gives_its_table(table):
    inputs = (np.array([value], np.uint32) for value in (0xF0, 0xCC, 0xAA))
    assert evaluate("lop3.b32", np.uint32, *inputs, tail=f", {table}") & 0xFF == table


def rounded(value, dtype, rounding):
    """An exact fraction on the grid of a float type, short of overflow."""
    limits = ml_dtypes.finfo(dtype)
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    return float(
        {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[rounding](value / step) * step
    )


def spread(dtype, seed, octaves):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=200) * 2.0 ** rng.integers(*octaves, 200)).astype(dtype)


FORMS = [("f32", np.float32, rounding, (-40, 40)) for rounding in ("rn", "rz", "rm", "rp")]
FORMS += [
    ("f16", np.float16, "rn", (-12, 5)),
    ("bf16", BF16, "rn", (-40, 40)),
    ("f64", np.float64, "rn", (-40, 40)),
]


@pytest.mark.parametrize(("kind", "dtype", "rounding", "octaves"), FORMS)
@pytest.mark.parametrize(
    ("opcode", "count", "model"),
    [("add", 2, lambda a, b: a + b), ("mul", 2, lambda a, b: a * b), ("fma", 3, lambda a, b, c: a * b + c)],
)
def test_float_arithmetic_rounds_once(opcode, count, model, kind, dtype, rounding, octaves):
    inputs = [spread(dtype, seed, octaves) for seed in range(count)]
    exact = [model(*(Fraction(float(value)) for value in row)) for row in zip(*inputs, strict=True)]
    result = evaluate(f"{opcode}.{rounding}.{kind}", dtype, *inputs)
    assert result.astype(float).tolist() == [rounded(value, dtype, rounding) for value in exact]


@pytest.mark.parametrize("rounding", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("types", "dtype", "source", "octaves"),
    [
        ("f16.f32", np.float16, np.float32, (-28, 13)),
        ("bf16.f32", BF16, np.float32, (-135, 100)),
        ("f32.f64", np.float32, np.float64, (-150, 100)),
        ("f32.s32", np.float32, np.int32, (20, 29)),
        ("f32.s64", np.float32, np.int64, (20, 60)),
    ],
)
def test_conversions_round_as_asked(types, dtype, source, octaves, rounding):
    values = spread(source, 0, octaves)
    result = evaluate(f"cvt.{rounding}.{types}", dtype, values)
    assert result.astype(float).tolist() == [rounded(Fraction(x), dtype, rounding) for x in values.tolist()]


@pytest.mark.parametrize(
    ("opcode", "dtype", "inputs", "expected"),
    [
        ("cvt.rzi.s32.f32", np.int32, [[-1.9, 3e9, -3e9, NAN]], [-1, 2**31 - 1, -(2**31), 0]),
        ("cvt.rni.u32.f32", np.uint32, [[2.5, 3.5, -4, INF]], [2, 4, 0, 2**32 - 1]),
        ("cvt.rmi.s64.f32", np.int64, [[-1.5, 1e30, -1e30]], [-2, 2**63 - 1, -(2**63)]),
        ("cvt.rpi.f32.f32", np.float32, [[-1.5, 1.1]], [-1, 2]),
        ("cvt.sat.f32.f32", np.float32, [[-1, 0.5, 7, NAN]], [0, 0.5, 1, 0]),
        ("cvt.rn.f16.f32", np.float16, [[65519, 65520, NAN]], [65504, INF, NAN]),
        ("cvt.rz.f16.f32", np.float16, [[1e9, -INF]], [65504, -INF]),
        ("cvt.rn.satfinite.f16.f32", np.float16, [[1e9, -INF, NAN]], [65504, -65504, NAN]),
        ("max.f32", np.float32, [[NAN, 1, NAN], [2, NAN, NAN]], [2, 1, NAN]),
        ("max.NaN.f32", np.float32, [[NAN, 1, 3], [2, NAN, 4]], [NAN, NAN, 4]),
        ("add.ftz.f32", np.float32, [[1e-40], [1e-40]], [0]),
        ("div.approx.f32", np.float32, [[6, 2.0**127], [3, 2.0**127]], [2, 0]),
        ("copysign.f32", np.float32, [[-1, 1], [2, -3]], [-2, 3]),
        ("ex2.approx.ftz.f32", np.float32, [[3, -INF, -130]], [8, 0, 0]),
        ("lg2.approx.f32", np.float32, [[8, 0, -1]], [3, -INF, NAN]),
        ("rsqrt.approx.f32", np.float32, [[4, 0]], [0.5, INF]),
        ("tanh.approx.f32", np.float32, [[0, INF]], [0, 1]),
        ("setp.ne.f32", bool, [[1, 1, NAN], [1, 2, 1]], [False, True, False]),
        ("setp.neu.f32", bool, [[1, 1, NAN], [1, 2, 1]], [False, True, True]),
        ("setp.ltu.f32", bool, [[1, 2, NAN], [2, 1, 1]], [True, False, True]),
        ("testp.finite.f32", bool, [[1, INF, NAN]], [True, False, False]),
    ],
)
def test_float_edges(opcode, dtype, inputs, expected):
    result = evaluate(opcode, dtype, *np.array(inputs, np.float32))
    np.testing.assert_array_equal(result, np.array(expected, dtype))


def test_negative_zero_is_the_smaller_zero():
    zeros = np.array([0.0, -0.0], np.float32)
    assert np.signbit(evaluate("min.f32", np.float32, zeros, zeros[::-1])).all()
    assert not np.signbit(evaluate("max.f32", np.float32, zeros, zeros[::-1])).any()
