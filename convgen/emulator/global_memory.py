"""Global memory as one launch sees it, with its race check.

Order comes from a block's vector clocks, or from a chain, which also works between blocks: the writer
fences and then signals through an atomic word; the reader sees that word and then fences.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convgen.emulator.clocks import WHO, Clocks, Kind
from convgen.emulator.heap import Allocation, Heap, untouched
from convgen.emulator.lanes import BLOCK_SHIFT, IN_BLOCK, Fault, any_of
from convgen.emulator.scalars import Array
from convgen.emulator.traffic import TrafficLog

Shadows = defaultdict[Allocation, dict[int, Array]]  # the last stamp of each cell, for each size of cell


class Signal(NamedTuple):
    block: int
    fenced: Array  # for each warp, the last stamp that a fence covered


class Sighting(NamedTuple):
    """A warp read a word, and so saw the first `seen` of the signals sent through it."""

    warp: int
    time: int
    signals: list[Signal]
    seen: int


def _meetings(
    shadows: dict[int, Array], cells: Array, size: int, ids: Array
) -> Iterator[tuple[Array, Array]]:
    """The stamps that earlier accesses left on these cells, and the lane that meets each."""
    for width, shadow in shadows.items():
        if width >= size:
            stamps = shadow.take(cells // (width // size))[:, None]
        else:
            stamps = shadow.reshape(-1, size // width).take(cells, axis=0)
        if np.count_nonzero(stamps):
            yield stamps[stamps != 0], ids[stamps.nonzero()[0]]


class GlobalMemory:
    """Accesses are flat lists: an address and a lane id for each. Stamps here also hold the block."""

    def __init__(self, heap: Heap, traffic: TrafficLog | None, overlaps: bool) -> None:
        self.heap = heap
        self.traffic = traffic
        self._overlaps = overlaps  # earlier launches may still be running
        self._writes: Shadows = defaultdict(dict)
        self._reads: Shadows = defaultdict(dict)
        self._signals: defaultdict[int, list[Signal]] = defaultdict(list)

    def begin_cohort(self, first_block: int, clocks: Clocks) -> None:
        self._first_block = first_block
        self._clocks = clocks
        self._sightings: defaultdict[int, list[Sighting]] = defaultdict(list)

    def load(self, addresses: Array, size: int, ids: Array, time: int, atomic: bool = False) -> Array:
        """(accesses, size) bytes. An atomic access leaves no stamp, since others may come in any order."""
        loaded = np.empty((len(addresses), size), np.uint8)
        for allocation, part, cells in self.heap.locate(addresses, size, ids):
            if (position := allocation.first_undefined(cells, size)) is not None:
                where = f"offset {cells[position] * size} of an allocation of {allocation.size} bytes"
                raise Fault(f"read of global memory that nothing wrote, at {where}", int(ids[part][position]))
            if self._overlaps and allocation.written_by_a_kernel:
                self._require_grid_wait(ids[part], "a read of a kernel's output")
            self._check(self._writes[allocation], cells, size, ids[part], "this read meets a write")
            if not atomic:
                self._stamp(self._reads, allocation, cells, size, ids[part], time)
            loaded[part] = allocation.gather(cells, size)
        if self.traffic:
            self.traffic.note(addresses, size, ids, written=False)
        return loaded

    def store(self, addresses: Array, data: Array, ids: Array, time: int, atomic: bool = False) -> None:
        size = data.shape[1]
        if self._overlaps:
            self._require_grid_wait(ids, "a write")
        for allocation, part, cells in self.heap.locate(addresses, size, ids):
            values, writers = data[part], ids[part]
            self._check(self._reads[allocation], cells, size, writers, "this write meets a read")
            # Writing the same value twice is harmless, and CUTLASS does it.
            changes = any_of(allocation.gather(cells, size) != values)
            earlier = self._writes[allocation]
            self._check(earlier, cells[changes], size, writers[changes], "this write meets a write")
            allocation.scatter(cells, size, values)
            if atomic:
                continue
            self._stamp(self._writes, allocation, cells, size, writers, time)
            if np.count_nonzero(lost := allocation.gather(cells, size) != values):
                message = "race in global memory: two threads write different values to one address"
                raise Fault(message, int(writers[lost.argmax() // size]))
        if self.traffic:
            self.traffic.note(addresses, size, ids, written=True)

    def signal(self, addresses: Array, ids: Array, time: int, reads: bool, writes: bool) -> None:
        """Records what atomic accesses pass between blocks, in the order in which they take effect."""
        fenced = self._clocks.known[:, :, self._clocks.columns(Kind.DEVICE_FENCE)]
        if not self._signals and not fenced.any():
            return
        for address, lane in zip(addresses.tolist(), ids.tolist(), strict=True):
            block, warp = lane >> BLOCK_SHIFT, (lane & IN_BLOCK) >> 5
            if reads and (signals := self._signals.get(address)):
                self._sightings[block].append(Sighting(warp, time, signals, len(signals)))
            if writes and (covered := fenced[block % len(fenced), warp]).any():
                self._signals[address].append(Signal(self._first_block + block, covered))

    def require_unchanged(self, addresses: Array, size: int, ids: Array) -> None:
        """For `ld.global.nc`, whose cache hears of no write, and which ptxas may move above any wait."""
        if not (self._overlaps or any(self._writes.values())):
            return
        for allocation, part, cells in self.heap.locate(addresses, size, ids):
            for _, readers in _meetings(self._writes[allocation], cells, size, ids[part]):
                raise Fault("a non-coherent load reads what this launch wrote", int(readers[0]))
            if self._overlaps and allocation.written_by_a_kernel:
                raise Fault("a non-coherent load reads what the launch before may write", int(ids[part][0]))

    def _require_grid_wait(self, ids: Array, access: str) -> None:
        waited = any_of(self._clocks.known[:, :, self._clocks.columns(Kind.GRID_WAIT)])
        if (
            not waited.all()
            and (early := ~waited[(ids >> BLOCK_SHIFT) % len(waited), (ids & IN_BLOCK) >> 5]).any()
        ):
            raise Fault(
                f"race with the launch before: {access} precedes griddepcontrol.wait", int(ids[early][0])
            )

    def _stamp(
        self, shadows: Shadows, allocation: Allocation, cells: Array, size: int, ids: Array, time: int
    ) -> None:
        if size not in shadows[allocation]:
            shadows[allocation][size] = untouched(allocation.padded_size // size * 8).view(np.int64)
        shadows[allocation][size][cells] = ids + ((self._first_block << BLOCK_SHIFT) + time)

    def _check(self, shadows: dict[int, Array], cells: Array, size: int, ids: Array, meeting: str) -> None:
        for stamps, lanes in _meetings(shadows, cells, size, ids):
            self._check_order(stamps, lanes, meeting)

    def _check_order(self, stamps: Array, ids: Array, meeting: str) -> None:
        blocks, threads = ids >> BLOCK_SHIFT, ids & IN_BLOCK
        owners, stamps = stamps >> BLOCK_SHIFT, stamps & IN_BLOCK
        near = owners == blocks + self._first_block
        late = self._clocks.unordered(stamps * near, blocks, threads)
        doubtful = ~near if late is None else ~near | late
        for block in np.unique(blocks[doubtful]).tolist():
            chosen = np.flatnonzero(doubtful & (blocks == block))
            for racer in chosen[~self._signalled(block, threads[chosen], owners[chosen], stamps[chosen])]:
                other = "another block, with no fence, atomic and second fence between them"
                if near[racer]:
                    other = self._clocks.describe(int(stamps[racer]))
                raise Fault(f"race in global memory: {meeting} by {other}", int(ids[racer]))

    def _signalled(self, block: int, threads: Array, owners: Array, stamps: Array) -> Array:
        """Which accesses a chain of signals orders before these threads."""
        known = self._clocks.known
        fenced = known[block % len(known), :, self._clocks.columns(Kind.DEVICE_FENCE)]
        ordered = np.zeros(len(stamps), bool)
        senders = set(np.unique(owners).tolist())
        for sighting in self._sightings[block]:
            acquired = fenced[threads >> 5, sighting.warp] >= sighting.time
            for sender, covered in sighting.signals[: sighting.seen]:
                if sender in senders:
                    ordered |= acquired & (owners == sender) & (stamps <= covered[(stamps & WHO) >> 5])
        return ordered
