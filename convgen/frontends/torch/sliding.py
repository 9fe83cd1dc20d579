"""ATen's sliding windows, and torchvision's deformable convolution."""

from collections.abc import Sequence
from typing import Any

from convgen.frontends.importing import products, sliding
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import Call, converts
from convgen.ir.window import Window

Sizes = Sequence[int]


def _window(kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Window:
    return Window(tuple(kernel), tuple(stride), tuple(dilation), tuple((each, each) for each in padding))


@converts("unfold", symbolic=True)
def _unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    return sliding.windows_along(call.writer, x, dim, size, step)


@converts("im2col")
def _im2col(call: Call, x: Value, *geometry: Sizes) -> Value:
    pictures = x if x.ndim == 4 else x.reshape((1, *x.shape))
    return sliding.unfold(call.writer, pictures, _window(*geometry)).reshape(call.shape)


@converts("col2im", symbolic=True)
def _col2im(call: Call, x: Value, sizes: Sizes, *geometry: Sizes) -> Value:
    columns = x if x.ndim == 3 else x.reshape((1, *x.shape))
    return sliding.fold(call.writer, columns, _window(*geometry), sizes).reshape(call.shape)


@converts("torchvision.deform_conv2d")
def _deform_conv(call: Call, x: Value, w: Value, offsets: Value, mask: Value, b: Value, *rest: Any) -> Value:
    stride, padding, dilation, (groups, _, uses_mask) = rest[:2], rest[2:4], rest[4:6], rest[6:]
    moves = [offsets, mask] if uses_mask else [offsets]
    window = _window(w.shape[2:], dilation, padding, stride)
    return products.deform_conv(call.writer, x, moves, w, b, window, groups)
