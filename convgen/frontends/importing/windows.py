"""Padding and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from convgen.errors import SpecError
from convgen.frontends.importing.indexing import scatter
from convgen.frontends.importing.rearranging import sliced
from convgen.frontends.importing.values import Positions, Tensor, Value
from convgen.frontends.importing.writer import SpecWriter, Table
from convgen.ir.dtypes import DType
from convgen.ir.open_extents import open_extents, with_extents
from convgen.ir.shapes import Shape, ceil_div, extent, larger, least, smaller
from convgen.ir.window import Padding, Window

T = TypeVar("T")
Pairs = Sequence[tuple[int, int]]


def per_axis(values: Sequence[T]) -> T | list[T]:
    """One value where all axes have the same."""
    return values[0] if len(set(values)) == 1 else list(values)


def written_padding(pairs: Pairs) -> Any:
    symmetric = all(before == after for before, after in pairs)
    return per_axis([before for before, _ in pairs]) if symmetric else [list(pair) for pair in pairs]


def pairs_of(written: Any, rank: int) -> Pairs:
    amounts = written if isinstance(written, list) else [written] * rank
    return [(amount[0], amount[1]) if isinstance(amount, list) else (amount, amount) for amount in amounts]


def same_padding(window: Window, sizes: Shape, more_at_end: bool = True) -> Padding:
    axes = zip(sizes, window.stride, window.reach, strict=True)
    totals = (larger((ceil_div(size, step) - 1) * step + reach - size, 0) for size, step, reach in axes)
    return tuple(halves(total, more_at_end) for total in totals)


def halves(total: int, more_at_end: bool) -> tuple[int, int]:
    before = total // 2 if more_at_end else total - total // 2
    return extent(before), extent(total - before)


def window_keys(writer: SpecWriter, window: Window, x: Value) -> Table:
    """Of all that a window has, only padding that is "same" can follow a named size."""
    is_same = bool(open_extents(window.padding)) and window.padding == same_padding(window, x.shape[2:])
    window = with_extents(replace(window, padding=()) if is_same else window, writer.symbols.settle)
    return {
        "kernel_size": per_axis(window.kernel),
        "stride": per_axis(window.stride),
        "dilation": per_axis(window.dilation),
        "padding": "same" if is_same else written_padding(window.padding),
    }


def pad(writer: SpecWriter, x: Value, pairs: Pairs, mode: str = "constant", value: float = 0.0) -> Value:
    """A pair for every axis. A negative amount crops."""
    if len(pairs) != x.ndim:
        raise SpecError(f"it has padding for {len(pairs)} axes, but its input has {x.ndim}")
    pairs = [(writer.symbols.unbatched(before), writer.symbols.unbatched(after)) for before, after in pairs]
    if mode != "constant":
        for axis, (before, after) in enumerate(pairs):
            stop = larger(x.shape[axis] + smaller(after, 0), 0) if least(after) < 0 else None
            x = sliced(writer, x, axis, slice(larger(-before, 0), stop))
        pairs = [(larger(before, 0), larger(after, 0)) for before, after in pairs]
    axes = [axis for axis, pair in enumerate(pairs) if any(pair)]
    if not axes:
        return x
    source, shift = writer.framed(x, axes)
    if not shift and axes[0] >= 2 and x.ndim <= 5:
        keys = {"padding": written_padding(pairs[2:])}
    else:
        keys = {"axis": [axis + shift for axis in axes], "padding": [list(pairs[axis]) for axis in axes]}
    padded = writer.layer("pad", source, **keys, mode=mode, value=value if mode == "constant" else None)
    return padded.reshape(
        size + sum(pair) if any(pair) else size for size, pair in zip(x.shape, pairs, strict=True)
    )


def max_pool(writer: SpecWriter, x: Value, window: Window, ceil_mode: bool) -> tuple[Tensor, Positions]:
    source, keys = writer.held(x), {**window_keys(writer, window, x), "ceil_mode": ceil_mode}

    @cache
    def indices() -> Tensor:
        with writer.giving(DType.INT64):
            return writer.layer("max_pool_indices", source, **keys)

    y = writer.layer("max_pool", source, **keys)
    return y, Positions(y.layer, y.shape, x.shape, indices)


def avg_pool(
    writer: SpecWriter, x: Value, window: Window, ceil_mode: bool, count_include_pad: bool
) -> Tensor:
    keys: Table = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    _, scaling = writer.dequantized.get(writer.held(x), ("", None))
    if scaling and scaling.zero_point is not None and count_include_pad and not ceil_mode:
        # The pool can read eight bits only once they are padded with their zero point.
        x = pad(writer, x, [(0, 0), (0, 0), *window.padding])
        window = replace(window, padding=((0, 0),) * window.rank)
    return writer.layer("avg_pool", writer.held(x), **window_keys(writer, window, x), **keys)


def max_unpool(writer: SpecWriter, x: Value, indices: Value, sizes: Shape, counted_from: int = 2) -> Value:
    """The indices number the cells of all axes from `counted_from` on."""
    if (
        isinstance(indices, Positions)
        and indices.layer not in writer.dequantized
        and len(sizes) == indices.ndim - 2
        and all(map(writer.symbols.agree, indices.pooled[2:], sizes))
    ):
        return writer.layer("max_unpool", writer.held(x), indices=indices.layer)
    shape, flat = (*x.shape[:2], *sizes), (*x.shape[:counted_from], -1)
    zeros = writer.repeated(writer.dtype.store(0), shape).reshape(flat)
    return scatter(writer, zeros, {counted_from: indices.reshape(flat)}, x.reshape(flat), "replace").reshape(
        shape
    )
