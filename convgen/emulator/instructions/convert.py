"""cvt."""

from collections.abc import Callable

import numpy as np

from convgen.emulator.decoder import Decoder, Run, handles
from convgen.emulator.lanes import Fault
from convgen.emulator.scalars import (
    FLOATS,
    INTEGERS,
    ROUNDINGS,
    TYPES,
    Array,
    DType,
    float_limits,
    flush,
    join,
    narrow,
    round_to_tf32,
    saturate,
    split,
)

WHOLE = ("u8", "s8", *INTEGERS)
TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles("cvt")
def convert(d: Decoder) -> Run:
    if "e4m3x2" in d.modifiers:
        return convert_float8(d)
    result, source = d.need(*WHOLE, *FLOATS, "tf32"), d.need(*WHOLE, "f16", "bf16", "f32", "f64")
    if result in WHOLE:
        function = _resize(d, TYPES[result]) if source in WHOLE else _to_integer(d, TYPES[result], source)
        return d.compute(function, result, source)
    if result == "tf32" and source == "f32":
        rounding = d.need("rna", "rn", "rz")
        return d.compute(lambda a: round_to_tf32(a, rounding), result, source)
    one = _to_float(d, TYPES[result.removesuffix("x2")], source)
    if result.endswith("x2"):
        return d.compute(
            lambda high, low: join([one(low), one(high)]).view(np.uint32)[..., 0], result, source, source
        )
    return d.compute(one, result, source)


def convert_float8(d: Decoder) -> Run:
    """Always two at a time. A value out of range becomes the largest of its sign."""
    result, source = d.need("e4m3x2", "f16x2"), d.need("e4m3x2", "f16x2", "f32")
    d.need("rn")
    if source == "e4m3x2":
        widen = _to_float(d, TYPES["f16"], "f16")
        return d.compute(lambda a: widen(split(a, TYPES["e4m3"])).view(np.uint32)[..., 0], result, source)
    if "satfinite" not in d.modifiers:
        raise Fault("a conversion to float8 needs .satfinite")
    one = _to_float(d, TYPES["e4m3"], "f32")
    if source == "f16x2":
        return d.compute(lambda a: one(split(a, TYPES["f16"])).view(np.uint16)[..., 0], result, source)
    return d.compute(lambda a, b: join([one(b), one(a)]).view(np.uint16)[..., 0], result, source, source)


@handles("cvt.pack")
def pack_bytes(d: Decoder) -> Run:
    """Two saturated bytes, which push the lower half of a third operand up."""
    one = _resize(d, TYPES[d.need("u8", "s8")])
    d.need("s32")
    d.need("b32")

    def function(a: Array, b: Array, c: Array) -> Array:
        packed: Array = c << 16 | join([one(b), one(a)]).view(np.uint16)[..., 0]
        return packed

    return d.compute(function, "b32", "s32", "s32", "b32")


def _resize(d: Decoder, dtype: DType) -> Callable[[Array], Array]:
    if not d.take("sat"):
        return lambda a: a.astype(dtype)
    limits = np.iinfo(dtype)
    return lambda a: a.clip(
        max(limits.min, np.iinfo(a.dtype).min), min(limits.max, np.iinfo(a.dtype).max)
    ).astype(dtype)


def _to_integer(d: Decoder, dtype: DType, source: str) -> Callable[[Array], Array]:
    to_whole, flushes = TO_WHOLE[d.need(*TO_WHOLE)], d.take("ftz")
    d.ignore("sat")  # it always saturates
    limits = np.iinfo(dtype)
    for_nan = (
        dtype.type(0)
        if source != "f64" and limits.bits < 64
        else dtype.type(limits.min or limits.max // 2 + 1)
    )

    def function(a: Array) -> Array:
        whole = to_whole((flush(a) if flushes else a).astype(np.float64))
        clamped = np.where(
            whole >= float(limits.max), dtype.type(limits.max), np.maximum(whole, limits.min).astype(dtype)
        )
        return np.where(np.isnan(whole), for_nan, clamped)

    return function


def _to_float(d: Decoder, dtype: DType, source: str) -> Callable[[Array], Array]:
    rounding, to_whole = d.take(*ROUNDINGS) or "rn", TO_WHOLE.get(d.take(*TO_WHOLE))
    flushes, saturates, relu, finite = d.take("ftz"), d.take("sat"), d.take("relu"), d.take("satfinite")
    exact = (
        np.float32
        if source in ("f16", "bf16", "f32")
        else np.longdouble
        if source in ("u64", "s64")
        else np.float64
    )
    largest = float(float_limits(dtype).max)

    def function(a: Array) -> Array:
        value = (flush(a) if flushes and source == "f32" else a).astype(exact, copy=False)
        if to_whole:
            value = to_whole(value)
        if saturates:
            value = saturate(value)
        if relu:
            value = np.maximum(value, 0)
        if finite:
            value = value.clip(-largest, largest)
        value = narrow(value, dtype, rounding)
        return flush(value) if flushes and dtype == np.float32 else value

    return function
