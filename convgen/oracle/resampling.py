"""Upsampling, padding and pixel shuffle."""

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.resampling import Crop, FloatMap, Pad, PixelShuffle, Repeat, Upsample
from convgen.ir.shapes import Shape
from convgen.ir.window import Padding
from convgen.oracle.blending import blended
from convgen.oracle.comparison import Expected
from convgen.oracle.rule import Context, Result, exact, moved, rule


@rule.register
def _upsample(op: Upsample, context: Context, x: Expected) -> Result:
    value, bound = _nearest(op, x) if op.mode == "nearest" else blended(op, context, x)
    if op.crop is None:
        return value, bound
    outside = outside_of(op.crop, x.value.shape[2:], op.sizes)
    is_whole = value.dtype.kind in "biu"
    fill = context.node.dtype.store(op.crop.fill).astype(np.int64) if is_whole else op.crop.fill
    filled, fill_error = (
        np.where(outside, fill, value),
        0 if is_whole else context.parameter(op.crop.fill).bound,
    )

    def filled_bound() -> Expected:
        inner = found if isinstance(found := bound(), Expected) else Expected(value, found)
        return Expected(filled, np.where(outside, fill_error, inner.bound), also=inner.also * ~outside)

    return filled, filled_bound


def outside_of(crop: Crop, sources: Shape, sizes: Shape) -> Array:
    outside = np.zeros((), bool)
    for line, source, size in zip(crop.maps, sources, sizes, strict=True):
        positions = np.arange(size) * line.step + line.start
        outside = np.logical_or.outer(outside, (positions < 0) | (positions > (source - 1) * line.divisor))
    return outside


def _nearest(op: Upsample, x: Expected) -> Result:
    def resample(array: Array) -> Array:
        for axis, (size, line) in enumerate(zip(op.sizes, op.maps, strict=True), start=2):
            if isinstance(line, FloatMap):
                cells = _rounded_cells(line, size)
            else:
                cells = (np.arange(size) * line.step + line.start) // line.divisor
            array = array.take(cells, axis, mode="clip")
        return array

    return moved(resample, x)


def _rounded_cells(line: FloatMap, size: int) -> Array:
    """Each step is taken in float64, which is so much wider that rounding it again changes nothing."""

    def single(values: Array) -> Array:
        return values.astype(np.float32).astype(np.float64)

    positions = single(np.arange(size))
    for step in line.steps:
        operation = {"add": np.add, "div": np.divide}.get(step.kind, np.multiply)
        exact = operation(positions, step.number) + step.addend
        positions = exact if line.in_float64 else single(exact)
    positions = single(positions)
    if line.up_past is not None:
        positions = np.ceil(positions - float(np.float32(line.up_past)))
    return positions.astype(np.int64)


@rule.register
def _pad(op: Pad, context: Context, x: Expected) -> Result:
    if x.value.dtype.kind in "biu":
        fill = context.node.dtype.store(op.value).item()
        return exact(padded(x.value.astype(np.int64), op.padding, op.mode, fill))
    fill_error = float(context.parameter(op.value).bound)
    return (
        padded(x.value, op.padding, op.mode, op.value),
        lambda: padded(x.bound, op.padding, op.mode, fill_error),
    )


@rule.register
def _repeat(op: Repeat, context: Context, x: Expected) -> Result:
    def interleave(array: Array) -> Array:
        for axis, count in enumerate(op.counts):
            array = array.repeat(count, axis)
        return array

    return moved(interleave if op.interleaved else lambda array: np.tile(array, op.counts), x)


@rule.register
def _pixel_shuffle(op: PixelShuffle, context: Context, x: Expected) -> Result:
    channels, rows, columns = np.indices(context.shape[1:], sparse=True)
    (row, i), (column, j) = np.divmod(rows, op.factor), np.divmod(columns, op.factor)
    return moved(lambda array: array[:, (channels * op.factor + i) * op.factor + j, row, column], x)


def padded(array: Array, padding: Padding, mode: str, fill: float = 0.0) -> Array:
    """With a pair for every axis. A negative amount crops."""
    widths = np.maximum(padding, 0)
    match mode:
        case "reflect":
            grown = np.pad(array, widths, "reflect")
        case "replicate":
            grown = np.pad(array, widths, "edge")
        case "circular":
            grown = np.pad(array, widths, "wrap")
        case _:
            grown = np.pad(array, widths, constant_values=fill)
    return grown[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in padding)]
