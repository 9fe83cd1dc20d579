"""Results whose length depends on the data, as a detector's does. They have a fixed length, and a count.

Only a layer that treats each row alone may read one, since the rows past the count mean nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.spec.activations import ACTIVATIONS
from convgen.ir.shapes import Shape

UNKNOWN_LENGTH = "it needs the number of boxes that were kept, which is known only when the net runs"
_CELL_BY_CELL = (*ACTIVATIONS, "add", "sub", "mul", "div", "elementwise", "cast", "identity")
_MOVES = ("concat", "slice", "gather", "roll", "repeat", "repeat_interleave")
_ALONG_AXES = (*_MOVES, "softmax", "argmax", "argmin", "max", "min", "sum", "mean")


@dataclass(frozen=True)
class Padded:
    axis: int  # of the layer's rows
    count: str  # the layer that gives it


def padding_after(
    table: Mapping[str, Any], padded: Mapping[str, Padded], shape_of: Callable[[str], Shape], shape: Shape
) -> Padded | None:
    """That of a layer's result, which has this shape."""
    sources = [name for name in table["from"] if name in padded]
    if not sources:
        return None
    own, before = padded[sources[0]], shape_of(sources[0])
    axis = _axis_after(table, own.axis, before, shape, reads_rows=table["from"][0] in padded)
    if axis is None or any(padded[name] != own for name in sources):
        raise SpecError(UNKNOWN_LENGTH)
    return replace(own, axis=axis)


def _axis_after(
    table: Mapping[str, Any], axis: int, before: Shape, after: Shape, reads_rows: bool
) -> int | None:
    op, named = table["op"], table.get("axis", [])
    if op == "transpose":
        return int(table["dims"].index(axis))
    if op == "reshape":
        rows = (prod(before[:axis]), before[axis])
        return next((a for a in reversed(range(len(after))) if (prod(after[:a]), after[a]) == rows), None)
    keeps_first = op == "slice" and not table.get("start") and table["step"] == 1
    if op in _CELL_BY_CELL or keeps_first or (op == "gather" and not reads_rows):
        return axis
    axes = named if isinstance(named, list) else [named]
    if op not in _ALONG_AXES or axis in axes:
        return None
    return axis - sum(each < axis for each in axes if len(after) < len(before))
