"""ONNX's convolutions and matrix products."""

import operator
from dataclasses import replace

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import products
from convgen.frontends.importing.elementwise import binary, scaled
from convgen.frontends.importing.rearranging import swap_axes
from convgen.frontends.importing.windows import halves
from convgen.frontends.importing.writer import Value
from convgen.frontends.onnx.node import Node, converts
from convgen.frontends.onnx.windows import AUTO_PADS, window_of
from convgen.ir.dtypes import Array
from convgen.ir.window import Window

_CONV_ATTRIBUTES = "kernel_shape strides dilations pads group"


@converts("Conv", _CONV_ATTRIBUTES, auto_pad=AUTO_PADS)
def _conv(node: Node) -> Value:
    weight, bias = node.weight("W"), node.optional_weight("B")
    return products.conv(node.writer, node.x, weight, bias, _window(node, weight), node.get("group"))


@converts("ConvTranspose", f"{_CONV_ATTRIBUTES} output_padding output_shape", auto_pad=AUTO_PADS)
def _conv_transpose(node: Node) -> Value:
    weight, bias = node.weight("W"), node.optional_weight("B")
    window, auto_pad, sizes = _window(node, weight), node.get("auto_pad"), node.x.shape[2:]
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
    window = replace(window, padding=crop)
    return products.conv_transpose(node.writer, node.x, weight, bias, window, node.get("group"))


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


def _window(node: Node, weight: Array) -> Window:
    kernel = weight.shape[2:]
    if tuple(node.get("kernel_shape", kernel)) != kernel:
        raise SpecError(f"kernel_shape differs from the weight's, {list(kernel)}")
    return window_of(node, kernel)
