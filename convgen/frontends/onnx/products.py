"""ONNX's convolutions and matrix products."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import products
from convgen.frontends.importing.elementwise import binary, scaled
from convgen.frontends.importing.extents import batch_axis, plain
from convgen.frontends.importing.rearranging import swap_axes
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.windows import halves
from convgen.frontends.onnx.node import Node, converts
from convgen.frontends.onnx.windows import AUTO_PADS, window_of
from convgen.ir.size import BATCH
from convgen.ir.window import Window

_CONV_ATTRIBUTES = "kernel_shape strides dilations pads group"


@converts("Conv", _CONV_ATTRIBUTES, auto_pad=AUTO_PADS)
def _conv(node: Node) -> Value:
    return _convolved(node, products.conv, _window(node))


@converts("DeformConv", f"{_CONV_ATTRIBUTES} offset_group")
def _deform_conv(node: Node) -> Value:
    x, weight, offsets, window = node.x, node.value(1), node.value(2), _window(node)
    bias, mask = [*node.inputs, None, None][3:5]
    if not node.writer.symbols.agree(
        offsets.shape[1], node.get("offset_group", 1) * window.taps * window.rank
    ):
        raise SpecError("its offsets must have a channel for each offset group, tap and axis")
    moves = [offsets] if mask is None else [offsets, mask]
    return products.deform_conv(node.writer, x, moves, weight, bias, window, node.get("group", 1))


@converts("ConvTranspose", f"{_CONV_ATTRIBUTES} output_padding output_shape", auto_pad=AUTO_PADS)
def _conv_transpose(node: Node) -> Value:
    window, auto_pad, sizes = _window(node), node.get("auto_pad"), node.x.shape[2:]
    extra = node.get("output_padding", [0] * window.rank)
    same = list(map(operator.mul, sizes, window.stride)) if auto_pad.startswith("SAME") else None
    pads = window.padding
    if wanted := node.get("output_shape", same):
        axes = zip(sizes, window.stride, window.reach, extra, wanted[-window.rank :], strict=True)
        totals = [(size - 1) * stride + reach + more - want for size, stride, reach, more, want in axes]
        totals = list(map(node.writer.symbols.settle, totals))
        # A result that is too small grows at its end.
        pads = tuple(halves(t, auto_pad == "SAME_UPPER") if t > 0 else (0, t) for t in totals)
    crop = tuple((before, after - more) for (before, after), more in zip(pads, extra, strict=True))
    return _convolved(node, products.conv_transpose, replace(window, padding=crop))


@converts("MatMul")
def _matmul(node: Node) -> Value:
    return products.matmul(node.writer, node.x, node.value(1))


@converts("Gemm", "alpha beta transA transB")
def _gemm(node: Node) -> Value:
    writer, (a, b, *rest) = node.writer, node.values
    a = swap_axes(writer, a, -1, -2) if node.get("transA") and a.ndim > 1 else a
    b = swap_axes(writer, b, -1, -2) if node.get("transB") else b
    alpha, beta = node.get("alpha"), node.get("beta")
    c = scaled(writer, rest[0], beta) if rest and beta else None
    if isinstance(b, np.ndarray) and isinstance(c, np.ndarray) and alpha == 1 and c.shape == b.shape[1:]:
        return products.linear(writer, a, b.T, c)
    y = scaled(writer, products.matmul(writer, a, b), alpha)
    return y if c is None else binary(writer, "add", y, c)


def _convolved(node: Node, convolve: Callable[..., Value], window: Window) -> Value:
    """Where each sample has its own filters, the exporter has counted its batch into the groups."""
    x, weight, bias, groups = node.x, node.value(1), [*node.inputs, None][2], node.get("group")
    batch = node.exported_batch
    if not batch or groups % batch or batch_axis(weight.shape) != 0 or node.as_exported(x.shape)[0] != 1:
        return convolve(node.writer, x, weight, bias, window, groups)
    side_by_side = x.reshape((1, -1, *x.shape[2:]))
    y = convolve(node.writer, side_by_side, weight, bias, window, BATCH * (groups // batch))
    return y.reshape((plain(x.shape[0]), -1, *y.shape[2:]))


def _window(node: Node) -> Window:
    kernel = tuple(map(node.writer.symbols.settle, node.value(1).shape[2:]))
    if tuple(node.get("kernel_shape", kernel)) != kernel:
        raise SpecError(f"kernel_shape differs from the weight's, {list(kernel)}")
    return window_of(node, kernel)
