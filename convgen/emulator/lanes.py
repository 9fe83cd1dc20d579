"""Sets of threads.

A value is an array that broadcasts to (blocks, threads). One that is the same in every block has a single
row, and one that is the same in every thread has a single column, so that most address arithmetic and
most checks are done once for all the blocks.
"""

from functools import cached_property

import numpy as np

from convgen.emulator.scalars import Array

WARP = 32
BLOCK_SHIFT = 39  # a lane's id is its block, shifted by this much, plus its thread
IN_BLOCK = (1 << BLOCK_SHIFT) - 1


class Fault(Exception):
    """A broken rule. The scheduler adds the kernel, the instruction and the place in the grid."""

    def __init__(self, message: str, lane: int | None = None) -> None:
        super().__init__(message)
        self.lane = lane


def compact(values: Array) -> Array:
    """One row, if all the blocks agree."""
    return values[:1] if len(values) > 1 and (values == values[:1]).all() else values


def in_warps(values: Array) -> Array:
    """(blocks, threads) as (blocks, warps, 32)."""
    return values.reshape(len(values), -1, WARP)


def any_of(flags: Array) -> Array:
    """Along the last axis."""
    found: Array = np.logical_or.reduce(flags, axis=-1)
    return found


class Lanes:
    """The threads that run an instruction. Never changed, so that what follows from it is worked out once."""

    def __init__(self, mask: Array, blocks: int) -> None:
        self.mask = compact(mask)
        self.shape = (blocks, mask.shape[1])
        count = np.count_nonzero(self.mask)
        self.empty = count == 0
        self.everyone = count == self.mask.size

    def where(self, condition: Array) -> "Lanes | None":
        """Those of these lanes that meet the condition, if any do."""
        count = np.count_nonzero(condition)
        if count in (0, condition.size):
            return self if count else None
        chosen = Lanes(self.mask & condition, self.shape[0])
        if chosen.empty:
            return None
        return self if np.array_equal(chosen.mask, self.mask) else chosen

    def require(self, condition: Array, message: str) -> None:
        if failing := self.where(~condition):
            raise Fault(message, int(failing.ids[0]))

    def by_value(self, values: Array) -> list[tuple[int, "Lanes"]]:
        """These lanes, divided by the value that each holds."""
        if values.size == 1:
            return [(values.item(), self)]
        wide, mask = np.broadcast_arrays(values, self.mask)
        distinct = np.unique(wide[mask]).tolist()
        if len(distinct) == 1:
            return [(distinct[0], self)]
        return [(value, Lanes(mask & (values == value), self.shape[0])) for value in distinct]

    @cached_property
    def warps(self) -> Array:
        """Whether each warp has a lane here."""
        return any_of(in_warps(self.mask))

    @cached_property
    def blocks(self) -> Array:
        """Whether each block has a lane here, as a column."""
        return any_of(self.mask)[:, None]

    @cached_property
    def warp_count(self) -> int:
        return int(np.count_nonzero(self.warps)) * self.shape[0] // len(self.mask)

    @cached_property
    def whole_warps(self) -> bool:
        return bool(np.count_nonzero(self.mask) == WARP * np.count_nonzero(self.warps))

    @cached_property
    def positions(self) -> Array:
        return np.flatnonzero(np.broadcast_to(self.mask, self.shape))

    @cached_property
    def ids(self) -> Array:
        blocks, threads = self.shape
        return self.pick((np.arange(blocks)[:, None] << BLOCK_SHIFT) + np.arange(threads))

    def widen(self, values: Array) -> Array:
        """The value with a column for every thread."""
        return values if values.shape[1] > 1 else values.repeat(self.shape[1], axis=1)

    def pick(self, values: Array) -> Array:
        """A flat list with an entry for each of these lanes."""
        rest = values.shape[2:]
        if values.shape[:2] != self.shape:
            narrow, values = values, np.empty(self.shape + rest, values.dtype)
            values[...] = narrow
        flat = values.reshape(-1, *rest)
        return flat if self.everyone else flat.take(self.positions, axis=0)

    def place(self, picked: Array) -> Array:
        """The inverse of `pick`, with zeros for the other lanes."""
        if self.everyone:
            return picked.reshape(self.shape + picked.shape[1:])
        placed = np.zeros(self.shape + picked.shape[1:], picked.dtype)
        placed.reshape(-1, *picked.shape[1:])[self.positions] = picked
        return placed
