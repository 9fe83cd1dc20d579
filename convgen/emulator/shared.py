"""The shared memory of a cohort of blocks, with its bounds, bank and race checks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convgen.emulator.clocks import WHO, Clocks, Kind
from convgen.emulator.lanes import BLOCK_SHIFT, WARP, Fault, Lanes, compact
from convgen.emulator.scalars import CELLS, Array, split

BASE = 1024  # the first address, as on a GPU that reserves a kilobyte
BANK_ROW = 128
MAX_PATTERNS = 4096


@dataclass
class Access:
    """Who touches which aligned cells of `size` bytes. The three arrays broadcast together."""

    size: int
    blocks: Array
    threads: Array  # (lanes, 1)
    cells: Array  # (lanes, cells for each lane)

    @property
    def same_in_all_blocks(self) -> bool:
        return self.blocks.ndim == 3

    def overlapping(self, size: int) -> Array:
        """The same bytes, as cells of another size."""
        if size >= self.size:
            return self.cells if size == self.size else self.cells // (size // self.size)
        parts = self.size // size
        cells: Array = self.cells[:, :, None] * parts + np.arange(parts)
        return cells.reshape(len(cells), -1)

    def look_up(self, shadow: Array, cells: Array) -> Array:
        found: Array = shadow[0].take(cells, axis=0) if len(shadow) == 1 else shadow[self.blocks, cells]
        return found

    def culprit(self, wrong: Array, stamps: Array) -> tuple[int, int]:
        """The first lane that is wrong, and the stamp that it met."""
        wrong, ids, stamps = np.broadcast_arrays(wrong, (self.blocks << BLOCK_SHIFT) + self.threads, stamps)
        return int(ids[wrong][0]), int(stamps[wrong][0])


@dataclass
class Pattern:
    """One address for each lane. Loops repeat a few of these, so they are kept."""

    access: Access
    index: Array  # the cell of every lane, with 0 for those that sit out
    mask: Array

    @cached_property
    def conflicts(self) -> int:
        """Extra passes through the banks. One pass serves 128 bytes, so wide accesses go in phases."""
        size = self.access.size
        banks = BANK_ROW // max(size, 4)
        words = np.where(self.mask, self.index // max(4 // size, 1), -1).reshape(-1, banks)
        words.sort(axis=1)
        distinct = words >= 0
        distinct[:, 1:] &= words[:, 1:] != words[:, :-1]
        slots = np.arange(len(words))[:, None] * banks + words % banks
        passes = np.bincount(slots[distinct], minlength=words.size).reshape(-1, banks).max(axis=1)
        return int(passes.sum() - np.count_nonzero(passes))

    @cached_property
    def repeats(self) -> bool:
        cells = np.sort(np.where(self.mask, self.index, -1), axis=1)
        return bool(((cells[:, 1:] == cells[:, :-1]) & (cells[:, 1:] >= 0)).any())


class SharedMemory:
    def __init__(self, blocks: int, end: int, clocks: Clocks) -> None:
        self.end = end
        self.clocks = clocks
        self.bytes = np.full((blocks, -(-end // BANK_ROW) * BANK_ROW), 0xFF, np.uint8)
        self._every_block = np.arange(blocks)[:, None, None]
        self._patterns: dict[tuple[int, bytes, bytes], Pattern] = {}
        # The stamp of each cell's last write, and of its last read by each warp, for each size of cell.
        self._writes: dict[int, Array] = {}
        self._reads: dict[tuple[int, Kind], Array] = {}

    def cells(self, size: int) -> Array:
        return self.bytes.view(CELLS[size])

    def check_range(self, addresses: Array, size: int, alignment: int, lanes: Lanes) -> None:
        for wrong, problem in (
            (
                (addresses < BASE) | (addresses > self.end - size),
                f"outside the block's {self.end - BASE} bytes",
            ),
            (addresses & (alignment - 1) != 0, f"misaligned: it must be a multiple of {alignment}"),
        ):
            if failing := lanes.where(wrong):
                offset = int(failing.pick(addresses)[0]) - BASE
                message = f"an access of {size} bytes at offset {offset} of shared memory is {problem}"
                raise Fault(message, int(failing.ids[0]))

    def access(self, size: int, mask: Array, cells: Array) -> Access:
        """The access in which the lanes of `mask` touch `cells`, which is (blocks, threads, count)."""
        if len(mask) == len(cells) == 1:
            (threads,) = mask[0].nonzero()
            touched = cells[0] if cells.shape[1] == 1 else cells[0, threads]
            return Access(size, self._every_block, threads[:, None], touched)
        shape = (len(self.bytes), mask.shape[1])
        blocks, threads = np.broadcast_to(mask, shape).nonzero()
        touched = np.broadcast_to(cells, (*shape, cells.shape[2]))[blocks, threads]
        return Access(size, blocks[:, None], threads[:, None], touched)

    def pattern(self, addresses: Array, size: int, lanes: Lanes) -> Pattern:
        addresses = compact(lanes.widen(addresses) if lanes.everyone else addresses * lanes.mask)
        key = (size, addresses.tobytes(), lanes.mask.tobytes()) if len(addresses) == 1 else None
        if key is not None and key in self._patterns:
            return self._patterns[key]
        self.check_range(addresses, size, size, lanes)
        index = addresses // size
        pattern = Pattern(self.access(size, lanes.mask, index[:, :, None]), index, lanes.mask)
        if key is not None and len(self._patterns) < MAX_PATTERNS:
            self._patterns[key] = pattern
        return pattern

    def load(self, pattern: Pattern) -> Array:
        """(blocks, threads, bytes)"""
        cells = self.cells(pattern.access.size)
        if len(pattern.index) == 1:
            loaded = cells.take(pattern.index[0], axis=1)
        else:
            loaded = cells.take(pattern.index + self._every_block[:, 0] * cells.shape[1])
        return split(loaded, np.dtype(np.uint8))

    def store(self, pattern: Pattern, data: Array) -> None:
        access = pattern.access
        values = data.view(CELLS[access.size])[:, :, 0]
        if values.shape != (shape := (len(self.bytes), self.clocks.threads)):
            values = np.broadcast_to(values, shape)
        threads, cells = access.threads[:, 0], access.cells[:, 0]
        blocks = slice(None) if access.same_in_all_blocks else access.blocks[:, 0]
        self.cells(access.size)[blocks, cells] = values[blocks, threads]
        if pattern.repeats:
            lost = (self.load(pattern) != data).any(axis=2) & pattern.mask
            if lost.any():
                block, thread = np.argwhere(lost)[0].tolist()
                message = "race in shared memory: two threads write different values to one address"
                raise Fault(message, (block << BLOCK_SHIFT) + thread)

    def note_read(self, access: Access, time: int, kind: Kind = Kind.THREAD) -> None:
        self.check_against_writes(access, "read", needs_proxy_fence=kind in (Kind.WGMMA, Kind.BULK_STORE))
        key = (access.size, kind)
        shadow = self._reads[key] = self._writable(self._reads.get(key), access, self.clocks.warps)
        stamps = access.threads + (time + kind * self.clocks.threads)
        shadow[access.blocks if len(shadow) > 1 else 0, access.cells, access.threads >> 5] = stamps

    def note_write(
        self, access: Access, time: int, kind: Kind = Kind.THREAD, actor: int | None = None
    ) -> None:
        self.check_against_writes(access, "write")
        for (size, _), reads in self._reads.items():
            stamps = access.look_up(reads, access.overlapping(size))
            self._check_order(access, stamps.reshape(*stamps.shape[:-2], -1), "write", "read")
        shadow = self._writes[access.size] = self._writable(self._writes.get(access.size), access)
        who = access.threads + kind * self.clocks.threads if actor is None else actor * WARP
        shadow[access.blocks if len(shadow) > 1 else 0, access.cells] = time + who

    def forget_reads(self) -> None:
        """After a barrier of every thread, no plain read can be part of a race."""
        self._reads = {key: shadow for key, shadow in self._reads.items() if key[1] != Kind.THREAD}

    def check_against_writes(self, access: Access, verb: str, needs_proxy_fence: bool = False) -> None:
        for size, writes in self._writes.items():
            stamps = access.look_up(writes, access.overlapping(size))
            if stamps.shape[-1] > 16 and (stamps == stamps[..., :1]).all():  # as after one bulk copy
                stamps = stamps[..., :1]
            self._check_order(access, stamps, verb, "write")
            if needs_proxy_fence:
                self._check_proxy_fence(access, stamps)

    def _check_order(self, access: Access, stamps: Array, verb: str, earlier: str) -> None:
        if not np.count_nonzero(stamps):
            return
        late = self.clocks.unordered(stamps, access.blocks, access.threads)
        if late is not None:
            lane, stamp = access.culprit(late, stamps)
            other = self.clocks.describe(stamp)
            raise Fault(f"race in shared memory: this {verb} meets the {earlier} by {other}", lane)

    def _check_proxy_fence(self, access: Access, stamps: Array) -> None:
        warps = self.clocks.warps
        actors = (stamps & WHO) >> 5
        plain = actors < (Kind.COPY + 1) * warps
        if not np.count_nonzero(stamps * plain):
            return
        fenced = self.clocks.horizon(access.blocks, access.threads, Kind.PROXY_FENCE * warps + actors % warps)
        if (unfenced := plain & (stamps > fenced)).any():
            lane, stamp = access.culprit(unfenced, stamps)
            writer = self.clocks.instruction(stamp)
            raise Fault(f"missing fence.proxy.async between the write by {writer} and this read", lane)

    def _writable(self, shadow: Array | None, access: Access, *columns: int) -> Array:
        """A shadow has one row for all the blocks, until they first act differently."""
        rows = 1 if access.same_in_all_blocks else len(self.bytes)
        if shadow is None:
            return np.zeros((rows, self.bytes.shape[1] // access.size, *columns), np.int64)
        return shadow.repeat(rows, axis=0) if len(shadow) < rows else shadow
