"""Ops that move elements, along any axis."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.elementwise import binary
from convgen.frontends.importing.extents import BatchAxis, Extents, batch_axis, broadcast, per_sample, resized
from convgen.frontends.importing.padded import UNKNOWN_LENGTH
from convgen.frontends.importing.symbols import NeedsFixedBatch, Symbols, has_batch
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div, extent, is_open, least, most, show
from convgen.ir.size import Size

# A slice that ends here or later ends with the axis, whatever its size.
_OPEN_END = 2**30


def transpose(writer: SpecWriter, x: Value, order: Sequence[int]) -> Value:
    axes = [axis_of(axis, x.ndim) for axis in order]
    if sorted(axes) != list(range(x.ndim)):
        raise SpecError(f"{list(order)} is no order of {x.ndim} axes")
    if not isinstance(x, Tensor):
        return x.transpose(axes)
    if axes == sorted(axes):
        return x
    shape, longer = (
        [x.shape[axis] for axis in axes],
        [axis for axis in axes if per_sample(x.shape)[axis] != 1],
    )
    if writer.batch and longer == sorted(longer):  # only the batch moves, and the layers keep that in front
        return x.reshape(shape)
    frame = writer.frame(x.shape) if axes[0] == 0 else writer.outer_frame(x.shape)
    source, shift = writer.held(x, frame), len(frame) - x.ndim
    dims = [*range(shift), *(axis + shift for axis in axes)]
    return writer.layer("transpose", source, dims=dims).reshape(shape)


def swap_axes(writer: SpecWriter, x: Value, first: int, second: int) -> Value:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return transpose(writer, x, order)


def concat(writer: SpecWriter, parts: Sequence[Value], axis: int) -> Value:
    parts = [writer.cast(part) for part in parts if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    axis = axis_of(axis, parts[0].ndim)
    if writer.batch and len({batch_axis(part.shape) for part in parts}) > 1:
        raise NeedsFixedBatch
    if writer.symbols:  # the samples must lie alike in all parts
        common = broadcast(*(resized(part.shape, axis, 1) for part in parts))
        parts = [writer.conformed(part, resized(common, axis, part.shape[axis])) for part in parts]
    sources, shifts = zip(*(writer.framed(part, (axis,)) for part in parts), strict=True)
    joined = writer.layer("concat", *sources, axis=axis + shifts[0])
    return joined.reshape(resized(parts[0].shape, axis, joined.shape[axis + shifts[0]]))


def sliced(writer: SpecWriter, x: Value, axis: int, cut: slice) -> Value:
    axis = axis_of(axis, x.ndim)
    if axis == batch_axis(x.shape):
        if not _keeps_all(writer.symbols, x.shape[axis], cut):
            raise NeedsFixedBatch
        return x
    start, stop = map(writer.symbols.unbatched, (cut.start, cut.stop))
    if writer.pads(x, axis) and any(end is not None and least(end) < 0 for end in (start, stop)):
        raise SpecError(UNKNOWN_LENGTH)
    cut = slice(start, stop, 1 if cut.step is None else writer.symbols.settle(cut.step))
    if any(map(is_open, (x.shape[axis], start, stop))):
        return _open_slice(writer, x if isinstance(x, Tensor) else writer.known(x), axis, cut)
    cells = range(x.shape[axis])[cut]
    if cells == range(x.shape[axis]):
        return x
    if not cells and isinstance(x, Tensor):  # no layer can read it, but a concat leaves it out
        return Tensor(x.layer, resized(x.shape, axis, 0))
    source, shift = writer.framed(x, (axis,))
    if len(cells) < 2:
        cells = range(cells.start, cells.start + len(cells))
    stop = cells.stop if cells.stop >= 0 else None
    part = writer.layer("slice", source, axis=axis + shift, start=cells.start, stop=stop, step=cells.step)
    return part.reshape(resized(x.shape, axis, len(cells)))


def _open_slice(writer: SpecWriter, x: Tensor, axis: int, cut: slice) -> Tensor:
    size, (first, last) = x.shape[axis], (-1, 1) if cut.step > 0 else (1, -1)

    def unless_past(end: int | None, side: int) -> int | None:
        is_past = end is None or least(end * side) >= _OPEN_END or most(size - end * side) <= -(cut.step < 0)
        return None if is_past else end

    start, stop = unless_past(cut.start, first), unless_past(cut.stop, last)
    if cut.step == 1 and not start and stop is None:
        return x
    source, shift = writer.framed(x, (axis,))
    part = writer.layer("slice", source, axis=axis + shift, start=start, stop=stop, step=cut.step)
    return part.reshape(resized(x.shape, axis, part.shape[axis + shift]))


def _keeps_all(symbols: Symbols, size: Size, cut: slice) -> bool:
    to_end = cut.stop is None or (isinstance(cut.stop, int) and cut.stop >= _OPEN_END)
    starts_first = not cut.start or not symbols.less(-size, cut.start)
    return starts_first and cut.step in (None, 1) and (to_end or not symbols.less(cut.stop, size))


def split(writer: SpecWriter, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if not writer.symbols.agree(sum(sizes), x.shape[axis]):
        raise SpecError(f"the parts {list(sizes)} do not add up to {x.shape[axis]}")
    return [sliced(writer, x, axis, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]


def take(writer: SpecWriter, x: Value, axis: int, indices: Sequence[int]) -> Value:
    """Each run of adjacent indices is one slice."""
    size, less = x.shape[axis], writer.symbols.less
    if batch_axis(x.shape) == axis % x.ndim:
        raise NeedsFixedBatch
    cells = [extent(index + size) if less(index, 0) else index for index in indices]
    if any(less(cell, 0) or not less(cell, size) for cell in cells):
        raise SpecError(f"an index is out of range for an axis of {size}")
    if writer.pads(x, axis):
        raise SpecError(UNKNOWN_LENGTH)
    starts = [i for i in range(len(cells)) if i == 0 or cells[i] != cells[i - 1] + 1]
    runs = [slice(cells[first], cells[end - 1] + 1) for first, end in pairwise([*starts, len(cells)])]
    return concat(writer, [sliced(writer, x, axis, run) for run in runs], axis)


def expand(writer: SpecWriter, x: Value, shape: Extents) -> Value:
    shape = broadcast(x.shape, shape)
    if not isinstance(x, Tensor):
        if x.size == 1 or not any(map(is_open, per_sample(shape))):
            return writer.repeated(x, shape)
        x = writer.known(x)
    own = (1,) * (len(shape) - x.ndim) + x.shape
    grown = tuple(want if have == 1 else 1 for have, want in zip(own, shape, strict=True))
    if all(size == 1 for size in grown):
        return x.reshape(shape)
    return binary(writer, "mul", x, writer.repeated(writer.dtype.store(1), grown))


def roll(writer: SpecWriter, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    totals: dict[int, int] = defaultdict(int)
    for shift, axis in zip(shifts, axes, strict=True):
        totals[axis_of(axis, x.ndim)] += writer.symbols.unbatched(shift)
    source, moved = writer.framed(x, totals)
    y = writer.layer("roll", source, shifts=list(totals.values()), axis=[axis + moved for axis in totals])
    return Tensor(y.layer, x.shape)


def tile(writer: SpecWriter, x: Value, repeats: Extents) -> Value:
    x = x.reshape((1,) * (len(repeats) - x.ndim) + x.shape)
    is_named = any(map(is_open, repeats))
    if not isinstance(x, Tensor) and not is_named and (axis := batch_axis(repeats)) is not None:
        sample = np.tile(x, per_sample(repeats))
        return writer.repeated(sample, resized(sample.shape, axis, BatchAxis(1, sample.shape[axis])))
    for axis, count in enumerate(repeats):
        if has_batch(count):
            before, after = x.shape[:axis], x.shape[axis:]
            copies = expand(writer, x.reshape((*before, 1, *after)), (*before, count, *after))
            x = copies.reshape(resized(x.shape, axis, count * after[0]))
    return repeat(writer, "repeat", x, {a: count for a, count in enumerate(repeats) if not has_batch(count)})


def repeat(writer: SpecWriter, op: str, x: Value, counts: Mapping[int, int]) -> Value:
    """`op` is repeat or repeat_interleave. On the axis of the batch, each sample makes its own copies."""
    counts = {axis: count for axis, count in counts.items() if count != 1}
    if not counts:
        return x
    x = x if isinstance(x, Tensor) else writer.known(x)
    frame = writer.outer_frame(x.shape) if 0 in counts else writer.frame(x.shape)
    axes = [axis + len(frame) - x.ndim for axis in counts]
    y = writer.layer(op, writer.held(x, frame), repeats=list(counts.values()), axis=axes)

    def grown(size: Any, count: int) -> Any:
        if not isinstance(size, BatchAxis):
            return size * count
        outer, inner = size.outer, size.inner
        return BatchAxis(outer * count, inner) if op == "repeat" else BatchAxis(outer, inner * count)

    return Tensor(y.layer, tuple(grown(n, counts[a]) if a in counts else n for a, n in enumerate(x.shape)))


def counted(writer: SpecWriter, start: int, stop: int, step: int) -> Value:
    """As `range`, in int32."""
    numbers = (*map(writer.symbols.unbatched, (start, stop)), writer.symbols.settle(step))
    if any(isinstance(number, float) and not number.is_integer() for number in numbers):
        raise SpecError("a range over a named size must count in whole numbers")
    start, stop, step = (int(number) if isinstance(number, float) else number for number in numbers)
    if step == 1:
        return writer.counting(start, stop)
    with writer.giving(DType.INT32):
        steps = binary(writer, "mul", writer.counting(0, ceil_div(stop - start, step)), step)
        return binary(writer, "add", steps, writer.number(start)) if start else steps


def depth_to_space(writer: SpecWriter, x: Value, block: int, channels_outermost: bool) -> Value:
    if channels_outermost:
        return writer.layer("pixel_shuffle", writer.held(x), upscale_factor=block)
    batch, _, height, width = x.shape
    cells = transpose(writer, x.reshape((batch, block, block, -1, height, width)), (0, 3, 4, 1, 5, 2))
    return cells.reshape((batch, -1, height * block, width * block))


def space_to_depth(writer: SpecWriter, x: Value, block: int, channels_outermost: bool) -> Value:
    batch, channels, height, width = x.shape
    if not all(writer.symbols.agree(size % block, 0) for size in (height, width)):
        raise SpecError(f"blocks of {block} do not divide {show((height, width))}")
    cells = x.reshape((batch, channels, height // block, block, width // block, block))
    stacked = transpose(writer, cells, (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 3, 5, 1, 2, 4))
    return stacked.reshape((batch, -1, height // block, width // block))
