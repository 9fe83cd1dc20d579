"""Resizing, and sampling at a grid's points."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.elementwise import formula
from convgen.frontends.importing.rearranging import sliced
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.importing.windows import per_axis
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.shapes import Shape, is_open, larger


def upsample(
    writer: SpecWriter, x: Value, mode: str, sizes: Shape, scales: Sequence[float] | None, **keys: Any
) -> Tensor:
    """`scales`, where given, place the cells. They may differ from the ratio of the sizes."""
    source, size = writer.held(x), per_axis(tuple(map(writer.symbols.unbatched, sizes)))
    if scales is None:
        return writer.layer("upsample", source, mode=mode, size=size, **keys)
    # The sizes may have been rounded up, or worked out in float32, where 10 x 0.7 is 7.
    axes = list(zip(scales, x.shape[2:], sizes, strict=True))
    if not any(is_open(old) for _, old, _ in axes):
        follow = all(int(scale * old) == new for scale, old, new in axes)
        keys["size"] = None if follow else size
    elif not mode.startswith("nearest"):
        scales = [s if is_open(old) or s * old >= new else new / old * (1 + 2**-40) for s, old, new in axes]
    return writer.layer("upsample", source, mode=mode, scale_factor=per_axis(scales), **keys)


def grid_sample(writer: SpecWriter, x: Value, grid: Value, mode: str, outside: str, corners: bool) -> Tensor:
    keys: Any = {"mode": mode, "padding_mode": outside, "align_corners": corners}
    y = writer.layer("grid_sample", writer.held(x), writer.held(grid), **keys)
    return y.reshape((*x.shape[:2], *grid.shape[1:-1]))


def affine_grid(writer: SpecWriter, theta: Value, sizes: Shape, corners: bool) -> Value:
    """Each sample's matrix times the point (x, y, z, 1) of each cell, in one expression."""
    rank = len(sizes)
    if theta.shape[1:] != (rank, rank + 1):
        raise SpecError(f"for {rank} spatial axes, it needs matrices of {rank} x {rank + 1}")
    lined_up = (theta.shape[0], *[1] * rank, rank)
    operands = {f"m{i}": sliced(writer, theta, 2, slice(i, i + 1)).reshape(lined_up) for i in range(rank + 1)}
    for i, size in enumerate(reversed(sizes)):
        operands[f"p{i}"] = _centres(writer, writer.symbols.unbatched(size), corners).reshape(
            (-1, *[1] * (i + 1))
        )
    terms = [f"{{m{i}}} * {{p{i}}}" for i in range(rank)]
    return formula(writer, " + ".join([*terms, f"{{m{rank}}}"]), **operands)


def _centres(writer: SpecWriter, size: int, corners: bool) -> Value:
    """Of an axis's cells, from -1 to 1."""
    span = larger(size - corners, 1)
    if not is_open(size):
        return ((2 * np.arange(size) + 1 - size) / span).astype(np.float32)
    operands = {"i": writer.counting(0, size), "size": writer.number(size), "span": writer.number(span)}
    with writer.giving(writer.wide, pinned=True):
        return formula(writer, "(2 * {i} + 1 - {size}) / {span}", **operands)
