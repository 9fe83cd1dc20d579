"""Norms, and other ops that look along whole axes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.elementwise import binary, scaled
from convgen.frontends.importing.writer import SpecWriter, Table, Tensor, Value, axis_of
from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape, is_open


def mean(writer: SpecWriter, x: Value, axes: Sequence[int], keepdim: bool) -> Tensor:
    if writer.dtype.is_integer:
        raise SpecError("sums and means of integers are not supported; cast them to a float first")
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    source, shift = writer.framed(x, axes)
    if keepdim and not shift and axes == list(range(2, x.ndim)) and x.ndim in (4, 5):
        return writer.layer("global_avg_pool", source)
    y = writer.layer("mean", source, axis=[axis + shift for axis in axes], keepdim=keepdim)
    return y.reshape(_reduced(x.shape, axes, keepdim))


def total(writer: SpecWriter, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    y = mean(writer, x, axes, keepdim)
    count = prod(x.shape[axis] for axis in {axis % x.ndim for axis in axes})
    return (
        binary(writer, "mul", y, writer.number(count)) if is_open(count) else scaled(writer, y, float(count))
    )


def softmax(writer: SpecWriter, x: Value, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    source, shift = writer.framed(x, (axis,))
    return writer.layer("softmax", source, axis=axis + shift).reshape(x.shape)


def argmax(writer: SpecWriter, x: Value, axis: int, keepdim: bool) -> Tensor:
    axis = axis_of(axis, x.ndim)
    source, shift = writer.framed(x, (axis,))
    y = writer.layer("argmax", source, axis=axis + shift, keepdim=keepdim)
    return y.reshape(_reduced(x.shape, (axis,), keepdim))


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
    stored = {key: v for key, v in given.items() if isinstance(v, np.ndarray) and v.shape == shape}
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
    if isinstance(x, Tensor) and stored and (stored["weight"] == 1).all() and not stored["bias"].any():
        # PyTorch exports a group norm as a reshape to [batch, groups, -1] and an instance norm.
        before = writer.result_of(x.layer).shape
        if len(before) > 1 and before[0] == x.shape[0] and before[1] % x.shape[1] == 0:
            return group_norm(writer, x.reshape(before), x.shape[1], None, None, eps).reshape(x.shape)
    return writer.layer("instance_norm", writer.held(x), stored=stored, eps=eps, affine=bool(stored))


def _both(weight: Array | None, bias: Array | None) -> dict[str, Array]:
    """These layers have a weight and a bias, or neither."""
    if weight is None:
        return {} if bias is None else {"weight": np.ones_like(bias), "bias": bias}
    return {"weight": weight, "bias": np.zeros_like(weight) if bias is None else bias}


def _reduced(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if a in axes else size for a, size in enumerate(shape) if keepdim or a not in axes)
