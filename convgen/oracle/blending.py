"""Ops that weigh a few cells along each axis: linear and cubic resampling, grids and adaptive pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.pooling import AdaptivePool
from convgen.ir.resampling import CUBIC_COEFFICIENT, RADII, AxisMap, GridSample, Upsample
from convgen.oracle.comparison import MINUS_INFINITY, NAN, PLUS_INFINITY, Expected
from convgen.oracle.rounding import EPS, TINY, finite, summation
from convgen.oracle.rule import Context, Result, moved, rule


@dataclass(frozen=True)
class Taps:
    """Along one axis. Each array has the taps on its first axis, and broadcasts to the result on the rest."""

    cells: Array  # -1 where there is no tap
    weights: Array
    errors: Array  # of the weights, in float32
    normalises: bool = False

    def sum(self, reads: Callable[[int], "_Sum"], bounded: bool, limit: float) -> "_Sum":
        """`reads` gives what lies under the tap of each number."""
        count = len(self.cells)
        rounding = min(count * EPS, summation(count))
        weights, errors = (np.where(self.cells < 0, 0, each) for each in (self.weights, self.errors))
        errors = errors + rounding * np.abs(weights)
        value, bound, size, overflows = np.zeros(()), np.zeros(()), np.zeros(()), np.zeros((), bool)
        for tap in range(count):
            x, is_tap = reads(tap), self.cells[tap] >= 0
            value = value + np.where(is_tap, weights[tap] * x.value, 0)
            if bounded:
                own = finite(np.abs(x.value) + x.bound)
                bound = bound + np.where(is_tap, np.abs(weights[tap]) * x.bound + errors[tap] * own, 0)
                size, overflows = size + np.abs(weights[tap]) * own, overflows | (is_tap & x.overflows)
        overflows = overflows | (size + bound > limit)
        if self.normalises:
            value = value / weights.sum(0)
            bound = (bound + np.abs(value) * errors.sum(0)) / np.abs(weights.sum(0)) + EPS * np.abs(value)
        return _Sum(*np.broadcast_arrays(value, bound + TINY, overflows))


@dataclass(frozen=True)
class _Sum:
    value: Array
    bound: Array
    overflows: Array  # where a sum on the way to it may

    @classmethod
    def of(cls, x: Expected) -> "_Sum":
        return cls(*np.broadcast_arrays(x.value, x.bound, False))

    def __getitem__(self, index: tuple[slice | Array, ...]) -> "_Sum":
        return _Sum(self.value[index], self.bound[index], self.overflows[index])


def blended(op: Upsample, context: Context, x: Expected) -> Result:
    axes = [taps_of(op, axis, source) for axis, source in enumerate(x.value.shape[2:])]
    return _axis_by_axis(axes, context, x)


def taps_of(op: Upsample, axis: int, source: int) -> Taps | None:
    """As taps by outputs. None where the axis keeps its cells."""
    line, outputs = op.maps[axis], np.arange(op.sizes[axis])
    assert isinstance(line, AxisMap)
    if line.keeps_cells and len(outputs) == source:
        return None
    positions, reach = outputs * line.step + line.start, RADII[op.mode] * line.width
    if op.clamps_positions:
        positions = positions.clip(0, (source - 1) * line.divisor)
    cells = (positions - reach) // line.divisor + 1 + np.arange(-(-2 * reach // line.divisor))[:, None]
    offsets = cells * line.divisor - positions
    is_tap = offsets == 0 if line.keeps_cells else offsets <= reach
    if op.clamps_positions or op.excludes_outside:
        is_tap &= (cells >= 0) & (cells < source)
    weights, errors = _filter(op.mode, np.abs(offsets), line.width, op.coefficient)
    return Taps(np.where(is_tap, cells.clip(0, source - 1), -1), weights, errors, op.normalises)


def _filter(mode: str, distance: Array, width: int, a: float) -> tuple[Array, Array]:
    """The weights at distance / width, and their errors. The cubic is Keys's."""
    u, rest = distance / width, (width - distance) / width
    if mode == "linear":
        return rest, 3 * EPS * np.abs(rest)
    weights = np.where(u < 1, (a + 2) * u**3 - (a + 3) * u**2 + 1, a * (u**3 - 5 * u**2 + 8 * u - 4))
    return np.where((u == 1) | (u == 2), 0, weights), 32 * EPS * np.abs(rest)


