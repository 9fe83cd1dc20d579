"""Ops that move elements, along any axis."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.batch import FreeBatch, NeedsFixedBatch
from convgen.frontends.importing.elementwise import binary
from convgen.frontends.importing.extents import BatchAxis, Extents, batch_axis, broadcast, per_sample, resized
from convgen.frontends.importing.writer import SpecWriter, Tensor, Value, axis_of
from convgen.ir.shapes import show
from convgen.ir.size import Size

# A slice that ends here or later ends with the axis, whatever the batch.
_OPEN_END = 2**30


def transpose(writer: SpecWriter, x: Value, order: Sequence[int]) -> Value:
    axes = [axis_of(axis, x.ndim) for axis in order]
    if sorted(axes) != list(range(x.ndim)):
        raise SpecError(f"{list(order)} is no order of {x.ndim} axes")
    if not isinstance(x, Tensor):
        return x.transpose(axes)
    if axes == sorted(axes):
        return x
    shape, longer = [x.shape[axis] for axis in axes], [axis for axis in axes if per_sample(x.shape)[axis] > 1]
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
    if writer.batch:  # the samples must lie alike in all parts
        broadcast(*(resized(part.shape, axis, 1) for part in parts))
    sources, shifts = zip(*(writer.framed(part, (axis,)) for part in parts), strict=True)
    joined = writer.layer("concat", *sources, axis=axis + shifts[0])
    return joined.reshape(resized(parts[0].shape, axis, -1))


def sliced(writer: SpecWriter, x: Value, axis: int, cut: slice) -> Value:
    axis = axis_of(axis, x.ndim)
    if batch := writer.batch:
        if axis == batch_axis(x.shape):
            if not _keeps_all(batch, x.shape[axis], cut):
                raise NeedsFixedBatch
            return x
        cut = slice(*(None if end is None else batch.settle(end) for end in (cut.start, cut.stop, cut.step)))
    cells = range(x.shape[axis])[cut]
    if cells == range(x.shape[axis]):
        return x
    source, shift = writer.framed(x, (axis,))
    if len(cells) < 2:
        cells = range(cells.start, cells.start + len(cells))
    stop = cells.stop if cells.stop >= 0 else None
    part = writer.layer("slice", source, axis=axis + shift, start=cells.start, stop=stop, step=cells.step)
    return part.reshape(resized(x.shape, axis, len(cells)))


def _keeps_all(batch: FreeBatch, size: Size, cut: slice) -> bool:
    is_open = cut.stop is None or (isinstance(cut.stop, int) and cut.stop >= _OPEN_END)
    starts_first = not cut.start or not batch.less(-size, cut.start)
    return starts_first and cut.step in (None, 1) and (is_open or not batch.less(cut.stop, size))


def split(writer: SpecWriter, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis]:
        raise SpecError(f"the parts {list(sizes)} do not add up to {x.shape[axis]}")
    return [sliced(writer, x, axis, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]


def take(writer: SpecWriter, x: Value, axis: int, indices: Sequence[int]) -> Value:
    """Each run of adjacent indices is one slice."""
    cells = [range(x.shape[axis])[index] for index in indices]
    starts = [i for i in range(len(cells)) if i == 0 or cells[i] != cells[i - 1] + 1]
    runs = [slice(cells[first], cells[end - 1] + 1) for first, end in pairwise([*starts, len(cells)])]
    return concat(writer, [sliced(writer, x, axis, run) for run in runs], axis)


def expand(writer: SpecWriter, x: Value, shape: Extents) -> Value:
    shape = broadcast(x.shape, shape)
    if not isinstance(x, Tensor):
        return writer.repeated(x, shape)
    own = (1,) * (len(shape) - x.ndim) + x.shape
    if own == shape:
        return x.reshape(shape)
    grown = [want if have == 1 else 1 for have, want in zip(own, shape, strict=True)]
    return binary(writer, "mul", x, np.broadcast_to(writer.dtype.store(1), grown))


def tile(writer: SpecWriter, x: Value, repeats: Extents) -> Value:
    x = x.reshape((1,) * (len(repeats) - x.ndim) + x.shape)
    if not isinstance(x, Tensor) and (axis := batch_axis(repeats)) is not None:
        sample = np.tile(x, per_sample(repeats))
        return writer.repeated(sample, resized(sample.shape, axis, BatchAxis(1, sample.shape[axis])))
    for axis, count in enumerate(repeats):
        if not 0 < count < 1000:
            raise SpecError(f"{count:,} repeats are not supported, only 1 to 999")
        x = concat(writer, [x] * count, axis)
    return x


def depth_to_space(writer: SpecWriter, x: Value, block: int, channels_outermost: bool) -> Value:
    if channels_outermost:
        return writer.layer("pixel_shuffle", writer.held(x), upscale_factor=block)
    batch, _, height, width = x.shape
    cells = transpose(writer, x.reshape((batch, block, block, -1, height, width)), (0, 3, 4, 1, 5, 2))
    return cells.reshape((batch, -1, height * block, width * block))


def space_to_depth(writer: SpecWriter, x: Value, block: int, channels_outermost: bool) -> Value:
    batch, channels, height, width = x.shape
    if height % block or width % block:
        raise SpecError(f"blocks of {block} do not divide {show((height, width))}")
    cells = x.reshape((batch, channels, height // block, block, width // block, block))
    stacked = transpose(writer, cells, (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 3, 5, 1, 2, 4))
    return stacked.reshape((batch, -1, height // block, width // block))
