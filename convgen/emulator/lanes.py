"""Sets of threads.

A value is an array that broadcasts to (blocks, threads). One that is the same in every block has a single
row, and one that is the same in every thread has a single column, so that most address arithmetic and
most checks are done once for all the blocks.
"""

from functools import cached_property, lru_cache

import numpy as np

from convgen.emulator.scalars import CELLS, Array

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
        self.mask = mask
        self.shape = (blocks, mask.shape[1])
        self.count = int(np.count_nonzero(mask)) * blocks // len(mask)
        self.everyone = self.count == blocks * mask.shape[1]

    def like(self, mask: Array) -> "Lanes":
        """Other lanes of the same cohort."""
        mask = compact(mask)
        return (
            _in_every_block(mask.tobytes(), self.shape[0]) if len(mask) == 1 else Lanes(mask, self.shape[0])
        )

    def where(self, condition: Array) -> "Lanes | None":
        """Those of these lanes that meet the condition, if any do."""
        count = np.count_nonzero(condition)
        if count in (0, condition.size):
            return self if count else None
        chosen = self.like(self.mask & condition)
        return self if chosen.count == self.count else chosen if chosen.count else None

    def require(self, condition: Array, message: str) -> None:
        if failing := self.where(~condition):
            raise Fault(message, int(failing.ids[0]))

    def by_value(self, values: Array) -> list[tuple[int, "Lanes"]]:
        """These lanes, divided by the value that each holds."""
        if values.size == 1:
            return [(values.item(), self)]
        parts = []
        rest: Lanes | None = self
        while rest:
            block, thread = divmod(int(rest.positions[0]), self.shape[1])
            value = values.item(block % len(values), thread % values.shape[1])
            part = rest.where(same := values == value)
            assert part
            parts.append((value, part))
            rest = None if part is rest else rest.where(~same)
        return parts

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
        """The inverse of `pick` for rows of bytes, with zeros for the other lanes."""
        if self.everyone:
            return picked.reshape(*self.shape, -1)
        cell = CELLS[picked.shape[1]]
        placed = np.zeros((*self.shape, picked.shape[1]), np.uint8)
        placed.view(cell).reshape(-1)[self.positions] = picked.view(cell)[:, 0]
        return placed


@lru_cache(maxsize=128)
def _in_every_block(mask: bytes, blocks: int) -> Lanes:
    """Loops divide their threads in the same way on every lap."""
    return Lanes(np.frombuffer(mask, bool)[None], blocks)