@rule.register
def _adaptive_pool(op: AdaptivePool, context: Context, x: Expected) -> Result:
    windows = list(map(adaptive_windows, x.value.shape[2:], op.sizes))
    if op.fold == "avg":
        axes = [Taps(cells, np.ones(cells.shape), np.zeros(cells.shape), True) for cells in windows]
        return _axis_by_axis(axes, context, x)

    def largest(array: Array) -> Array:
        for axis, cells in enumerate(windows, start=2):
            array = array.take(np.where(cells < 0, cells[0], cells), axis).max(axis)
        return array

    return moved(largest, x)


def adaptive_windows(source: int, size: int) -> Array:
    """Cells as taps by outputs, with -1 past a window's end."""
    first, end = np.arange(size) * source // size, -(np.arange(1, size + 1) * -source // size)
    cells = first + np.arange((end - first).max())[:, None]
    return np.where(cells < end, cells, -1)


def _axis_by_axis(axes: Sequence[Taps | None], context: Context, x: Expected) -> Result:
    """From the last, as kernels do."""

    def run(bounded: bool) -> _Sum:
        total = _Sum.of(x)
        for axis, taps in reversed(list(enumerate(axes, start=2))):
            if taps:
                trailing = tuple(range(2, 2 + x.value.ndim - 1 - axis))
                parts = (taps.cells, taps.weights, taps.errors)
                cells, weights, errors = (np.expand_dims(each, trailing) for each in parts)
                reads = partial(_taken, total, axis, taps.cells)
                total = Taps(cells, weights, errors, taps.normalises).sum(reads, bounded, context.limit())
        return total

    return _result(run)


def _taken(x: _Sum, axis: int, cells: Array, tap: int) -> _Sum:
    return x[*[slice(None)] * axis, cells[tap]]


def _result(run: Callable[[bool], _Sum]) -> Result:
    def bound() -> Expected:
        total = run(True)
        return Expected(
            total.value, total.bound, also=total.overflows * (NAN | PLUS_INFINITY | MINUS_INFINITY)
        )

    return run(False).value, bound


@rule.register
def _grid_sample(op: GridSample, context: Context, x: Expected, grid: Expected) -> Result:
    # A grid is stored before it is read, so only a constant comes here unrounded.
    stored = context.graph[context.node.inputs[1]].dtype.store(grid.value)
    points = np.where(grid.bound > 0, stored.astype(np.float64), grid.value).astype(np.float32)[:, None]
    axes = [_grid_taps(op, points[..., -1 - axis], size) for axis, size in enumerate(x.value.shape[2:])]
    source = _Sum.of(x)
    is_lost = ~np.isfinite(points).all(-1) & (op.mode == "cubic")
    planes = np.indices((*x.value.shape[:2], *[1] * len(axes)), sparse=True)[:2]

    def run(bounded: bool, chosen: tuple[Array, ...] = ()) -> _Sum:
        if len(chosen) == len(axes):
            return source[*planes, *chosen]
        taps = axes[len(chosen)]
        total = taps.sum(lambda tap: run(bounded, (*chosen, taps.cells[tap])), bounded, context.limit())
        return replace(total, value=np.where(is_lost, np.nan, total.value))

    return _result(run)


def _grid_taps(op: GridSample, coordinates: Array, size: int) -> Taps:
    """Positions are worked out in float32."""
    shift, span = np.float32(0 if op.align_corners else 0.5), np.float32(size - op.align_corners)

    def reflected(position: Array) -> Array:
        within = np.fmod(np.abs(position + shift), 2 * span)
        return np.asarray(np.minimum(within, 2 * span - within) - shift)

    position = (coordinates + np.float32(1)) * (span / 2) - shift
    if op.outside == "reflection":
        position = reflected(position)
    margin = 3 if op.outside == "zeros" or op.mode == "cubic" else 0
    position = np.fmin(np.fmax(position, np.float32(-margin)), np.float32(size - 1 + margin))
    if op.mode == "nearest":
        cells = np.rint(position)[None]
        weights, errors = np.ones(cells.shape), np.zeros(cells.shape)
    else:
        steps = np.arange(1 - RADII[op.mode], 1 + RADII[op.mode]).reshape(-1, *[1] * position.ndim)
        cells, share = np.floor(position) + steps, position - np.floor(position)
        weights, errors = _filter(op.mode, np.abs(steps - share.astype(np.float64)), 1, CUBIC_COEFFICIENT)
    if op.mode == "cubic" and op.outside != "zeros":
        cells = reflected(cells.astype(np.float32)) if op.outside == "reflection" else cells
        cells = np.nan_to_num(cells).clip(0, size - 1)
    return Taps(np.where((cells >= 0) & (cells < size), cells, -1).astype(np.int64), weights, errors)
