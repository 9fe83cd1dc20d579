"""Shapes as a foreign graph has them: the batch may lie on any one axis, alone or folded in with more."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.batch import NeedsFixedBatch
from convgen.ir.shapes import Shape
from convgen.ir.size import BATCH, Size

# Whole numbers and, while the batch is free, one `Size`.
Extents = tuple[Any, ...]


class BatchAxis(Size):
    """The size of the axis that holds the batch, which knows the order of its cells.

    Attention's (batch * heads) has the heads `inner`, and a flattened (length, batch) has the length `outer`.
    """

    def __init__(self, outer: int = 1, inner: int = 1) -> None:
        super().__init__((BATCH * (outer * inner))._terms.items())
        self.outer = outer

    def __pos__(self) -> Size:
        return Size(self._terms.items())


def batch_axis(shape: Sequence[Any]) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
    if len(axes) > 1:
        raise NeedsFixedBatch
    return axes[0] if axes else None


def per_sample(shape: Iterable[Any]) -> Shape:
    """What one sample has of a shape."""
    sizes = []
    for size in shape:
        sizes.append(size(batch=1) if isinstance(size, Size) else int(size))
        if isinstance(size, Size) and (sizes[-1] < 1 or size != BATCH * sizes[-1]):
            raise NeedsFixedBatch
    return tuple(sizes)


def at_batch(shape: Iterable[Any], batch: int) -> Shape:
    return tuple(size(batch=batch) if isinstance(size, Size) else size for size in shape)


def resized(shape: Extents, axis: int, size: Size | int) -> Extents:
    return (*shape[:axis], size, *shape[axis:][1:])


def plain(size: Any) -> Any:
    """As a graph's own arithmetic sees it: a number if it is one, and with no order of cells."""
    if not isinstance(size, Size):
        return size
    return int(size) if size.is_constant else +size


def reshaped(old: Extents, wanted: Iterable[Any]) -> Extents:
    """One size may be -1. The batch stays where it is among the elements, unless a `BatchAxis` places it."""
    sizes = list(wanted)
    count, sample = prod(per_sample(old)), per_sample(sizes)
    rest = count // max(abs(prod(sample)), 1)
    new = tuple(rest if size == -1 else size for size in sample)
    if prod(new) != count or sample.count(-1) > 1 or any(size < 1 for size in new):
        raise SpecError(f"{' x '.join(map(str, old))} cannot become {sizes}")
    axis = batch_axis(sizes)
    if batch_axis(old) is None and axis is None:
        return new
    if axis is not None and isinstance(sizes[axis], BatchAxis):
        return resized(new, axis, sizes[axis])
    if axis is None and -1 not in sample:
        raise NeedsFixedBatch
    return _with_batch_on(sample.index(-1) if axis is None else axis, new, _ahead_of_batch(old))


def reshaped_as_exported(old: Extents, wanted: Sequence[int], exported: int) -> Extents:
    """One of the `wanted` numbers holds the batch of the export: that of an axis where the samples lie."""
    new, ahead = reshaped(at_batch(old, exported), wanted), _ahead_of_batch(old)

    def fits(axis: int) -> bool:
        return ahead % prod(new[:axis]) == 0 and prod(new[: axis + 1]) % (ahead * exported) == 0

    def likelihood(axis: int) -> tuple[bool, ...]:
        return new[axis] == exported, wanted[axis] == -1, axis < len(new) - 1, prod(new[:axis]) == ahead

    # A batch of 1 fits on both sides of a border. Either is right, but the wrong one may soon be mixed.
    axis = max(filter(fits, range(len(new))), key=likelihood, default=None)
    if axis is None:
        raise NeedsFixedBatch
    return _with_batch_on(axis, resized(new, axis, new[axis] // exported), ahead)


def broadcast(*shapes: Extents) -> Extents:
    """As NumPy's. Each sample must meet only itself."""
    result = np.broadcast_shapes(*map(per_sample, shapes))
    places = {(axis - len(shape), shape[axis]) for shape in shapes if (axis := batch_axis(shape)) is not None}
    if not places:
        return result
    axis = next(iter(places))[0]
    sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
    ordered = {size.outer: size for size in sizes if isinstance(size, BatchAxis)}
    if len(places) > 1 or len(set(sizes)) > 1 or len(ordered) > 1:
        raise NeedsFixedBatch
    return resized(result, axis, next(iter(ordered.values()), BatchAxis(1, result[axis])))


def _ahead_of_batch(shape: Extents) -> int:
    """How many runs of all the samples the elements make."""
    axis = batch_axis(shape)
    if axis is None:
        raise NeedsFixedBatch
    return int(prod(shape[:axis]) * shape[axis].outer)


def _with_batch_on(axis: int, sample: Shape, ahead: int) -> Extents:
    outer, rest = divmod(ahead, prod(sample[:axis]))
    if rest or sample[axis] % outer:
        raise NeedsFixedBatch
    return resized(sample, axis, BatchAxis(outer, sample[axis] // outer))
