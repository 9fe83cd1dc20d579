"""Convolutions and matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.elementwise import binary
from convgen.frontends.importing.extents import Extents, batch_axis, broadcast, per_sample, resized
from convgen.frontends.importing.rearranging import expand, swap_axes
from convgen.frontends.importing.symbols import NeedsFixedBatch, has_batch
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.importing.windows import pad, per_axis, same_padding, window_keys
from convgen.frontends.importing.writer import SpecWriter, Table
from convgen.ir.dtypes import Array
from convgen.ir.open_extents import open_extents
from convgen.ir.size import BATCH
from convgen.ir.window import Window


def conv(
    writer: SpecWriter, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    if has_batch(groups):
        return _sample_by_sample(conv, writer, x, weight, bias, window, groups)
    x = _with_channels(writer, x, weight.shape[-window.rank - 1] * groups)
    is_depthwise = weight.shape[:2] == (groups, 1)
    if is_depthwise and batch_axis(x.shape) == 0 and x.shape[0] != BATCH and not isinstance(weight, Tensor):
        return _as_more_channels(writer, x, weight, bias, window)
    if open_extents(window.padding) and window.padding != same_padding(window, x.shape[2:]):
        x = pad(writer, x, [(0, 0), (0, 0), *window.padding])
        window = replace(window, padding=((0, 0),) * window.rank)
    return _filtered(writer, "conv", [x], weight, bias, window_keys(writer, window, x), groups)


def conv_transpose(
    writer: SpecWriter, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
) -> Value:
    """The window's padding crops the result, and adds cells where it is negative."""
    if has_batch(groups):
        return _sample_by_sample(conv_transpose, writer, x, weight, bias, window, groups)
    # Cells of zeros around the input grow the result a stride at a time, and the crop takes back the excess.
    margins, crops, extra = [], [], []
    for (before, after), stride in zip(window.padding, window.stride, strict=True):
        margin = max(-(before // stride), 0), max(-after // stride, 0)
        margins.append(margin)
        crops.append((before + margin[0] * stride, max(after, 0)))
        extra.append(max(-after, 0) % stride)
    x = pad(writer, _with_channels(writer, x, weight.shape[-window.rank - 2]), [(0, 0), (0, 0), *margins])
    keys = window_keys(writer, replace(window, padding=tuple(crops)), x) | {"output_padding": per_axis(extra)}
    return _filtered(writer, "conv_transpose", [x], weight, bias, keys, groups)


def deform_conv(
    writer: SpecWriter,
    x: Value,
    moves: Sequence[Value],
    weight: Value,
    bias: Value | None,
    window: Window,
    groups: int,
) -> Value:
    """The `moves` are the offsets, and perhaps a mask."""
    keys = window_keys(writer, window, x)
    if not isinstance(weight, Tensor):
        return _filtered(writer, "deform_conv", [x, *moves], weight, bias, keys, groups)
    columns = writer.layer("unfold", *map(writer.held, (x, *moves)), **keys)
    rows = weight.reshape((weight.shape[0], -1, *[1] * window.rank))
    return conv(writer, columns, rows, bias, Window.pointwise(window.rank), groups)


def _filtered(
    writer: SpecWriter,
    op: str,
    values: Sequence[Value],
    weight: Value,
    bias: Value | None,
    keys: Table,
    groups: int,
) -> Value:
    """A computed weight and its bias may have one axis more, for the samples."""
    sources, rank = list(map(writer.held, values)), values[0].ndim
    keys = keys | {"groups": writer.symbols.settle(groups)}
    if isinstance(weight, Tensor):
        if weight.ndim == rank and batch_axis(weight.shape) is not None:
            raise NeedsFixedBatch
        channels, kernel = (1, *weight.shape)[-rank - 1 : 2 - rank], weight.shape[2 - rank :]
        filters = writer.held(weight, (*channels, *map(writer.symbols.settle, kernel)))
        y = writer.layer(f"dynamic_{op}", *sources, filters, **keys | {"kernel_size": None})
    else:
        own, bias = (None, bias) if isinstance(bias, Tensor) else (bias, None)
        axis, parts = (1, keys["groups"]) if op == "conv_transpose" else (0, 1)
        stored, coding = (
            ({"weight": weight}, {}) if op == "deform_conv" else writer.codes.of_weight(weight, axis, parts)
        )
        keys |= {"out_channels": weight.shape[axis] * parts, "bias": own is not None, **coding}
        y = writer.layer(op, *sources, stored=stored | {"bias": own}, **keys)
    return y if bias is None else binary(writer, "add", y, bias.reshape((*bias.shape, *[1] * (rank - 2))))


def _sample_by_sample(
    convolve: Callable[..., Value],
    writer: SpecWriter,
    x: Value,
    weight: Value,
    bias: Value | None,
    window: Window,
    groups: int,
) -> Value:
    """The samples lie one after another along the channels, and each has its own groups and filters."""
    if (batch_axis(x.shape), batch_axis(weight.shape)) != (1, 0):
        raise NeedsFixedBatch
    x, weight = x.reshape((BATCH, -1, *x.shape[2:])), weight.reshape((BATCH, -1, *weight.shape[1:]))
    if bias is not None:
        bias = bias.reshape((BATCH, -1) if batch_axis(bias.shape) == 0 else bias.shape)
    y = convolve(writer, x, weight, bias, window, *per_sample([groups]))
    return y.reshape((1, -1, *y.shape[2:]))


def _as_more_channels(
    writer: SpecWriter, x: Value, weight: Array, bias: Value | None, window: Window
) -> Value:
    """A depthwise layer over several pictures of each sample, as a blur of (batch x channels, 1, ...) is."""
    if isinstance(bias, Tensor):
        raise NeedsFixedBatch
    pictures = writer.symbols.settle(per_sample(x.shape)[0])
    weights, biases = np.concatenate([weight] * pictures), None if bias is None else np.tile(bias, pictures)
    source = writer.result_of(writer.held(x, (BATCH, len(weights), *x.shape[2:])))
    y = conv(writer, source, weights, biases, window, len(weights))
    assert isinstance(y, Tensor)
    return Tensor(y.layer, (*x.shape[:2], *y.shape[2:]))


def linear(writer: SpecWriter, x: Value, weight: Value, bias: Value | None) -> Value:
    if isinstance(bias, Tensor) or (isinstance(weight, Tensor) and bias is not None):
        return binary(writer, "add", linear(writer, x, weight, None), bias)
    if isinstance(weight, Tensor):
        return matmul(writer, x, swap_axes(writer, weight, 0, -1))
    x = writer.conformed(x, weight.shape[1:])
    frame = writer.frame(x.shape, (x.ndim - 1,))
    rows = x.reshape(frame if len(frame) <= 5 else (frame[0], -1, frame[-1]))
    stored, coding = writer.codes.of_weight(weight)
    keys = {"out_features": len(weight), "bias": bias is not None, **coding}
    y = writer.layer("linear", writer.held(rows), stored=stored | {"bias": bias}, **keys)
    return y.reshape((*x.shape[:-1], len(weight)))


def matmul(writer: SpecWriter, left: Value, right: Value) -> Value:
    """As NumPy's."""
    if not left.ndim or not right.ndim or not writer.symbols.agree(left.shape[-1], right.shape[-2:][0]):
        raise SpecError(f"cannot multiply {list(left.shape)} by {list(right.shape)}")
    if right.ndim > 1:
        left = writer.conformed(left, right.shape[-2:-1])
        right = writer.conformed(right, (left.shape[-1], right.shape[-1]))
    if right.ndim == 1:
        return matmul(writer, left, right.reshape((-1, 1))).reshape(left.shape[:-1])
    if not isinstance(right, Tensor) and right.ndim == 2:
        return linear(writer, left, right.T, None)
    if left.ndim == 1:
        return matmul(writer, left.reshape((1, -1)), right).reshape((*right.shape[:-2], right.shape[-1]))
    if not isinstance(left, Tensor) and left.ndim == 2:
        return swap_axes(writer, linear(writer, swap_axes(writer, right, -1, -2), left, None), -1, -2)

    stack = broadcast(left.shape[:-2], right.shape[:-2])
    sources = [_stacked(writer, value, stack) for value in (left, right)]
    return writer.layer("matmul", *sources).reshape((*stack, left.shape[-2], right.shape[-1]))


def _with_channels(writer: SpecWriter, x: Value, channels: int) -> Value:
    return writer.conformed(x, (channels, *x.shape[2:]))


def attention(
    writer: SpecWriter,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    causal: bool,
    scale: float | None,
    softcap: float | None = None,
) -> Value:
    """As PyTorch's. Keys and values may have fewer heads, which are the axis before their matrices."""
    values = [q, k, v] if mask is None else [q, k, v, mask.reshape((1,) * (2 - mask.ndim) + mask.shape)]
    grouped = [x.ndim > 2 and q.ndim > 2 and q.shape[-3] not in (1, x.shape[-3]) for x in values]
    stacks = ((*x.shape[:-3], 1) if fewer else x.shape[:-2] for x, fewer in zip(values, grouped, strict=True))
    stack = broadcast(*stacks)
    lead = (1,) * (len(stack) == 1 and any(grouped))  # a layer's first axis is never one of heads
    sources = [_stacked(writer, value, lead + stack) for value in values]
    y = writer.layer("attention", *sources, scale=scale, is_causal=causal or None, softcap=softcap)
    return y.reshape((*stack, q.shape[-2], v.shape[-1]))


def _stacked(writer: SpecWriter, value: Value, stack: Extents) -> str:
    """The layer broadcasts it to the stack, but for the batch."""
    shape = (1,) * (len(stack) + 2 - value.ndim) + value.shape
    if (axis := batch_axis(stack)) is not None and shape[axis] == 1:
        shape = resized(shape, axis, stack[axis])
    return writer.framed(expand(writer, value, shape), (len(stack), len(stack) + 1))[0]
