"""Pooling and unpooling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convgen.ir.dtypes import Array
from convgen.ir.indexing import MaxIndices
from convgen.ir.pooling import AvgPool, MaxPool, MaxTaps, MaxUnpool
from convgen.ir.shapes import Shape
from convgen.ir.window import Window
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import summation
from convgen.oracle.rule import Context, Result, exact, moved, rule
from convgen.oracle.specials import of_mean


@rule.register
def _max_pool(op: MaxPool, context: Context, x: Expected) -> Result:
    def largest(array: Array, fill: float) -> Array:
        return _fold(np.maximum, _windows(array, op.window, context.shape[2:], fill))

    return largest(x.value, -np.inf), lambda: largest(x.bound, 0.0)


@rule.register
def _avg_pool(op: AvgPool, context: Context, x: Expected) -> Result:
    window, positions = op.window, context.shape[2:]
    counts = np.ones(())
    for axis, size in enumerate(x.value.shape[2:]):
        before, after = window.padding[axis]
        first, end = (-before, size + after) if op.count_include_pad else (0, size)
        cells = _cells(window, axis, positions[axis])
        counts = np.multiply.outer(counts, ((first <= cells) & (cells < end)).sum(1))

    def mean(array: Array) -> Array:
        return np.asarray(_fold(np.add, _windows(array, window, positions, 0.0)) / counts)

    return of_mean(mean, window.taps, x, summation(window.taps), context.limit())


@rule.register
def _max_taps(op: MaxTaps, context: Context, x: Expected) -> Result:
    cells = _windows(x.value, op.window, context.shape[2:], 0.0)
    real = _windows(np.ones((1, 1, *x.value.shape[2:])), op.window, context.shape[2:], 0.0) > 0
    best, taps = np.full(context.shape, -np.inf), np.full(context.shape, -1.0)
    for number, tap in enumerate(np.ndindex(op.window.kernel)):
        cell = cells[..., *tap]
        wins = real[..., *tap] & ((cell > best) | np.isnan(cell) | (taps < 0))
        best, taps = np.where(wins, cell, best), np.where(wins, number, taps)
    return exact(taps)


@rule.register
def _max_indices(op: MaxIndices, context: Context, x: Expected) -> Result:
    window, sizes = op.pool.window, x.value.shape[2:]
    taps = _max_taps(MaxTaps(window, op.pool.ceil_mode), context, x)[0].astype(int)
    chosen, positions = np.unravel_index(np.maximum(taps, 0), window.kernel), np.indices(taps.shape)[2:]
    cells = [_cells(window, axis, n)[positions[axis], chosen[axis]] for axis, n in enumerate(taps.shape[2:])]
    return exact(np.where(taps < 0, -1, np.ravel_multi_index(cells, sizes, mode="clip")))


@rule.register
def _max_unpool(op: MaxUnpool, context: Context, x: Expected, taps: Expected) -> Result:
    (sources,) = np.nonzero(taps.value.ravel() >= 0)
    sample, channel, *windows = np.unravel_index(sources, taps.value.shape)
    chosen = np.unravel_index(taps.value.ravel()[sources].astype(int), op.window.kernel)
    cells = [
        _cells(op.window, axis, count)[windows[axis], chosen[axis]]
        for axis, count in enumerate(taps.value.shape[2:])
    ]
    winners = np.full(context.shape, -1)
    np.maximum.at(winners, (sample, channel, *cells), sources)
    return moved(lambda array: np.where(winners < 0, 0.0, array.ravel()[winners]), x)


def _cells(window: Window, axis: int, positions: int) -> Array:
    """The input cell under each position and tap of one axis."""
    starts = np.arange(positions) * window.stride[axis] - window.padding[axis][0]
    return np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilation[axis])


def _windows(array: Array, window: Window, positions: Shape, fill: float) -> Array:
    """A view of [batch, channels, *positions, *taps]."""
    widths, spans = [(0, 0), (0, 0)], []
    for axis, size in enumerate(array.shape[2:]):
        cells = _cells(window, axis, positions[axis])
        widths.append((-cells[0, 0], max(cells[-1, -1] + 1 - size, 0)))
        spans.append(cells[0, -1] - cells[0, 0] + 1)
    padded = np.pad(array, widths, constant_values=fill)
    every = sliding_window_view(padded, tuple(spans), tuple(range(2, array.ndim)))
    strided = [
        slice(0, count * stride, stride) for count, stride in zip(positions, window.stride, strict=True)
    ]
    return np.asarray(every[:, :, *strided, *(slice(None, None, step) for step in window.dilation)])


def _fold(operation: np.ufunc, windows: Array) -> Array:
    return np.asarray(operation.reduce(windows, tuple(range(windows.ndim // 2 + 1, windows.ndim))))
