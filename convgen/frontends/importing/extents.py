"""Shapes as a foreign graph has them: the batch may lie on any one axis, alone or folded in with more."""

from collections.abc import Iterable, Sequence
from itertools import chain, combinations, zip_longest
from math import prod
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.importing.symbols import NeedsFixedBatch, has_batch
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, extent, is_open
from convgen.ir.size import BATCH, Size

# Whole numbers and `Size`s. While the batch is free, one of them may hold it.
Extents = tuple[Any, ...]


class BatchAxis(Size):
    """The size of the axis that holds the batch, which knows the order of its cells.

    Attention's (batch * heads) has the heads `inner`, and a flattened (length, batch) has the length `outer`.
    """

    def __init__(self, outer: int = 1, inner: int = 1) -> None:
        super().__init__((BATCH * (outer * inner))._terms.items())
        self.outer, self.inner = outer, inner

    def __pos__(self) -> Size:
        return Size(self._terms.items())


def batch_axis(shape: Sequence[Any]) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if has_batch(size)]
    if len(axes) > 1:
        raise NeedsFixedBatch
    return axes[0] if axes else None


def per_sample(shape: Iterable[Any]) -> Shape:
    """What one sample has of a shape."""
    sizes = []
    for size in shape:
        sizes.append(extent(size.given(batch=1)) if isinstance(size, Size) else int(size))
        if has_batch(size) and (typical(sizes[-1]) < 1 or size != BATCH * sizes[-1]):
            raise NeedsFixedBatch
    return tuple(sizes)


def at_batch(shape: Iterable[Any], batch: int) -> Shape:
    return tuple(extent(size.given(batch=batch)) if isinstance(size, Size) else size for size in shape)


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
    known = [size for size in sample if size != -1]
    rest = _quotient(per_sample(old), known) if -1 in sample and all(typical(tuple(known))) else 0
    new = tuple(rest if size == -1 else size for size in sample)
    if typical(prod(new)) != typical(count) or sample.count(-1) > 1 or min(typical(new), default=1) < 1:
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
        return _divides(new[:axis], ahead) and _divides((*ahead, exported), new[: axis + 1])

    def likelihood(axis: int) -> tuple[bool, ...]:
        stays = new == at_batch(old, exported) and axis == batch_axis(old)
        is_on_border = prod(new[:axis]) == prod(ahead)
        return stays, new[axis] == exported, wanted[axis] == -1, axis < len(new) - 1, is_on_border

    # A batch of 1 fits on both sides of a border. Either is right, but the wrong one may soon be mixed.
    axis = max(filter(fits, range(len(new))), key=likelihood, default=None)
    if axis is None:
        raise NeedsFixedBatch
    return _with_batch_on(axis, resized(new, axis, extent(new[axis] // exported)), ahead)


def broadcast(*shapes: Extents) -> Extents:
    """As NumPy's. Each sample must meet only itself. An open extent is never taken to be 1."""
    axes = zip_longest(*(per_sample(shape)[::-1] for shape in shapes), fillvalue=1)
    result = tuple(map(_common, axes))[::-1]
    places = {(axis - len(shape), shape[axis]) for shape in shapes if (axis := batch_axis(shape)) is not None}
    if not places:
        return result
    axis = next(iter(places))[0]
    sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
    ordered = {size.outer: size for size in sizes if isinstance(size, BatchAxis)}
    if (
        len(places) > 1
        or len(set(typical(per_sample(sizes)))) > 1
        or not all(map(has_batch, sizes))
        or len(ordered) > 1
    ):
        raise NeedsFixedBatch
    return resized(result, axis, next(iter(ordered.values()), BatchAxis(1, result[axis])))


def _common(sizes: Shape) -> int:
    """A number, if there is one among them."""
    longer = tuple(size for size in sizes if size != 1)
    if len(set(typical(longer))) > 1:
        raise ValueError(f"the sizes {' and '.join(map(str, longer))} do not broadcast")
    return min(longer, key=is_open, default=1)


def _quotient(above: Shape, below: Sequence[int]) -> int:
    """Of their products. An open product cannot be taken apart, so its own factors are tried."""
    dividend, divisor, factors = prod(above), prod(below), [size for size in above if is_open(size)]
    for part in chain(*(combinations(factors, count) for count in range(len(factors) + 1))):
        times = typical(dividend) // typical(divisor * prod(part))
        if prod(part) * times * divisor == dividend:
            return extent(prod(part) * times)
    return extent(dividend // divisor)


def _divides(below: Shape, above: Shape) -> bool:
    return _quotient(above, below) * prod(below) == prod(above)


def _ahead_of_batch(shape: Extents) -> Shape:
    """Their product is how many runs of all the samples the elements make."""
    axis = batch_axis(shape)
    if axis is None:
        raise NeedsFixedBatch
    return (*shape[:axis], shape[axis].outer)


def _with_batch_on(axis: int, sample: Shape, ahead: Shape) -> Extents:
    outer = _quotient(ahead, sample[:axis])
    if not _divides(sample[:axis], ahead) or not _divides((outer,), sample[axis : axis + 1]):
        raise NeedsFixedBatch
    return resized(sample, axis, BatchAxis(outer, _quotient(sample[axis : axis + 1], (outer,))))
