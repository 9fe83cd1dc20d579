"""Stream-K: the blocks of a persistent Hopper kernel share the tiles of its last waves evenly.

templates/device/turns.cuh.j2 works out the same at a call, and macros/stream_k.j2 adds the parts up.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from math import gcd, prod
from typing import Any

from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div
from convgen.ir.size import Size
from convgen.kernels.core.cost import Usage
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch
from convgen.kernels.core.tile_grid import PersistentGrid
from convgen.kernels.core.work import BYTES_PER_TRIP
from convgen.program.records import persistent_grid
from convgen.program.target import Target

MOST_UNITS = 1024  # of one tile, so that their products with a count of blocks fit 32 bits
MOST_SHARERS = 4  # of a tile, in uneven parts
# Sharing is worth an estimate if the mean SM would idle for so many steps, and for this share of its work.
LEAST_IDLE_STEPS, LEAST_IDLE = 3, 0.04


class SharedGrid(PersistentGrid):
    """With up to `splits` blocks for each tile."""

    def __init__(self, splits: int, **axes: Size | int) -> None:
        super().__init__(1, **axes)
        self._splits = splits

    @property
    def blocks(self) -> Size:
        return persistent_grid(Size.of(prod(self._axes.values())) * self._splits, 1)


class Sharing(ABC):
    """At the spec's batch and typical sizes, on the target's typical card."""

    most_splits: int  # blocks for each tile

    @property
    @abstractmethod
    def task(self) -> Task[Any]: ...

    @property
    @abstractmethod
    def tiles(self) -> int: ...

    @property
    @abstractmethod
    def units(self) -> int:
        """A shared tile is cut into so many."""

    @property
    @abstractmethod
    def sums(self) -> int:
        """Of one tile."""

    @property
    def splits(self) -> int:
        return min(self.most_splits, self.units)

    @cached_property
    def blocks(self) -> int:
        return min(self.tiles * self.splits, self.task.target.sm_count)

    @cached_property
    def shared_tiles(self) -> int:
        """Those of a last wave that is not full, and of the wave before it."""
        left_over = self.tiles % self.blocks if self.most_splits > 1 else 0
        return left_over and min(self.tiles, self.blocks + left_over)

    @property
    def fitted_cuts(self) -> list[int]:
        """The unit at which each block's share starts, and their end. Empty if the shares are even."""
        return []

    @property
    def stored_parts(self) -> int:
        """A block that comes last to a tile stores nothing, if the others have long been done with it."""
        cuts = self.blocks - gcd(self.blocks, self.shared_tiles)
        if self.fitted_cuts:
            cuts = sum(cut % self.units > 0 for cut in self.fitted_cuts)
        return cuts + (self.tiles if self.tiles < self.blocks else 0)

    @property
    def room(self) -> int:
        """For each sample, the blocks that the workspace lets share tiles."""
        return ceil_div(self.blocks, self.task.samples(batch=self.task.batch))

    @property
    def scratch(self) -> dict[str, Scratch]:
        """A block leaves up to two parts, and each of its consumers has a counter."""
        sums = self.sums
        return {
            "parts": Scratch("parts", DType.FLOAT32, 2 * self.room * sums, used=self.stored_parts * sums),
            "arrivals": Scratch("arrivals", DType.INT32, 2 * self.room, zeroed=True),
        }

    def moving_parts(self, shares: int) -> Usage:
        """One of so many equal shares of the parts' stores and loads."""
        sums = 2 * self.stored_parts * self.sums / shares
        return Usage(instructions=sums / WARP, l2_bytes=4 * sums)

    @property
    def last_trips(self) -> float:
        """The last to arrive counts itself in, and reads more parts than its share."""
        if not self.shared_tiles:
            return 0
        surplus = self.stored_parts * max(1 / self.shared_tiles - 1 / self.blocks, 0)
        return 3 + surplus * 4 * self.sums / BYTES_PER_TRIP


def filling_splits(target: Target, tiles: int, steps: int) -> list[int]:
    """The blocks for each tile that fill every SM, if many would idle."""
    idle, filling = -tiles % target.sm_count, max(ceil_div(target.sm_count, tiles), 2)
    wasteful = idle * steps >= LEAST_IDLE_STEPS * target.sm_count and idle >= LEAST_IDLE * tiles
    return [filling] if wasteful and filling <= MOST_SHARERS else []
