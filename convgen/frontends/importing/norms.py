"""Norms, and other ops that look along whole axes."""

from collections.abc import Iterable, Sequence
from math import isinf
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.elementwise import binary, function, power
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.importing.writer import SpecWriter, Table
from convgen.ir.dtypes import FLOATS, Array, DType
from convgen.ir.shapes import Shape


def mean(writer: SpecWriter, x: Value, axes: Sequence[int], keepdim: bool) -> Tensor:
    if writer.dtype.is_integer:
        raise SpecError("means of integers are not supported; cast them to a float first")
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    source, shift = writer.framed(x, axes)
    is_pool = keepdim and not shift and axes == list(range(2, x.ndim)) and x.ndim in (4, 5)
    if is_pool and DType.FLOAT64 not in (writer.dtype, writer.type_of(x)):
        return writer.layer("global_avg_pool", source)
    y = writer.layer("mean", source, axis=[axis + shift for axis in axes], keepdim=keepdim)
    return y.reshape(_reduced(x.shape, axes, keepdim))


def reduced(writer: SpecWriter, op: str, x: Value, axes: Iterable[int], keepdim: bool, **keys: Any) -> Value:
    """By a layer that gives one value for each set. With no axes, each cell is a set."""
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    if not axes:
        return reduced(writer, op, x.reshape((*x.shape, 1)), [-1], False, **keys)
    source, shift = writer.framed(x, axes)
    y = _in_int64(writer, op, source, axis=[axis + shift for axis in axes], keepdim=keepdim, **keys)
    return y.reshape(_reduced(x.shape, axes, keepdim))


def along(writer: SpecWriter, op: str, x: Value, axis: int) -> Value:
    """By a layer that keeps the shape: a softmax or a cumulative sum."""
    axis = axis_of(axis, x.ndim)
    source, shift = writer.framed(x, (axis,))
    return _in_int64(writer, op, source, axis=axis + shift).reshape(x.shape)


def softmax(writer: SpecWriter, x: Value, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    source, shift = writer.framed(x, (axis,))
    return writer.layer("softmax", source, axis=axis + shift).reshape(x.shape)


def index_of(writer: SpecWriter, op: str, x: Value, axis: int, keepdim: bool) -> Tensor:
    """`op` is argmax or argmin."""
    axis = axis_of(axis, x.ndim)
    source, shift = writer.framed(x, (axis,))
    with writer.giving(DType.INT64):
        y = writer.layer(op, source, axis=axis + shift, keepdim=keepdim)
    return y.reshape(_reduced(x.shape, (axis,), keepdim))


def vector_norm(writer: SpecWriter, x: Value, order: float, axes: Iterable[int], keepdim: bool) -> Value:
    if order in (1, 2) and writer.dtype in FLOATS:
        return reduced(writer, "vector_norm", x, axes, keepdim, ord=int(order))
    sizes = function(writer, "abs", x)
    if isinf(order):
        return reduced(writer, "max" if order > 0 else "min", sizes, axes, keepdim)
    if order in (0, 1):
        return reduced(writer, "sum", sizes if order else function(writer, "!=", x, 0), axes, keepdim)
    return power(writer, reduced(writer, "sum", power(writer, sizes, order), axes, keepdim), 1 / order)


def rms_norm(writer: SpecWriter, x: Value, axis: int, weight: Value | None, eps: float) -> Value:
    """Over `axis` and all that follow it."""
    axis = axis_of(axis, x.ndim)
    source, shape = writer.framed(x, (axis,))[0], x.shape[axis:]
    keys: Table = {"normalized_shape": list(shape), "eps": eps}
    if weight is not None and not isinstance(weight, Tensor) and weight.shape == shape:
        return writer.layer("rms_norm", source, stored={"weight": weight}, **keys).reshape(x.shape)
    y = writer.layer("rms_norm", source, elementwise_affine=False, **keys).reshape(x.shape)
    return y if weight is None else binary(writer, "mul", y, weight)


def _in_int64(writer: SpecWriter, op: str, source: str, **keys: Any) -> Value:
    """A sum or a product of integers keeps its low bits, as it does in the frameworks."""
    if not writer.dtype.is_integer or op not in ("sum", "prod", "cumsum"):
        return writer.layer(op, source, **keys)
    with writer.giving(DType.INT64):
        y = writer.layer(op, source, **keys)
    return writer.cast(y)


def batch_norm(
    writer: SpecWriter,
    x: Value,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    eps: float,
) -> Tensor:
    stored = {**_both(weight, bias), "running_mean": mean, "running_var": var}
    return writer.layer("batch_norm", writer.held(x), stored=stored, eps=eps, affine="weight" in stored)


def layer_norm(
    writer: SpecWriter, x: Value, axis: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """Over `axis` and all that follow it."""
    axis = axis_of(axis, x.ndim)
    source, shape = writer.framed(x, (axis,))[0], x.shape[axis:]
    keys: Table = {"normalized_shape": list(shape), "eps": eps}
    given = {key: value for key, value in {"weight": weight, "bias": bias}.items() if value is not None}
    stored = {key: v for key, v in given.items() if not isinstance(v, Tensor) and v.shape == shape}
    if "weight" in stored and len(stored) == len(given):
        return writer.layer("layer_norm", source, stored=stored, bias="bias" in stored, **keys).reshape(
            x.shape
        )
    y = writer.layer("layer_norm", source, elementwise_affine=False, **keys).reshape(x.shape)
    y = y if weight is None else binary(writer, "mul", y, weight)
    return y if bias is None else binary(writer, "add", y, bias)


def group_norm(
    writer: SpecWriter, x: Value, groups: int, weight: Array | None, bias: Array | None, eps: float
) -> Tensor:
    stored = _both(weight, bias)
    keys = {"eps": eps, "affine": bool(stored)}
    return writer.layer("group_norm", writer.held(x), stored=stored, num_groups=groups, **keys)


def instance_norm(
    writer: SpecWriter, x: Value, weight: Array | None, bias: Array | None, eps: float
) -> Tensor:
    stored = _both(weight, bias)
    is_known = bool(stored) and all(isinstance(each, np.ndarray) for each in stored.values())
    if isinstance(x, Tensor) and is_known and (stored["weight"] == 1).all() and not stored["bias"].any():
        # PyTorch exports a group norm as a reshape to [batch, groups, -1] and an instance norm.
        before = writer.result_of(x.layer).shape
        if len(before) > 1 and before[0] == x.shape[0] and before[1] % x.shape[1] == 0:
            return group_norm(writer, x.reshape(before), x.shape[1], None, None, eps).reshape(x.shape)
    return writer.layer("instance_norm", writer.held(x), stored=stored, eps=eps, affine=bool(stored))


def _both(weight: Array | None, bias: Array | None) -> dict[str, Array]:
    """These layers have a weight and a bias, or neither."""
    if weight is None:
        return {} if bias is None else {"weight": np.ones(bias.shape, bias.dtype), "bias": bias}
    return {"weight": weight, "bias": np.zeros(weight.shape, weight.dtype) if bias is None else bias}


def _reduced(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if a in axes else size for a, size in enumerate(shape) if keepdim or a not in axes)
