"""Reading and writing at indices, and sorting."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import rearranging
from convgen.frontends.importing.extents import Extents, broadcast, per_sample, resized
from convgen.frontends.importing.symbols import NeedsFixedBatch, has_batch
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.dtypes import DType
from convgen.ir.shapes import is_open

# Runs of adjacent indices that are still written as slices. Those of channels can fold into weights.
_FEW_RUNS, _FEW_RUNS_OF_CHANNELS = 16, 512


def gather(writer: SpecWriter, x: Value, indices: Mapping[int, Value]) -> Tensor:
    """There are indices for some axes. All have the input's rank, and broadcast."""
    rest = tuple(1 if axis in indices else size for axis, size in enumerate(x.shape))
    shape = broadcast(rest, *(each.shape for each in indices.values()))
    return Tensor(_layer(writer, "gather", [x], indices, shape), shape)


def scatter(writer: SpecWriter, x: Value, indices: Mapping[int, Value], updates: Value, reduce: str) -> Value:
    """The updates lie along the first of the indexed axes."""
    rest = tuple(1 if axis in indices else size for axis, size in enumerate(x.shape))
    shape = broadcast(rest, updates.shape, *(each.shape for each in indices.values()))
    if any(has_batch(new) and not has_batch(old) for old, new in zip(x.shape, shape, strict=True)):
        raise NeedsFixedBatch
    values = [x, writer.cast(updates)]
    # Integers that overflow keep their low bits.
    with writer.giving(DType.INT64 if writer.dtype.is_integer and reduce in ("add", "mul") else writer.dtype):
        y = Tensor(_layer(writer, "scatter", values, indices, shape, reduce=reduce), x.shape)
    return writer.cast(y)


def take(writer: SpecWriter, x: Value, axis: int, indices: Value) -> Value:
    """As NumPy's."""
    axis = axis_of(axis, x.ndim)
    if not isinstance(indices, Tensor):
        cells = indices.ravel().tolist()
        runs = 1 + sum(after != before + 1 for before, after in pairwise(cells))
        if runs <= (_FEW_RUNS_OF_CHANNELS if axis == 1 else _FEW_RUNS):
            taken = rearranging.take(writer, x, axis, cells)
            return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return indexed(writer, x, {axis: indices})


def indexed(writer: SpecWriter, x: Value, indices: Mapping[int, Value], shared: int = 0) -> Value:
    """NumPy's advanced indexing. The first `shared` axes of the indices are the input's own."""
    first, listed = min(indices), broadcast(*(each.shape[shared:] for each in indices.values()))
    added = max(len(listed) - 1, 0)
    after = x.shape[first + 1 :]
    spread = {
        axis + added * (axis > first): each.reshape(
            (
                *each.shape[:shared],
                *[1] * (first + 1 + added - each.ndim),
                *each.shape[shared:],
                *[1] * len(after),
            )
        )
        for axis, each in indices.items()
    }
    y = gather(writer, x.reshape((*x.shape[: first + 1], *[1] * added, *after)), spread)
    rest = [size for axis, size in enumerate(y.shape) if axis > first + added and axis not in spread]
    y = y.reshape((*y.shape[: first + len(listed)], *rest))
    if _are_adjacent(indices):
        return y
    places = range(first, first + len(listed))
    return rearranging.transpose(writer, y, [*places, *(a for a in range(y.ndim) if a not in places)])


def put(writer: SpecWriter, x: Value, indices: Mapping[int, Value], values: Value, reduce: str) -> Value:
    """Writes to what `indexed` would read."""
    first, listed = min(indices), broadcast(*(each.shape for each in indices.values()))
    rank = x.ndim - len(indices) + len(listed)
    values = values.reshape(((1,) * rank + values.shape)[-rank:] if rank else ())
    if not _are_adjacent(indices):
        moved = range(len(listed), len(listed) + first)
        values = rearranging.transpose(writer, values, [*moved, *(a for a in range(rank) if a not in moved)])
    before, after = values.shape[:first], list(values.shape[first + len(listed) :])
    if any(size != 1 for size in values.shape[first : first + len(listed)]):
        values = _expanded(writer, values, (*before, *listed, *after))
    for axis in sorted(indices)[1:]:
        after.insert(axis - first - 1, 1)
    line = resized((1,) * x.ndim, first, -1)
    lines = {axis: _expanded(writer, indices[axis], listed).reshape(line) for axis in sorted(indices)}
    return scatter(writer, x, lines, values.reshape((*before, -1, *after)), reduce)


def gather_elements(writer: SpecWriter, x: Value, axis: int, indices: Value) -> Tensor:
    """Where the indices are shorter on another axis, they read the start of it."""
    axis = axis_of(axis, x.ndim)
    return gather(writer, _cropped(writer, x, resized(indices.shape, axis, x.shape[axis])), {axis: indices})


