"""ONNX's pooling, padding and resizing."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from math import prod

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import windows
from convgen.frontends.importing.elementwise import formula
from convgen.frontends.importing.extents import batch_axis, per_sample
from convgen.frontends.importing.reals import Real, combined
from convgen.frontends.importing.symbols import NeedsFixedBatch, magnitude
from convgen.frontends.importing.writer import Positions, Tensor, Value, axis_of
from convgen.frontends.onnx.node import Node, converts
from convgen.frontends.spec.positions import FINEST_SCALE
from convgen.ir.dtypes import DType
from convgen.ir.open_extents import with_extents
from convgen.ir.pooling import AvgPool
from convgen.ir.shapes import Shape, extent, is_open, larger
from convgen.ir.size import Size
from convgen.ir.window import Window

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_POOL_ATTRIBUTES = "kernel_shape strides dilations pads ceil_mode"
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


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


@converts("MaxPool", f"{_POOL_ATTRIBUTES} storage_order", auto_pad=AUTO_PADS)
def _max_pool(node: Node) -> Sequence[Value]:
    writer, sizes = node.writer, node.x.shape[2:]
    y, within = windows.max_pool(writer, node.x, window_of(node, node.get("kernel_shape")), _ceil_mode(node))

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


@converts("AveragePool", f"{_POOL_ATTRIBUTES} count_include_pad", auto_pad=AUTO_PADS)
def _average_pool(node: Node) -> Value:
    window, ceil_mode = window_of(node, node.get("kernel_shape")), _ceil_mode(node)
    count_pad = bool(node.get("count_include_pad"))
    # Does the part of a last window that ceil_mode lets hang over the padding count? PyTorch and ONNX Runtime
    # say no. ONNX's own test, whose window is dilated, says yes. No exporter dilates, so each has its way.
    if ceil_mode and count_pad and max(window.dilation) > 1:
        counts = AvgPool(window, ceil_mode, count_pad).output_shape(node.x.shape)[2:]
        axes = zip(node.x.shape[2:], counts, window.stride, window.reach, window.padding, strict=True)
        grown = tuple(
            (a, larger(b, (n - 1) * step + reach - size - a)) for size, n, step, reach, (a, b) in axes
        )
        window = replace(window, padding=grown)
    return windows.avg_pool(node.writer, node.x, window, ceil_mode, count_pad)


def _ceil_mode(node: Node) -> bool:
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
    pads, axes = node.get("pads"), _axes(node)
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    every_axis = [pairs.get(axis, (0, 0)) for axis in range(node.x.ndim)]
    value = node.number("constant_value") or node.number("value") or 0.0
    return windows.pad(node.writer, node.x, every_axis, _PAD_MODES[node.get("mode")], value)


# The first two attributes concern modes that are refused. For the others, a cell outside the input would
# have the value of the edge, so excluding it changes nothing.
@converts(
    "Resize Upsample",
    "cubic_coeff_a extrapolation_value exclude_outside axes scales",
    symbolic=[3],
    mode=("nearest", "linear"),
    antialias=(0,),
    coordinate_transformation_mode=_COORDINATES,
    nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(node: Node) -> Value:
    x, mode, shape = node.x, node.get("mode"), per_sample(node.x.shape)
    sizes, scales = _resized(node)
    if sizes[:2] != shape[:2] or (scales and scales[:2] != [1, 1]):
        raise SpecError("resizing the batch or the channels is not supported")
    coordinates = node.get("coordinate_transformation_mode", "asymmetric")
    if (
        coordinates == "align_corners"
        and scales
        and not all(map(partial(_is_whole, node), shape, scales, sizes))
    ):
        raise SpecError("align_corners with a fractional size is not supported, as runtimes disagree on it")
    changes = sum(magnitude(new - old) for new, old in zip(sizes, shape, strict=True))
    if scales and node.writer.symbols.equal(changes, 0):  # ONNX Runtime then copies, whatever the scales
        scales = None
    keys = {"coordinates": coordinates, "rounding": _rounding(node, scales) if mode == "nearest" else None}
    if tuple(keys.values()) in (("asymmetric", "floor"), ("half_pixel", None)):
        keys = {}
    positions = "onnxruntime" if mode == "nearest" else None
    return windows.upsample(
        node.writer, x, mode, sizes[2:], scales and scales[2:], **keys, positions=positions
    )


def _rounding(node: Node, scales: Sequence[float] | None) -> str:
    """Before opset 11, ONNX does not say. ONNX Runtime rounds up on an axis that shrinks."""
    if node.version >= 11 or not scales or min(scales) >= 1:
        return str(node.get("nearest_mode", "floor"))
    if max(scales) <= 1:
        return "ceil"
    if any(scale < 1 and math.log2(scale) % 1 for scale in scales):
        raise SpecError("before opset 11, shrinking one axis while another grows is not supported")
    return "floor"


def _resized(node: Node) -> tuple[Shape, list[float] | None]:
    """The size on every axis, for one sample, and the scale unless the sizes alone place the cells."""
    shape, axes = per_sample(node.x.shape), _axes(node)
    if given := node.get("scales"):
        by_axis = {axis: float(str(np.float32(scale))) for axis, scale in zip(axes, given, strict=True)}
        scales = [by_axis.get(axis, 1.0) for axis in range(len(shape))]
        return tuple(map(partial(_scaled, node), shape, scales)), scales
    settle, own = node.writer.symbols.settle, tuple(node.x.shape[axis] for axis in axes)
    written = node.like(node.weight("sizes").tolist(), own)
    if batch_axis(written) != batch_axis(own):
        raise NeedsFixedBatch
    wanted = dict(zip(axes, per_sample(written), strict=True))
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return tuple(wanted.get(axis, size) for axis, size in enumerate(shape)), None
    shape, wanted = with_extents(shape, settle), {axis: settle(size) for axis, size in wanted.items()}
    ratios = [wanted[axis] / shape[axis] for axis in axes]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    scales = [scale if axis in axes else 1.0 for axis in range(len(shape))]
    if any(not math.isclose(size * s, round(size * s)) for size, s in zip(shape, scales, strict=True)):
        raise SpecError(f"keep_aspect_ratio_policy = {policy!r} with a fractional size is not supported")
    return tuple(round(size * s) for size, s in zip(shape, scales, strict=True)), None


def _scaled(node: Node, size: int, scale: float) -> int:
    """In float32, as ONNX Runtime has it."""
    if not is_open(size) or scale == 1:
        return size if scale == 1 else int(np.float32(size) * np.float32(scale))
    product = combined(node.writer.symbols, operator.mul, Real(Size.of(size), np.dtype(np.float32)), scale)
    return extent(product.rounded(node.writer.symbols, "floor"))


def _is_whole(node: Node, size: int, scale: float, scaled: int) -> bool:
    if not is_open(size):
        return bool(np.isclose(size * scale, scaled))
    times, per = Fraction(scale).limit_denominator(FINEST_SCALE).as_integer_ratio()
    return node.writer.symbols.agree(size * times, scaled * per)


def _axes(node: Node) -> list[int]:
    return [axis_of(axis, node.x.ndim) for axis in node.get("axes") or range(node.x.ndim)]
