"""Unfolding, folding, and convolutions with computed filters."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape
from convgen.ir.sliding import Correlation, DeformedUnfold, Fold, Unfold
from convgen.ir.window import Window
from convgen.oracle.comparison import NAN, Expected
from convgen.oracle.matmul import bilinear
from convgen.oracle.rounding import EPS, TINY, finite, summation
from convgen.oracle.rule import Context, Result, moved, rule
from convgen.oracle.specials import of_mean, settled
from convgen.oracle.steps import combine

Cut = tuple[Any, ...]  # a slice for each axis


@rule.register
def _unfold(op: Unfold, context: Context, x: Expected) -> Result:
    def unfold(array: Array) -> Array:
        taps = np.zeros((*array.shape[:2], op.window.taps, *context.shape[2:]), array.dtype)
        for tap, windows, cells in _meetings(op.window, context.shape[2:], array.shape[2:]):
            taps[:, :, tap][:, :, *windows] = array[:, :, *cells]
        return _as_columns(taps, op.run)

    return moved(unfold, x)


@rule.register
def _fold(op: Fold, context: Context, x: Expected) -> Result:
    def fold(array: Array) -> Array:
        batch, _, *counts = array.shape
        runs = array.reshape(batch, -1, op.window.taps, op.run, *counts)
        taps, total = runs.swapaxes(2, 3).reshape(batch, -1, op.window.taps, *counts), np.zeros(context.shape)
        for tap, windows, cells in _meetings(op.window, tuple(counts), op.sizes):
            total[:, :, *cells] += taps[:, :, tap][:, :, *windows]
        return total

    return of_mean(fold, 1, x, summation(op.window.taps), context.limit())


@rule.register
def _correlation(op: Correlation, context: Context, x: Expected, filters: Expected) -> Result:
    def correlate(array: Array, weights: Array) -> Array:
        batch, sizes = len(array), context.shape[2:]
        sources = array.reshape(batch, op.groups, -1, *array.shape[2:])
        matrices = weights.reshape(len(weights), op.groups, -1, weights.shape[2], op.window.taps)
        total = np.zeros((batch, op.groups, context.shape[1] // op.groups, *sizes))
        way = -1 if op.transposed else 1
        for tap, *cuts in _meetings(op.window, *(sizes, array.shape[2:])[::way]):
            written, read = cuts[::way]
            matrix = matrices[..., tap].swapaxes(2, 3) if op.transposed else matrices[..., tap]
            total[..., *written] += np.einsum("ngoi,ngi...->ngo...", matrix, sources[..., *read])
        return total.reshape(context.shape)

    return bilinear(correlate, x.value.shape[1] // op.groups * op.window.taps, context, x, filters)


@rule.register
def _deformed(
    op: DeformedUnfold, context: Context, x: Expected, offsets: Expected, *masks: Expected
) -> Result:
    window, (batch, channels, *sizes), counts = op.window, x.value.shape, context.shape[2:]

    def for_each_tap(array: Array) -> Array:
        """[batch, channels, taps, 1 or axes, *positions]"""
        groups = array.reshape(batch, op.offset_groups, window.taps, -1, *counts)
        return groups.repeat(channels // op.offset_groups, 1)

    shifts, ones = for_each_tap(offsets.value), [1] * window.rank
    is_lost = np.asarray(np.isnan(shifts).any(3))
    # A whole offset blends its cell with the next. Past the clip, all cells are outside.
    shifts = np.clip(np.nan_to_num(shifts), -(2.0**40), 2.0**40)
    floors, taps, places = (
        np.floor(shifts),
        np.indices(window.kernel).reshape(window.rank, -1),
        np.indices(counts),
    )

    def blend(array: Array) -> Array:
        total, planes = np.zeros(is_lost.shape), np.indices(is_lost.shape, sparse=True)[:2]
        for corner in product((0, 1), repeat=window.rank):
            weight, inside, cells = np.ones(()), np.ones((), bool), []
            for axis, upper in enumerate(corner):
                shift, floor = shifts[:, :, :, axis], floors[:, :, :, axis]
                start = places[axis] * window.stride[axis] - window.before[axis]
                cell = start + taps[axis].reshape(-1, *ones) * window.dilation[axis] + floor + upper
                weight = weight * (shift - floor if upper else floor + 1 - shift)
                inside = inside & (cell >= 0) & (cell < sizes[axis])
                cells.append(cell.clip(0, sizes[axis] - 1).astype(int))
            total += np.where(inside, weight * array[*planes, *cells], 0)
        return _as_columns(total, op.run)

    value = np.where(_as_columns(is_lost, op.run), np.nan, blend(x.value))

    def bound() -> Expected:
        # No slope exceeds the gap between two cells of a channel.
        size = x.size.reshape(batch, channels, 1, -1)
        drift = for_each_tap(offsets.bound).sum(3)
        spread = 2 * finite(size).max(3).reshape(batch, channels, 1, *ones) * drift
        relative = (2 * window.rank + 2**window.rank) * EPS
        total = blend(x.bound + relative * x.size) + _as_columns(spread, op.run) + TINY
        # An infinity may meet a weight that is too small for float32.
        return Expected(value, total, also=np.isinf(value) * NAN)

    if not masks:
        return value, bound
    (given,) = masks
    scales, errors = (_as_columns(for_each_tap(a)[:, :, :, 0], op.run) for a in (given.value, given.bound))
    mask = Expected(scales, errors)

    def masked() -> Expected:
        blended = settled(lambda: (value, bound), (), ())
        y = settled(lambda a, b: combine("mul", a, b), (blended, mask), ())
        return Expected(y.value, y.bound, also=np.isinf(y.value) * NAN)

    return value * mask.value, masked


def _as_columns(taps: Array, run: int) -> Array:
    """From [batch, channels, taps, *positions]."""
    batch, _, _, *counts = taps.shape
    return taps.reshape(batch, -1, run, *taps.shape[2:]).swapaxes(2, 3).reshape(batch, -1, *counts)


def _meetings(window: Window, counts: Shape, sizes: Shape) -> Iterator[tuple[int, Cut, Cut]]:
    """Each tap, the windows in which it meets a cell, and those cells."""
    for number, tap in enumerate(np.ndindex(window.kernel)):
        windows, cells = [], []
        for axis, stride in enumerate(window.stride):
            start = tap[axis] * window.dilation[axis] - window.before[axis]
            first, end = max(-(start // stride), 0), min(-((start - sizes[axis]) // stride), counts[axis])
            windows.append(slice(first, end))
            cells.append(slice(start + first * stride, start + end * stride, stride))
        if all(cut.start < cut.stop for cut in windows):
            yield number, tuple(windows), tuple(cells)
