"""Sorting, and following indices."""

from collections.abc import Sequence

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.indexing import Argsort, Gather, Indexed, OneHot, Scatter
from convgen.ir.shapes import Shape
from convgen.oracle.comparison import Expected
from convgen.oracle.integers import as_computed
from convgen.oracle.rounding import EPS, TINY
from convgen.oracle.rule import Context, Result, exact, moved, rule

_COMBINATIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@rule.register
def _gather(op: Gather, context: Context, x: Expected, *indices: Expected) -> Result:
    cells, inside = _pointed_at(op, x.value.shape, indices, context.shape)
    return moved(lambda array: np.where(inside, array[cells], 0), *as_computed(context, x))


@rule.register
def _scatter(op: Scatter, context: Context, x: Expected, updates: Expected, *indices: Expected) -> Result:
    x, updates = as_computed(context, x, updates)
    shape = np.broadcast_shapes(op.without_axes(context.shape), *(i.value.shape for i in (updates, *indices)))
    cells, inside = _pointed_at(op, context.shape, indices, shape)
    targets = tuple(along[inside] for along in cells)

    def combined(combine: np.ufunc, start: Array, terms: Array) -> Array:
        result = np.array(start)
        combine.at(result, targets, np.broadcast_to(terms, shape)[inside])
        return result

    if op.combination == "replace":
        last = combined(np.maximum, np.full(context.shape, -1), np.arange(inside.size).reshape(shape))
        return moved(
            lambda old, new: np.where(last < 0, old, np.broadcast_to(new, shape).flat[last]), x, updates
        )
    combine = _COMBINATIONS[op.combination]
    value = combined(combine, x.value, updates.value)
    if value.dtype == np.int64:
        return exact(value)

    def bound() -> Array:
        if op.combination in ("max", "min"):
            return combined(np.maximum, x.bound, updates.bound)
        steps = combined(np.add, np.zeros(context.shape), np.ones(()))
        usual = combined(combine, np.abs(x.value), np.abs(updates.value))
        error = combined(combine, x.size, updates.size) * (1 + EPS) ** steps - usual
        if op.combination == "mul":  # what underflows on the way is lost, however it would have grown
            error += steps * TINY * combined(combine, np.ones(context.shape), np.maximum(updates.size, 1))
        return np.asarray(error)

    return value, bound


@rule.register
def _one_hot(op: OneHot, context: Context, x: Expected) -> Result:
    classes = np.indices(context.shape, sparse=True)[op.axis]
    return exact(((x.value == classes) | (x.value == classes - op.classes)).astype(np.float64))


@rule.register
def _argsort(op: Argsort, context: Context, x: Expected) -> Result:
    ranks = np.unique(x.value, return_inverse=True)[1].reshape(x.value.shape)  # all NaNs share the highest
    order = np.argsort(-ranks if op.descending else ranks, op.axis, kind="stable")
    return exact(order.take(np.arange(op.count), op.axis))


def _pointed_at(
    op: Indexed, source: Shape, indices: Sequence[Expected], shape: Shape
) -> tuple[tuple[Array, ...], Array]:
    """For each cell of `shape`: its coordinates in the source, and whether the indices are in range."""
    cells = [along % size for along, size in zip(np.indices(shape, sparse=True), source, strict=True)]
    inside = np.ones(shape, bool)
    for axis, index in zip(op.axes, (each.value.astype(np.int64) for each in indices), strict=True):
        inside &= (-source[axis] <= index) & (index < source[axis])
        cells[axis] = index % source[axis]
    return tuple(np.broadcast_to(along, shape) for along in cells), inside
