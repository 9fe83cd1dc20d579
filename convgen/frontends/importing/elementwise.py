"""Arithmetic with NumPy's broadcasting, and activations."""

import math
from itertools import dropwhile
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.extents import broadcast
from convgen.frontends.importing.writer import SpecWriter, Tensor, Value, same_rows
from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import Shape


def activation(writer: SpecWriter, op: str, x: Value, **keys: Any) -> Tensor:
    return writer.layer(op, writer.framed(x)[0], **keys).reshape(x.shape)


def clip(writer: SpecWriter, x: Value, low: float | None, high: float | None) -> Tensor:
    low, high = None if low == -math.inf else low, None if high == math.inf else high
    if low == 0 and high in (None, 6):
        return activation(writer, "relu" if high is None else "relu6", x)
    return activation(writer, "clip", x, min=low, max=high)


def binary(writer: SpecWriter, op: str, left: Value | float, right: Value | float) -> Tensor:
    operands = [value if isinstance(value, Tensor) else np.asarray(value) for value in (left, right)]
    shape = broadcast(*(value.shape for value in operands))
    aligned = [value.reshape((1,) * (len(shape) - value.ndim) + value.shape) for value in operands]
    per_sample = bool(shape) and all(
        value.ndim == len(shape) and value.shape[0] == shape[0]
        if isinstance(value, Tensor)
        else same_rows(np.asarray(lined_up))
        for value, lined_up in zip(operands, aligned, strict=True)
    )
    frame = writer.frame(shape, () if per_sample else (0,))

    def source(value: Value) -> str:
        if not isinstance(value, Tensor):
            return _constant(writer, value[0] if per_sample else value)
        own = value.shape[per_sample:]
        return writer.held(value, (*frame[: len(frame) - len(own)], *own))

    return writer.layer(op, *map(source, aligned)).reshape(shape)


def scaled(writer: SpecWriter, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if isinstance(x, Tensor):
        return binary(writer, "mul", x, factor)
    return x.astype(np.int64 if writer.dtype.is_integer and x.dtype.kind in "biu" else np.float64) * factor


def power(writer: SpecWriter, x: Value, exponent: float) -> Value:
    if exponent < 0:
        with writer.giving(DType.FLOAT32 if writer.dtype.is_integer else writer.dtype):
            divisor = power(writer, x, -exponent)
        return binary(writer, "div", 1.0, divisor)
    if exponent == 0.5:
        return activation(writer, "sqrt", x)
    if exponent not in (1, 2, 3, 4):
        raise SpecError(f"the exponent {exponent:g} is not supported, only 0.5, 1 to 4 and their negatives")
    return x if exponent == 1 else binary(writer, "mul", power(writer, x, exponent - 1), x)


def prelu(writer: SpecWriter, x: Value, slope: Value) -> Tensor:
    """The slope broadcasts to the input."""
    per_channel = (x.shape[1], *[1] * (x.ndim - 2)) if x.ndim > 1 else None
    if isinstance(slope, Tensor) or not per_channel or _trimmed(slope.shape) not in ((), per_channel):
        below = binary(writer, "mul", clip(writer, x, None, 0.0), slope)
        return binary(writer, "add", activation(writer, "relu", x), below)
    stored = {"weight": slope.reshape(-1)}
    return writer.layer("prelu", writer.held(x), stored=stored, num_parameters=slope.size)


def _constant(writer: SpecWriter, array: Array) -> str:
    return writer.constant(np.reshape(array, _trimmed(np.shape(array)))).layer


def _trimmed(shape: Shape) -> Shape:
    """Without the leading ones, which broadcasting adds anyway."""
    return tuple(dropwhile(lambda size: size == 1, shape))
