"""Which sectors of global memory each block touches, and how much of them it uses."""

import numpy as np

from convgen.emulator.counters import SECTOR, BlockTraffic
from convgen.emulator.lanes import BLOCK_SHIFT
from convgen.emulator.scalars import Array

MAX_UNMERGED = 1 << 21


class Footprint:
    """Rows of block, sector and a mask of the bytes used."""

    def __init__(self) -> None:
        self._parts = [np.zeros((3, 0), np.int64)]
        self._unmerged = 0

    def add(self, addresses: Array, size: int, ids: Array) -> None:
        used = ((1 << size) - 1) << (addresses % SECTOR)
        self._parts.append(np.stack([ids >> BLOCK_SHIFT, addresses // SECTOR, used]))
        self._unmerged += len(addresses)
        if self._unmerged > MAX_UNMERGED:
            self._merge()

    def _merge(self) -> Array:
        rows = np.concatenate(self._parts, axis=1)
        if rows.size:
            rows = rows[:, np.lexsort(rows[:2])]
            starts = np.flatnonzero(np.diff(rows[:2], prepend=-1).any(axis=0))
            rows = np.vstack([rows[:2, starts], np.bitwise_or.reduceat(rows[2], starts)])
        self._parts, self._unmerged = [rows], 0
        return rows

    def totals(self, blocks: int) -> list[list[int]]:
        """Sectors, and bytes used, for each block."""
        block, _, used = self._merge()
        weights = (None, np.bitwise_count(used))
        return [np.bincount(block, weight, blocks).astype(int).tolist() for weight in weights]


class TrafficLog:
    def __init__(self) -> None:
        self._read, self._written = Footprint(), Footprint()

    def note(self, addresses: Array, size: int, ids: Array, written: bool) -> None:
        (self._written if written else self._read).add(addresses, size, ids)

    def end_cohort(self, blocks: list[int]) -> list[BlockTraffic]:
        columns = (*self._read.totals(len(blocks)), *self._written.totals(len(blocks)))
        self._read, self._written = Footprint(), Footprint()
        return [BlockTraffic(*row) for row in zip(blocks, *columns, strict=True)]
