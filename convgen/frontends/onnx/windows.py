"""ONNX's pooling and padding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod

from convgen.errors import SpecError
from convgen.frontends.importing import windows
from convgen.frontends.importing.elementwise import formula
from convgen.frontends.importing.symbols import NeedsFixedBatch
from convgen.frontends.importing.values import Positions, Tensor, Value
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import DType
from convgen.ir.pooling import AvgPool
from convgen.ir.shapes import Shape, larger
from convgen.ir.window import Window

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
POOL_ATTRIBUTES = "kernel_shape strides dilations pads ceil_mode"
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def window_of(node: Node, kernel: Sequence[int]) -> Window:
    rank, auto_pad = len(kernel), node.get("auto_pad", "NOTSET")
    stride, dilation = (tuple(node.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    if {node.x.ndim - 2, len(stride), len(dilation), len(pads) / 2} != {rank}:
        raise SpecError(f"its input, strides, dilations and pads must all suit {rank} spatial axes")
    if auto_pad != "NOTSET" and any(pads):
        raise SpecError("it has both pads and auto_pad")
    window = Window(tuple(kernel), stride, dilation, tuple(zip(pads[:rank], pads[rank:], strict=True)))
    if not auto_pad.startswith("SAME"):
        return window
    return replace(window, padding=windows.same_padding(window, node.x.shape[2:], auto_pad == "SAME_UPPER"))


@converts("MaxPool", f"{POOL_ATTRIBUTES} storage_order", auto_pad=AUTO_PADS)
def _max_pool(node: Node) -> Sequence[Value]:
    writer, sizes = node.writer, node.x.shape[2:]
    y, within = windows.max_pool(
        writer, node.x, window_of(node, node.get("kernel_shape")), ceil_mode_of(node)
    )

    def indices() -> Tensor:
        """They number the whole batch's cells. A storage order of 1 reverses the spatial axes."""
        if writer.batch:
            raise NeedsFixedBatch
        with writer.giving(DType.INT64):
            planes = writer.counting(0, prod(y.shape[:2])).reshape((*y.shape[:2], *[1] * len(sizes)))
            index, cell = planes, within.written()
            for axis in reversed(range(len(sizes))) if node.get("storage_order") else ():
                operands = {"i": index, "cell": cell, "size": writer.number(sizes[axis])}
                step = writer.number(prod(sizes[axis + 1 :]))
                index = formula(writer, "{i} * {size} + {cell} // {step} % {size}", step=step, **operands)
            if node.get("storage_order"):
                return index
            return formula(
                writer, "{i} * {size} + {cell}", i=planes, size=writer.number(prod(sizes)), cell=cell
            )

    if node.get("storage_order"):
        return [y, indices()] if node.output_count > 1 else [y]
    return [y, replace(within, written=cache(indices))]


@converts("AveragePool", f"{POOL_ATTRIBUTES} count_include_pad", auto_pad=AUTO_PADS)
def _average_pool(node: Node) -> Value:
    window, ceil_mode = window_of(node, node.get("kernel_shape")), ceil_mode_of(node)
    count_pad = bool(node.get("count_include_pad"))
    # Does the part of a last window that ceil_mode lets hang over the padding count? PyTorch and ONNX Runtime
    # say no. ONNX's own test, whose window is dilated, says yes. No exporter dilates, so each has its way.
    if ceil_mode and count_pad and max(window.dilation) > 1:
        window = padded_for(window, ceil_mode, node.x.shape)
    return windows.avg_pool(node.writer, node.x, window, ceil_mode, count_pad)


def padded_for(window: Window, ceil_mode: bool, shape: Shape) -> Window:
    """With enough padding that no window hangs over it."""
    if not ceil_mode:
        return window
    counts = AvgPool(window, ceil_mode, True).output_shape(shape)[2:]
    axes = zip(shape[2:], counts, window.stride, window.reach, window.padding, strict=True)
    grown = tuple((a, larger(b, (n - 1) * step + reach - size - a)) for size, n, step, reach, (a, b) in axes)
    return replace(window, padding=grown)


def ceil_mode_of(node: Node) -> bool:
    """With auto_pad, ONNX's formulas give the same size either way."""
    return bool(node.get("ceil_mode")) and node.get("auto_pad") == "NOTSET"


@converts("MaxUnpool", "kernel_shape strides pads", symbolic=[2])
def _max_unpool(node: Node) -> Value:
    window = window_of(node, node.get("kernel_shape"))
    axes = zip(node.x.shape[2:], window.stride, window.kernel, window.padding, strict=True)
    sizes = tuple((size - 1) * stride + kernel - sum(pair) for size, stride, kernel, pair in axes)
    wanted = node.get("output_shape")
    if wanted and not isinstance(node.value(1), Positions) and tuple(wanted[2:]) != sizes:
        raise SpecError("ONNX and ONNX Runtime disagree on the cells that indices name under an output_shape")
    return windows.max_unpool(node.writer, node.x, node.value(1), tuple(wanted[2:]) if wanted else sizes, 0)


@converts("Pad", "pads value", symbolic=[1], mode=_PAD_MODES)
def _pad(node: Node) -> Value:
    pads, axes = node.get("pads"), node.axes
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    every_axis = [pairs.get(axis, (0, 0)) for axis in range(node.x.ndim)]
    value = node.number("constant_value") or node.number("value") or 0.0
    return windows.pad(node.writer, node.x, every_axis, _PAD_MODES[node.get("mode")], value)
