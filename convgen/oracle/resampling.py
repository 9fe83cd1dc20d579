"""Upsampling, padding and pixel shuffle."""

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.resampling import FloatMap, Pad, PixelShuffle, Upsample
from convgen.ir.window import Padding
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import EPS, TINY
from convgen.oracle.rule import Context, Result, exact, moved, rule


@rule.register
def _upsample(op: Upsample, context: Context, x: Expected) -> Result:
    def resample(array: Array) -> Array:
        for axis, (size, line) in enumerate(zip(op.sizes, op.maps, strict=True), start=2):
            last = array.shape[axis] - 1
            if isinstance(line, FloatMap):
                array = array.take(_rounded_cells(line, size).clip(0, last), axis)
                continue
            positions = np.clip(np.arange(size) * line.step + line.start, 0, last * line.divisor)
            cells, rest = np.divmod(positions, line.divisor)
            if op.mode == "nearest" or (line.step, line.start) == (line.divisor, 0):
                array = array.take(cells, axis)
            else:
                along = (-1, *[1] * (array.ndim - axis - 1))
                share, has_next = (rest / line.divisor).reshape(along), (cells < last).reshape(along)
                following = np.where(has_next, array.take(cells + 1, axis, mode="clip"), 0)
                array = array.take(cells, axis) * (1 - share) + following * share
        return array

    if op.mode == "nearest":
        return moved(resample, x)
    # Each axis adds the roundings of a weight and of a product, and doubles the terms of the sum.
    relative = (4 * len(op.sizes) + 2 ** len(op.sizes)) * EPS
    return resample(x.value), lambda: resample(x.bound + relative * x.size) + TINY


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
