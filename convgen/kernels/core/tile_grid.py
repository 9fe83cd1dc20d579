"""Which tile of the work each block of a launch takes."""

from math import prod

from convgen.emit.indices import Index, by_name, digits, total
from convgen.ir.size import Size
from convgen.program.records import persistent_grid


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
        return dict(zip(self._axes, digits(block, self._counts), strict=True))

    @property
    def _counts(self) -> list[Index]:
        """By their names in the kernel."""
        return [by_name(_count_of(axis), tiles) for axis, tiles in self._axes.items()]


class PersistentGrid(TileGrid):
    """No more blocks than the GPU holds at once, of which each takes tile after tile.

    The frame declares the number of `tiles` in place of a block's coordinates. The kernel locates each tile.
    """

    def __init__(self, blocks_per_sm: int, **axes: Size | int) -> None:
        super().__init__(**axes)
        self._blocks_per_sm = blocks_per_sm

    @property
    def blocks(self) -> Size:
        return persistent_grid(super().blocks, self._blocks_per_sm)

    @property
    def tiles(self) -> Size:
        """As the kernel counts them, by the names of its constants."""
        *_, outermost = self._axes.values()
        return prod(map(total, self._counts[:-1]), start=Size.of(outermost))


def several(**axes: int) -> dict[str, int]:
    """Those that have more than one tile, for a kernel that names an axis only then."""
    return {axis: count for axis, count in axes.items() if count > 1}


def _count_of(axis: str) -> str:
    return f"{axis.upper()}S"
