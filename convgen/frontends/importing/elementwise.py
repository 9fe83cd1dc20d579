"""Arithmetic with NumPy's broadcasting, and activations."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import dropwhile
from typing import Any

import numpy as np

from convgen.frontends.importing.extents import Extents, broadcast
from convgen.frontends.importing.opaque import Opaque
from convgen.frontends.importing.values import Tensor, Value, as_value, same_rows
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import Shape
from convgen.ir.size import BATCH

_LOGIC = {"and": "{} & {}", "or": "{} | {}", "xor": "{} != {}", "not": "~{}"}


def activation(writer: SpecWriter, op: str, x: Value, **keys: Any) -> Tensor:
    return writer.layer(op, writer.framed(x)[0], **keys).reshape(x.shape)


def clip(writer: SpecWriter, x: Value, low: float | None, high: float | None) -> Tensor:
    low, high = None if low == -math.inf else low, None if high == math.inf else high
    if low == 0 and high in (None, 6):
        return activation(writer, "relu" if high is None else "relu6", x)
    return activation(writer, "clip", x, min=low, max=high)


def clip_by(writer: SpecWriter, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Between tensors."""
    for name, limit in (("maximum", low), ("minimum", high)):
        x = x if limit is None else function(writer, name, x, limit)
    return x


def binary(writer: SpecWriter, op: str, left: Value | float, right: Value | float) -> Tensor:
    sources, shape = _lined_up(writer, [left, right])
    return writer.layer(op, *sources).reshape(shape)


def formula(writer: SpecWriter, text: str, **operands: Value | float) -> Tensor:
    """An `elementwise` layer. `text` has each operand's name in braces. Single numbers go into it."""
    values = {name: as_value(each) for name, each in operands.items()}
    in_float64 = DType.FLOAT64 in (writer.dtype, *map(writer.type_of, values.values()))
    read = {name: each for name, each in values.items() if not _is_literal(each, in_float64)} or values
    sources, shape = _lined_up(writer, list(read.values()))
    variables = dict(zip(read, ["x"] if len(read) == 1 else read, strict=True))
    numbers = {name: _literal(np.asarray(each).item()) for name, each in values.items() if name not in read}
    expr = text.format(**variables, **numbers)
    layer = writer.layer(
        "elementwise", *sources, expr=expr, variables=list(read) if len(read) > 1 else None
    ).reshape(shape)
    return layer.reshape(broadcast(*(each.shape for each in values.values())))


def function(writer: SpecWriter, name: str, *arguments: Value | float) -> Tensor:
    """One that expressions have, or an operator."""
    operands = dict(zip("abc", arguments, strict=False))
    fields = [f"{{{each}}}" for each in operands]
    text = f"{name}({', '.join(fields)})" if name.isidentifier() else f" {name} ".join(fields)
    return formula(writer, text, **operands)


def logical(writer: SpecWriter, name: str, *arguments: Value | float) -> Tensor:
    """`name` is and, or, xor or not. Any number but 0 is true."""
    operands = dict(zip("ab", arguments, strict=False))
    truths = [
        f"{{{key}}}" if isinstance(x, Tensor) and writer.type_of(x) is DType.BOOL else f"({{{key}}} != 0)"
        for key, x in operands.items()
    ]
    return formula(writer, _LOGIC[name].format(*truths), **operands)


def bitwise(writer: SpecWriter, name: str, *arguments: Value | float) -> Tensor:
    if writer.dtype is DType.BOOL:
        return logical(writer, name, *arguments)
    if name == "not":
        return function(writer, "-", -1, *arguments)
    return function(writer, f"bitwise_{name}", *arguments)


def scaled(writer: SpecWriter, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if isinstance(x, Tensor):
        return binary(writer, "mul", x, factor)
    return x.astype(np.int64 if writer.dtype.is_integer and x.dtype.kind in "biu" else np.float64) * factor


def power(writer: SpecWriter, x: Value | float, exponent: Value | float) -> Value:
    """Roots, squares and cubes are plain layers, in which `patterns.py` finds norms and activations."""
    if isinstance(x, Tensor) and not isinstance(exponent, Tensor | Opaque) and np.size(exponent) == 1:
        shape, number = broadcast(x.shape, np.shape(exponent)), np.asarray(exponent).item()
        if number == 0.5:
            return activation(writer, "sqrt", x).reshape(shape)
        if number in (1, 2, 3):
            return reduce(partial(binary, writer, "mul"), [x] * int(number)).reshape(shape)
    return function(writer, "**", x, exponent)


def prelu(writer: SpecWriter, x: Value, slope: Value) -> Tensor:
    """The slope broadcasts to the input."""
    per_channel = (x.shape[1], *[1] * (x.ndim - 2)) if x.ndim > 1 else None
    if isinstance(slope, Tensor) or not per_channel or _trimmed(slope.shape) not in ((), per_channel):
        return function(writer, "prelu", x, slope)
    stored = {"weight": slope.reshape(-1)}
    return writer.layer("prelu", writer.held(x), stored=stored, num_parameters=slope.size)


def _lined_up(writer: SpecWriter, values: Sequence[Value | float]) -> tuple[list[str], Extents]:
    """Layers that hold the values and broadcast as they do, and the shape of that."""
    operands = list(map(as_value, values))
    shape = broadcast(*(value.shape for value in operands))
    # The layer holds two open extents to each other, but an open one must first become the number it meets.
    operands = [writer.conformed(value, shape) for value in operands]
    aligned = [value.reshape((1,) * (len(shape) - value.ndim) + value.shape) for value in operands]

    def is_per_sample(value: Value, lined_up: Value) -> bool:
        if not isinstance(lined_up, Tensor):
            return same_rows(lined_up)
        if writer.is_batchless(value):
            return (lined_up.shape[0], shape[0]) == (1, BATCH if writer.batch else 1)
        return bool(value.ndim == len(shape) and value.shape[0] == shape[0])

    per_sample = bool(shape) and all(map(is_per_sample, operands, aligned))
    frame = writer.frame(shape, () if per_sample else (0,))

    def source(value: Value) -> str:
        if not isinstance(value, Tensor):
            return _constant(writer, value[0] if per_sample else value)
        own = value.shape[per_sample:]
        return writer.held(value, (*frame[: len(frame) - len(own)], *own))

    return list(map(source, aligned)), shape


def _is_literal(value: Value, in_float64: bool) -> bool:
    """Text has only the digits and the range of float32."""
    if isinstance(value, Tensor | Opaque) or value.size > 1:
        return False
    return not in_float64 or (abs(number := value.item()) < 2**24 and number * 2 % 1 == 0)


def _literal(number: float) -> str:
    if isinstance(number, int):
        text = str(int(number))
    else:
        single = float(DType.FLOAT32.store(number))
        shortest = str(np.float32(single) if single == number and abs(number) < 2**24 else number)
        text = (
            shortest if math.isfinite(single) else str(single).replace("inf", "1e999").replace("nan", "0 / 0")
        )
    return f"({text})" if text.startswith(("-", "0 /")) else text


def _constant(writer: SpecWriter, array: Array) -> str:
    return writer.constant(np.reshape(array, _trimmed(np.shape(array)))).layer


def _trimmed(shape: Shape) -> Shape:
    """Without the leading ones, which broadcasting adds anyway."""
    return tuple(dropwhile(lambda size: size == 1, shape))
