"""ATen's ops that move elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import indexing, rearranging, windows
from convgen.frontends.importing.extents import resized
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.torch.call import Call, converts
from convgen.ir.shapes import is_open


@converts("view reshape _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze", symbolic=True)
def _reshape(call: Call, x: Value, *how: Any) -> Value:
    if not isinstance(x, Tensor) and any(map(is_open, call.shape)):
        x = call.writer.known(x)
    return x.reshape(call.shape)


@converts("permute")
def _permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return rearranging.transpose(call.writer, x, dims)


@converts("transpose.int t")
def _transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    return rearranging.swap_axes(call.writer, x, first, second)


@converts("cat concat concatenate")
def _cat(call: Call, parts: Sequence[Value], dim: int) -> Value:
    return rearranging.concat(call.writer, parts, dim)


@converts("stack")
def _stack(call: Call, parts: Sequence[Value], dim: int) -> Value:
    shape = resized(call.shape, dim % len(call.shape), 1)
    return rearranging.concat(call.writer, [part.reshape(shape) for part in parts], dim)


@converts("slice.Tensor", symbolic=True)
def _slice(call: Call, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return rearranging.sliced(call.writer, x, dim, slice(start, end, step))


@converts("select.int", symbolic=True)
def _select(call: Call, x: Value, dim: int, index: int) -> Value:
    return rearranging.take(call.writer, x, dim, [call.writer.symbols.unbatched(index)]).reshape(call.shape)


@converts("flip")
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = rearranging.sliced(call.writer, x, dim, slice(None, None, -1))
    return x


@converts("split.Tensor split_with_sizes", symbolic=True)
def _split(call: Call, x: Value, sizes: Any, dim: int) -> Sequence[Value]:
    return rearranging.split(call.writer, x, dim, [shape[dim] for shape in call.shapes])


@converts("unbind.int")
def _unbind(call: Call, x: Value, dim: int) -> Sequence[Value]:
    return [
        part.reshape(call.shape) for part in rearranging.split(call.writer, x, dim, [1] * len(call.shapes))
    ]


@converts("expand", symbolic=True)
def _expand(call: Call, x: Value, *how: Any) -> Value:
    return rearranging.expand(call.writer, x, call.shape)


@converts("meshgrid meshgrid.indexing")
def _meshgrid(call: Call, lines: Sequence[Value], indexing: str = "ij") -> Sequence[Value]:
    axes = list(range(len(lines)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    ones = (1,) * len(lines)
    spread = (
        line.reshape(resized(ones, axis, call.shape[axis])) for line, axis in zip(lines, axes, strict=True)
    )
    return [rearranging.expand(call.writer, line, call.shape) for line in spread]


@converts("repeat", symbolic=True)
def _repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    return rearranging.tile(call.writer, x, tuple(repeats))


@converts("repeat_interleave.self_int repeat_interleave.self_Tensor", symbolic=True)
def _repeat_interleave(call: Call, x: Value, repeats: Any, dim: int | None, size: int | None) -> Value:
    if isinstance(repeats, Tensor):
        raise SpecError("its repeats must be constants")
    x, axis = (x.reshape((-1,)), 0) if dim is None else (x, axis_of(dim, x.ndim))
    if isinstance(repeats, np.ndarray):
        cells = np.arange(call.writer.symbols.settle(x.shape[axis]))
        return indexing.take(call.writer, x, axis, cells.repeat(repeats))
    return rearranging.repeat(call.writer, call.op, x, {axis: call.writer.symbols.unbatched(repeats)})


@converts("roll", symbolic=True)
def _roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    return rearranging.roll(call.writer, x if dims else x.reshape((-1,)), shifts, dims or [0]).reshape(
        x.shape
    )


@converts("pixel_shuffle pixel_unshuffle")
def _shuffle(call: Call, x: Value, factor: int) -> Value:
    move = rearranging.depth_to_space if call.op == "pixel_shuffle" else rearranging.space_to_depth
    return move(call.writer, x, factor, channels_outermost=True)


@converts("pad", symbolic=True)
def _pad(call: Call, x: Value, pad: Sequence[int], mode: str, value: float | None) -> Value:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return windows.pad(
        call.writer,
        x,
        [(0, 0)] * (x.ndim - len(pairs)) + pairs,
        mode,
        call.writer.symbols.settle(value or 0.0),
    )


@converts("constant_pad_nd", symbolic=True)
def _constant_pad(call: Call, x: Value, pad: Sequence[int], value: float) -> Value:
    return _pad(call, x, pad, "constant", value)