def scatter_elements(
    writer: SpecWriter, x: Value, axis: int, indices: Value, updates: Value, reduce: str
) -> Value:
    axis = axis_of(axis, x.ndim)
    for other, (size, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis and not writer.symbols.agree(size, wanted):
            start = rearranging.sliced(writer, x, other, slice(wanted))
            start = scatter_elements(writer, start, axis, indices, updates, reduce)
            return overwritten(writer, x, other, slice(wanted), start)
    return scatter(writer, x, {axis: indices}, _cropped(writer, updates, indices.shape), reduce)


def overwritten(writer: SpecWriter, x: Value, axis: int, cut: slice, part: Value) -> Value:
    """With a slice replaced. An unbroken one makes a concat, whose parts are mostly written in place."""
    axis, less = axis_of(axis, x.ndim), writer.symbols.less
    size, length, start = x.shape[axis], part.shape[axis], cut.start or 0
    if length == 0 or size == length:
        return writer.cast(part) if length else x
    if has_batch(size):
        raise NeedsFixedBatch
    if less(start, 0):
        start = 0 if less(size + start, 0) else size + start
    if cut.step not in (None, 1):
        stop = start + length * cut.step
        is_known = not (is_open(start) or is_open(stop))
        cells = (
            np.arange(start, stop, cut.step)
            if is_known
            else rearranging.counted(writer, start, stop, cut.step)
        )
        return scatter(writer, x, {axis: cells.reshape(resized((1,) * x.ndim, axis, -1))}, part, "replace")
    ends = [
        slice(start) if less(0, start) else None,
        slice(start + length, None) if less(start + length, size) else None,
    ]
    before, after = ([rearranging.sliced(writer, x, axis, end)] if end else [] for end in ends)
    return rearranging.concat(writer, [*before, part, *after], axis)


def one_hot(writer: SpecWriter, indices: Value, classes: int, axis: int) -> Tensor:
    axis = axis_of(axis, indices.ndim + 1)
    source = writer.held(indices, writer.outer_frame(indices.shape))
    y = writer.layer("one_hot", source, num_classes=classes, axis=axis + 1)
    return Tensor(y.layer, (*indices.shape[:axis], classes, *indices.shape[axis:]))


def top(writer: SpecWriter, x: Value, axis: int, count: int, descending: bool) -> list[Value]:
    """The first cells in sorted order, and their indices."""
    axis = axis_of(axis, x.ndim)
    source, shift = writer.framed(x, (axis,))
    with writer.giving(DType.INT64):
        layer = writer.layer("argsort", source, axis=axis + shift, k=count, descending=descending).layer
    order = Tensor(layer, resized(x.shape, axis, count))
    with writer.giving(writer.type_of(x)):
        return [Tensor(writer.layer("gather", source, layer, axis=axis + shift).layer, order.shape), order]


def _layer(
    writer: SpecWriter,
    op: str,
    values: list[Value],
    indices: Mapping[int, Value],
    shape: Extents,
    **keys: Any,
) -> str:
    """Each value is held sample by sample, without the axes on which all have one cell."""
    x = values[0]
    if any(has_batch(x.shape[axis]) for axis in indices):
        raise NeedsFixedBatch
    kept = [axis for axis, size in enumerate(per_sample(shape)) if size != 1 or axis in indices]

    def held(value: Value) -> str:
        return writer.held(value, writer.outer_frame(tuple(value.shape[axis] for axis in kept)))

    pointers = [_checked(writer, each, x.shape[axis]) for axis, each in indices.items()]
    axes = [1 + kept.index(axis) for axis in indices]
    return writer.layer(op, *map(held, (*values, *pointers)), axis=axes, **keys).layer


def _checked(writer: SpecWriter, indices: Value, size: int) -> Value:
    """Constants must be in range, and then fit int32."""
    if isinstance(indices, Tensor):
        return indices
    less = writer.symbols.less
    if not less(int(indices.max()), size) or less(size, -int(indices.min())):
        raise SpecError(f"an index is out of range for an axis of {size}")
    return indices.astype(np.int32)


def _are_adjacent(indices: Mapping[int, Value]) -> bool:
    return max(indices) - min(indices) < len(indices)


def _expanded(writer: SpecWriter, x: Value, shape: Extents) -> Value:
    with writer.giving(writer.type_of(x)):
        return rearranging.expand(writer, x, shape)


def _cropped(writer: SpecWriter, x: Value, shape: Sequence[Any]) -> Value:
    for axis, (size, wanted) in enumerate(zip(x.shape, shape, strict=False)):
        if size != 1 and not writer.symbols.agree(size, wanted):
            x = rearranging.sliced(writer, x, axis, slice(wanted))
    return x
