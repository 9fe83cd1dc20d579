"""Sliding windows as tensors."""

from collections.abc import Sequence
from math import prod

from convgen.frontends.importing.extents import batch_axis, resized
from convgen.frontends.importing.rearranging import sliced, transpose
from convgen.frontends.importing.symbols import NeedsFixedBatch
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.importing.windows import window_keys
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.shapes import extent
from convgen.ir.window import Window


def unfold(writer: SpecWriter, x: Value, window: Window) -> Tensor:
    """From (N, channels, *sizes) to (N, channels x taps, *positions)."""
    y = writer.layer("unfold", _as_channels(writer, x), **window_keys(writer, window, x))
    return Tensor(y.layer, (x.shape[0], x.shape[1] * window.taps, *y.shape[2:]))


def fold(writer: SpecWriter, x: Value, window: Window, sizes: Sequence[int]) -> Tensor:
    """From (N, channels x taps, windows) to (N, channels, *sizes)."""
    wanted = list(map(writer.symbols.unbatched, sizes))
    y = writer.layer("fold", _as_channels(writer, x), output_size=wanted, **window_keys(writer, window, x))
    return y.reshape((x.shape[0], -1, *y.shape[2:]))


def windows_along(writer: SpecWriter, x: Value, axis: int, size: int, step: int) -> Value:
    """The axis then counts the windows, and a new last one has their cells."""
    axis = axis_of(axis, x.ndim)
    if axis == batch_axis(x.shape):
        raise NeedsFixedBatch
    size, step = map(writer.symbols.settle, (size, step))
    count = extent((x.shape[axis] - size) // step + 1)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if step == size:  # a view
        blocks = sliced(writer, x, axis, slice(count * size)).reshape((*before, count, size, *after))
        return transpose(writer, blocks, [*(a for a in range(blocks.ndim) if a != axis + 1), axis + 1])
    frame = writer.frame(x.shape, (axis,))
    along = axis + len(frame) - x.ndim
    if along < 2 or len(frame) > 5:
        frame, along = (frame[0], prod(frame[1:along]), frame[along], prod(frame[along + 1 :])), 2
    kernel, stride = (list(resized((1,) * (len(frame) - 2), along - 2, n)) for n in (size, step))
    y = writer.layer("unfold", writer.held(x, frame), kernel_size=kernel, stride=stride)
    taps = y.reshape((y.shape[0], frame[1], size, *y.shape[2:]))
    last = transpose(writer, taps, [0, 1, *range(3, taps.ndim), 2])
    assert isinstance(last, Tensor)
    return Tensor(last.layer, (*before, count, *after, size))


def _as_channels(writer: SpecWriter, x: Value) -> str:
    """Channels do not meet, so they can take in whatever is folded into the batch."""
    if not writer.batch:
        return writer.held(x)
    if batch_axis(x.shape) not in (0, None):
        raise NeedsFixedBatch
    batch, pictures, channels, *sizes = writer.outer_frame(x.shape)
    return writer.held(x, (batch, pictures * channels, *sizes))
