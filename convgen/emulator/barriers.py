"""The state of block barriers and mbarriers, with a row for each block or one row for all."""

import numpy as np

from convgen.emulator.clocks import Clocks
from convgen.emulator.lanes import BLOCK_SHIFT, WARP, Fault, Lanes, any_of, compact, in_warps
from convgen.emulator.scalars import Array

MAX_COUNT = (1 << 20) - 1


class BlockBarrier:
    """One of a block's sixteen barriers. It counts whole warps, and does not wait for threads that exited."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self.waiting: Array = np.zeros((1, clocks.threads), bool)
        self.tally: Array = np.zeros((1, 2), int)  # ayes and voters when it last opened
        self._arrived = self._ayes = self.waiting
        self._expected: Array = np.zeros((1, 1), int)  # 0 for the whole block
        self._news: Array = np.zeros_like(clocks.known[:1, :1])

    def arrive(self, lanes: Lanes, expected: int, waits: bool, vote: Array | None) -> None:
        lanes.require(~self._arrived, "the thread arrives at a barrier again before that barrier has opened")
        agreed = (self._expected == expected) | ~self._arrived.any(axis=1, keepdims=True)
        lanes.require(agreed, "threads give different thread counts for one barrier")
        self._expected = np.where(lanes.blocks, expected, self._expected)
        self._arrived = self._arrived | lanes.mask
        self._news = np.maximum(self._news, self._clocks.outlook(lanes).max(axis=1, keepdims=True))
        if waits:
            self.waiting = self.waiting | lanes.mask
        if vote is not None:
            self._ayes = self._ayes | (vote & lanes.mask)

    @property
    def idle(self) -> bool:
        return not np.count_nonzero(self._arrived)

    def settle(self, alive: Array) -> bool:
        """Opens the barrier in the blocks where it is complete, and says whether there are any."""
        if self.idle:
            return False
        living = any_of(in_warps(alive))
        complete = any_of(in_warps(self._arrived)) & ~any_of(in_warps(alive & ~self._arrived))
        present = WARP * complete.sum(axis=1, keepdims=True)
        absent = any_of(living & ~complete)[:, None]
        if (crowded := (present > self._expected) & (self._expected > 0)).any():
            message = "more threads arrive at a barrier than its thread count"
            raise Fault(message, int(crowded.argmax()) << BLOCK_SHIFT)
        opens = compact(np.where(self._expected > 0, present == self._expected, ~absent & (present > 0)))
        if not opens.any():
            return False
        self._clocks.learn(any_of(in_warps(self.waiting & opens)), self._news)
        votes = np.stack(np.broadcast_arrays(self._ayes.sum(axis=1), self._arrived.sum(axis=1)), axis=1)
        self.tally = np.where(opens, votes, self.tally)
        self.waiting, self._arrived, self._ayes = (
            compact(mask & ~opens) for mask in (self.waiting, self._arrived, self._ayes)
        )
        self._news = compact(self._news * ~opens[:, :, None])
        return True


class MemoryBarrier:
    """An mbarrier. Its phase ends when no arrival and no byte is outstanding. Fields are (blocks, 1)."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self.count: Array = np.zeros((1, 1), np.int64)  # 0 where it is not initialised
        self.pending = self.bytes = self.phase = self.count
        self.initialised_at = self.count  # a stamp
        self.news: Array = np.zeros_like(clocks.known[:1, :1])  # what a successful wait learns
        self.landed = self._gathering = self.news
        self._users: set[Lanes] = set()  # who have seen it initialised

    def initialise(self, lanes: Lanes, count: int, time: int) -> None:
        chosen = lanes.blocks
        self._users.clear()
        self.count, self.pending = np.where(chosen, count, self.count), np.where(chosen, count, self.pending)
        self.bytes, self.phase = self.bytes * ~chosen, self.phase * ~chosen
        self.initialised_at = np.where(chosen, time + lanes.mask.argmax(axis=1)[:, None], self.initialised_at)
        self.news, self._gathering = self.news * ~chosen[:, :, None], self._gathering * ~chosen[:, :, None]

    def check_initialised(self, lanes: Lanes) -> None:
        if lanes in self._users:
            return
        self._users.add(lanes)
        lanes.require(self.count > 0, "the mbarrier is not initialised")
        blocks, threads = np.arange(lanes.shape[0])[:, None], np.arange(lanes.shape[1])[None]
        if (late := self._clocks.unordered(self.initialised_at, blocks, threads)) is not None:
            lanes.require(~late, "race in shared memory: no barrier follows the mbarrier's initialisation")

    def land(self, lanes: Lanes, size: int, actor: int) -> None:
        """A bulk copy from each of these lanes reports its bytes."""
        news = np.zeros((len(lanes.blocks), *self.news.shape[1:]), np.int64)
        news[:, :, actor] = lanes.blocks * self._clocks.now
        self.landed = np.maximum(self.landed, news)
        self.update(lanes, 0, -size, news)

    def update(self, lanes: Lanes, arrivals: Array | int, bytes_: Array | int, news: Array | None) -> None:
        """Each lane arrives so many times, and adds so many bytes to those outstanding."""
        arrived = (lanes.mask * arrivals).sum(axis=1, dtype=np.int64, keepdims=True)
        self.pending = compact(self.pending - arrived)
        self.bytes = compact(self.bytes + (lanes.mask * bytes_).sum(axis=1, dtype=np.int64, keepdims=True))
        lanes.require(self.pending >= 0, "more arrivals at the mbarrier than its phase expects")
        lanes.require(abs(self.bytes) <= MAX_COUNT, "the mbarrier's byte count is out of range")
        if news is not None:
            self._gathering = np.maximum(self._gathering, news.max(axis=1, keepdims=True))
        ends = compact((self.pending == 0) & (self.bytes == 0) & (self.count > 0))
        if np.count_nonzero(ends):
            self.phase = compact(self.phase + ends)
            self.pending = np.where(ends, self.count, self.pending)
            self.news = np.where(ends[:, :, None], self._gathering, self.news)
