"""Padding, pooling and resampling."""

from collections.abc import Sequence
from typing import Any, TypeVar

from convgen.errors import SpecError
from convgen.frontends.importing.rearranging import sliced
from convgen.frontends.importing.writer import Positions, SpecWriter, Table, Tensor, Value
from convgen.ir.shapes import Shape, show
from convgen.ir.window import Window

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


def window_keys(window: Window) -> Table:
    return {
        "kernel_size": per_axis(window.kernel),
        "stride": per_axis(window.stride),
        "dilation": per_axis(window.dilation),
        "padding": written_padding(window.padding),
    }


def pad(writer: SpecWriter, x: Value, pairs: Pairs, mode: str = "constant", value: float = 0.0) -> Value:
    """A pair for every axis. A negative amount crops."""
    if len(pairs) != x.ndim:
        raise SpecError(f"it has padding for {len(pairs)} axes, but its input has {x.ndim}")
    if mode != "constant":
        for axis, (before, after) in enumerate(pairs):
            x = sliced(writer, x, axis, slice(max(-before, 0), after if after < 0 else None))
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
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
    y = writer.layer("max_pool", writer.held(x), **window_keys(window), ceil_mode=ceil_mode)
    return y, Positions(y.layer, y.shape, x.shape)


def avg_pool(
    writer: SpecWriter, x: Value, window: Window, ceil_mode: bool, count_include_pad: bool
) -> Tensor:
    keys: Table = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return writer.layer("avg_pool", writer.held(x), **window_keys(window), **keys)


def max_unpool(writer: SpecWriter, x: Value, indices: Value, sizes: Shape) -> Tensor:
    if not isinstance(indices, Positions):
        raise SpecError("its indices must come straight from a max pool")
    if indices.pooled[2:] != sizes:
        raise SpecError(
            f"it gives {show(sizes)}, but only the pool's {show(indices.pooled[2:])} is supported"
        )
    return writer.layer("max_unpool", writer.held(x), indices=indices.layer)


def upsample(
    writer: SpecWriter, x: Value, mode: str, sizes: Shape, scales: Sequence[float] | None, **keys: Any
) -> Tensor:
    """`scales`, where given, place the cells. They may differ from the ratio of the sizes."""
    if scales is None:
        return writer.layer("upsample", writer.held(x), mode=mode, size=per_axis(sizes), **keys)
    if mode == "linear":  # the sizes may have been worked out in float32, where 10 x 0.7 is 7
        axes = zip(scales, x.shape[2:], sizes, strict=True)
        scales = [scale if scale * old >= new else new / old * (1 + 2**-40) for scale, old, new in axes]
    return writer.layer("upsample", writer.held(x), mode=mode, scale_factor=per_axis(scales), **keys)
