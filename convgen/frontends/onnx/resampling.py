"""ONNX's resizing and grids."""

import operator
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import get_args

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import resampling
from convgen.frontends.importing.extents import batch_axis, per_sample
from convgen.frontends.importing.reals import Real, combined
from convgen.frontends.importing.symbols import NeedsFixedBatch, magnitude
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.windows import per_axis
from convgen.frontends.importing.writer import Table
from convgen.frontends.onnx.node import Node, converts
from convgen.frontends.spec.positions import Coordinates, Rounding
from convgen.ir.dtypes import EIGHT_BITS, DType
from convgen.ir.open_extents import with_extents
from convgen.ir.resampling import Outside
from convgen.ir.shapes import Shape, extent, is_open
from convgen.ir.size import Size

_WHOLE = [0.0, 1.0]


@converts(
    "Resize Upsample",
    "cubic_coeff_a extrapolation_value exclude_outside antialias axes scales",
    symbolic=[3],
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=get_args(Coordinates),
    nearest_mode=get_args(Rounding),
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(node: Node) -> Value:
    x, shape, (sizes, scales), regions = node.x, per_sample(node.x.shape), _resized(node), _regions(node)
    changes = sum(magnitude(new - old) for new, old in zip(sizes, shape, strict=True))
    if scales and node.writer.symbols.equal(changes, 0):  # ONNX Runtime then copies, whatever the scales
        scales = None
    axes = enumerate(zip(shape, sizes, scales or [1] * x.ndim, regions, strict=True))
    touched = [a for a, (old, new, scale, region) in axes if (old, scale, region) != (new, 1, _WHOLE)]
    # The axes from `first` on become the spatial ones, as those of a channels-last picture do.
    first = min([*touched, max(min(2, x.ndim - 1), x.ndim - 3)])
    if x.ndim - first > 3:
        raise SpecError("it resizes an axis before the last three; transpose that one to the end")
    if (batch_axis(x.shape) or 0) >= first and node.writer.batch:
        raise NeedsFixedBatch
    planes = x.reshape((*(x.shape[:1] if first else (1,)), prod(x.shape[1:first]), *x.shape[first:]))
    scales = scales and scales[first:]
    keys = _conventions(node, scales, regions[first:])
    writer, mode = node.writer, node.get("mode")
    # ONNX Runtime blends whole numbers in floats and cuts off the fraction, and its quantizer counts on that.
    with writer.giving(DType.FLOAT32 if mode != "nearest" and writer.dtype in EIGHT_BITS else writer.dtype):
        y = resampling.upsample(writer, planes, mode, sizes[first:], scales, **keys)
    return writer.cast(y).reshape((*x.shape[:first], *y.shape[2:]))


def _conventions(node: Node, scales: Sequence[float] | None, regions: list[list[float]]) -> Table:
    """The keys that differ from a spec's defaults."""
    mode, coordinates = node.get("mode"), node.get("coordinate_transformation_mode", "asymmetric")
    crops = coordinates == "tf_crop_and_resize"
    keys: Table = {"region": regions, "fill": node.get("extrapolation_value")} if crops else {}
    if mode == "nearest":
        if (coordinates, rounding := _rounding(node, scales)) != ("asymmetric", "floor"):
            keys |= {"coordinates": coordinates, "rounding": rounding}
        return keys | {"positions": None if crops else "onnxruntime"}
    if node.get("antialias") or mode == "cubic":
        keys |= {key: bool(node.get(key)) for key in ("antialias", "exclude_outside")}
        keys["cubic_coefficient"] = node.get("cubic_coeff_a") if mode == "cubic" else None
    return keys | {"coordinates": None if coordinates == "half_pixel" else coordinates}


def _rounding(node: Node, scales: Sequence[float] | None) -> str | list[str]:
    """Before opset 11, ONNX does not say. ONNX Runtime rounds up on an axis that shrinks."""
    if node.version >= 11 or not scales:
        return str(node.get("nearest_mode", "floor"))
    return per_axis(["ceil" if scale < 1 else "floor" for scale in scales])


def _regions(node: Node) -> list[list[float]]:
    """For every axis. Only one mode reads them."""
    if node.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        return [_WHOLE] * node.x.ndim
    starts, ends = node.weight("roi").astype(float).reshape(2, -1).tolist()
    given = dict(zip(node.axes, map(list, zip(starts, ends, strict=True)), strict=True))
    return [given.get(axis, _WHOLE) for axis in range(node.x.ndim)]


def _resized(node: Node) -> tuple[Shape, list[float] | None]:
    """The size on every axis, for one sample, and the scale unless the sizes alone place the cells."""
    shape, axes = per_sample(node.x.shape), node.axes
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
    return tuple(int(size * s + 0.5) for size, s in zip(shape, scales, strict=True)), scales


def _scaled(node: Node, size: int, scale: float) -> int:
    """In float32, as ONNX Runtime has it."""
    if not is_open(size) or scale == 1:
        return size if scale == 1 else int(np.float32(size) * np.float32(scale))
    product = combined(node.writer.symbols, operator.mul, Real(Size.of(size), np.dtype(np.float32)), scale)
    return extent(product.rounded(node.writer.symbols, "floor"))


@converts(
    "GridSample",
    "align_corners",
    mode=("nearest", "linear", "bilinear", "cubic", "bicubic"),
    padding_mode=get_args(Outside),
)
def _grid_sample(node: Node) -> Value:
    how = node.get("mode"), node.get("padding_mode"), bool(node.get("align_corners"))
    return resampling.grid_sample(node.writer, node.x, node.value(1), *how)


@converts("AffineGrid", "align_corners", symbolic=[1])
def _affine_grid(node: Node) -> Value:
    return resampling.affine_grid(node.writer, node.x, node.get("size")[2:], bool(node.get("align_corners")))
