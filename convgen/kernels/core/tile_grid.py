"""Which tile of the work each block of a launch takes."""

from math import prod

from convgen.emit.indices import digits
from convgen.ir.shapes import is_open
from convgen.ir.size import Size


class TileGrid:
    """Blocks count through its axes, innermost first, so neighbours along the first run together.

    Each keyword is an axis, and gives its tiles. The kernel's frame declares a coordinate of that name, and
    a constant for the count: `x_tile` and `X_TILES`. The outermost grows with the batch, so it has none.
    """

    def __init__(self, **axes: Size | int) -> None:
        self._axes = axes

    @property
    def blocks(self) -> Size:
        return Size.of(prod(self._axes.values()))

    @property
    def constants(self) -> dict[str, Size | int]:
        return {_count_of(axis): tiles for axis, tiles in list(self._axes.items())[:-1]}

    def coordinates(self, block: str) -> dict[str, Size]:
        """Those of a block, whose index is a C expression."""
        counts = (
            Size.of(n).alias(_count_of(a)) if is_open(n) else _count_of(a) for a, n in self._axes.items()
        )
        return dict(zip(self._axes, digits(block, counts), strict=True))


def _count_of(axis: str) -> str:
    return f"{axis.upper()}S"
