"""Convolutions and matrix products."""

from dataclasses import replace

from convgen.errors import SpecError
from convgen.frontends.importing.extents import Extents, batch_axis, broadcast, resized
from convgen.frontends.importing.rearranging import expand, swap_axes
from convgen.frontends.importing.windows import pad, per_axis, same_padding, window_keys
from convgen.frontends.importing.writer import SpecWriter, Tensor, Value
from convgen.ir.dtypes import Array
from convgen.ir.open_extents import open_extents
from convgen.ir.window import Window


def conv(
    writer: SpecWriter, x: Value, weight: Array, bias: Array | None, window: Window, groups: int
) -> Tensor:
    x = _with_channels(writer, x, weight.shape[1] * groups)
    if open_extents(window.padding) and window.padding != same_padding(window, x.shape[2:]):
        x = pad(writer, x, [(0, 0), (0, 0), *window.padding])
        window = replace(window, padding=((0, 0),) * window.rank)
    keys = window_keys(writer, window, x) | {"groups": groups, "bias": bias is not None}
    stored, coding = writer.codes.of_weight(weight)
    return writer.layer(
        "conv", writer.held(x), stored=stored | {"bias": bias}, out_channels=len(weight), **keys, **coding
    )


def conv_transpose(
    writer: SpecWriter, x: Value, weight: Array, bias: Array | None, window: Window, groups: int
) -> Value:
    """The window's padding crops the result, and adds cells where it is negative."""
    # Cells of zeros around the input grow the result a stride at a time, and the crop takes back the excess.
    margins, crops, extra = [], [], []
    for (before, after), stride in zip(window.padding, window.stride, strict=True):
        margin = max(-(before // stride), 0), max(-after // stride, 0)
        margins.append(margin)
        crops.append((before + margin[0] * stride, max(after, 0)))
        extra.append(max(-after, 0) % stride)
    x = pad(writer, _with_channels(writer, x, len(weight)), [(0, 0), (0, 0), *margins])
    keys = window_keys(writer, replace(window, padding=tuple(crops)), x) | {
        "groups": groups,
        "bias": bias is not None,
    }
    stored, coding = writer.codes.of_weight(weight, 1, groups)
    return writer.layer(
        "conv_transpose",
        writer.held(x),
        stored=stored | {"bias": bias},
        out_channels=weight.shape[1] * groups,
        output_padding=per_axis(extra),
        **keys,
        **coding,
    )


def linear(writer: SpecWriter, x: Value, weight: Array, bias: Array | None) -> Tensor:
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
    writer: SpecWriter, q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | None
) -> Value:
    """As PyTorch's. Keys and values may have fewer heads, which are the axis before their matrices."""
    values = [q, k, v] if mask is None else [q, k, v, mask.reshape((1,) * (2 - mask.ndim) + mask.shape)]
    grouped = [x.ndim > 2 and q.ndim > 2 and q.shape[-3] not in (1, x.shape[-3]) for x in values]
    stacks = ((*x.shape[:-3], 1) if fewer else x.shape[:-2] for x, fewer in zip(values, grouped, strict=True))
    stack = broadcast(*stacks)
    lead = (1,) * (len(stack) == 1 and any(grouped))  # a layer's first axis is never one of heads
    sources = [_stacked(writer, value, lead + stack) for value in values]
    y = writer.layer("attention", *sources, scale=scale, is_causal=causal or None)
    return y.reshape((*stack, q.shape[-2], v.shape[-1]))


def _stacked(writer: SpecWriter, value: Value, stack: Extents) -> str:
    """The layer broadcasts it to the stack, but for the batch."""
    shape = (1,) * (len(stack) + 2 - value.ndim) + value.shape
    if (axis := batch_axis(stack)) is not None and shape[axis] == 1:
        shape = resized(shape, axis, stack[axis])
    return writer.framed(expand(writer, value, shape), (len(stack), len(stack) + 1))[0]
