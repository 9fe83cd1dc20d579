"""Vector clocks: which earlier accesses each warp is entitled to regard as finished.

Every access gets a stamp, which holds its time, its actor and its lane. A warp is several actors: itself,
and each kind of asynchronous work that it starts. An mbarrier is the actor for the copies that report to
it. `known[block, warp, actor]` is the latest stamp of that actor that is ordered before the warp's next
instruction. Barriers pass this knowledge on, and an access that meets a later stamp is in a race.

So asynchronous work can move its data at once: nobody may look until the matching wait.
"""

from enum import IntEnum

import numpy as np

from convgen.emulator.lanes import WARP, Fault, Lanes, compact
from convgen.emulator.scalars import Array
from convgen.emulator.syntax import Instruction

TIME_SHIFT = 14
WHO = (1 << TIME_SHIFT) - 1  # the bits of a stamp that hold 32 * actor + lane
MAX_COPY_BARRIERS = 64
MAX_PENDING_GROUPS = 16


class Kind(IntEnum):
    THREAD = 0
    COPY = 1  # cp.async
    WGMMA = 2
    BULK_STORE = 3
    # These make no accesses. They count how much of a warp's own work a fence has covered.
    PROXY_FENCE = 4
    DEVICE_FENCE = 5
    GRID_WAIT = 6  # griddepcontrol.wait, which is a fence against the launch before


WORKERS = 4  # the kinds that make accesses


class Clocks:
    def __init__(self, threads: int, copies_in_bulk: bool) -> None:
        self.threads = threads
        self.warps = threads // WARP
        self.now = WHO  # no stamp given so far is later
        self.history: list[Instruction] = []
        actors = len(Kind) * self.warps + MAX_COPY_BARRIERS * copies_in_bulk
        self.known = np.zeros((1, self.warps, actors), np.int64)
        # What each thread knows of its own work, before it tells its warp.
        self.finished = np.zeros((1, WORKERS, threads), np.int64)
        self.finished[:, Kind.THREAD] = np.iinfo(np.int64).max
        self._commits: dict[Kind, list[Array]] = {kind: [] for kind in Kind}
        self._copy_barriers: dict[int, int] = {}
        self._own = (np.arange(WORKERS * self.warps) % self.warps, np.arange(WORKERS * self.warps))

    def tick(self, instruction: Instruction) -> int:
        """The time part of the stamps of a new access."""
        self.history.append(instruction)
        self.now += 1 << TIME_SHIFT
        return self.now - WHO

    def barrier_actor(self, address: int) -> int:
        number = self._copy_barriers.setdefault(address, len(self._copy_barriers))
        if number >= MAX_COPY_BARRIERS:
            raise Fault(f"copies that report to more than {MAX_COPY_BARRIERS} mbarriers are not supported")
        return len(Kind) * self.warps + number

    def columns(self, kind: Kind) -> slice:
        return slice(kind * self.warps, (kind + 1) * self.warps)

    def outlook(self, lanes: Lanes) -> Array:
        """What each warp passes on when these lanes signal: (blocks, warps, actors)."""
        finished = self.finished if lanes.everyone else self.finished * lanes.mask[:, None]
        own = np.minimum(finished.reshape(len(finished), -1, WARP).max(axis=2), self.now)
        outlook: Array = self.known * lanes.warps[:, :, None]
        if len(own) > len(outlook):
            outlook = outlook.repeat(len(own), axis=0)
        warps, actors = self._own
        outlook[:, warps, actors] = np.maximum(outlook[:, warps, actors], own)
        return outlook

    def learn(self, warps: Array, news: Array) -> None:
        self.known = compact(np.maximum(self.known, news * warps[:, :, None]))

    def fence(self, kind: Kind, lanes: Lanes) -> None:
        """Marks everything that these warps know of as fenced."""
        outlook = self.outlook(lanes)
        news = np.zeros_like(outlook)
        news[:, :, self.columns(kind)] = outlook[:, :, self.columns(Kind.THREAD)]
        if kind == Kind.PROXY_FENCE:
            covered = news[:, :, self.columns(kind)]
            np.maximum(covered, outlook[:, :, self.columns(Kind.COPY)], out=covered)
        self.learn(lanes.warps, news)

    def commit(self, kind: Kind, lanes: Lanes) -> None:
        """Closes a group of asynchronous work. Each thread has a queue of closing times, newest first."""
        older = self._commits[kind]
        newer = [np.full((1, 1), self.now), *older[: MAX_PENDING_GROUPS - 1]]
        if not lanes.everyone:
            kept = [*older, np.zeros((1, 1), np.int64)]
            newer = [np.where(lanes.mask, new, old) for new, old in zip(newer, kept, strict=False)]
        self._commits[kind] = newer

    def wait(self, kind: Kind, lanes: Lanes, pending: int) -> None:
        """Waits for all but the newest `pending` groups."""
        if pending < len(self._commits[kind]):
            closed = self._commits[kind][pending] * lanes.mask
            if len(closed) > len(self.finished):
                self.finished = self.finished.repeat(len(closed), axis=0)
            self.finished[:, kind] = np.maximum(self.finished[:, kind], closed)
            self.finished = compact(self.finished)

    def horizon(self, blocks: Array, threads: Array, actors: Array) -> Array:
        """The latest stamp of each actor that each thread's warp knows of."""
        _, warps, width = self.known.shape
        row = threads >> 5 if len(self.known) == 1 else blocks * warps + (threads >> 5)
        return self.known.take(row * width + actors)

    def unordered(self, stamps: Array, blocks: Array, threads: Array) -> Array | None:
        """Which earlier accesses in a thread's own block may still be under way, if any may."""
        who = stamps & WHO
        late: Array = stamps > self.horizon(blocks, threads, who >> 5)
        if not np.count_nonzero(late):
            return None
        kind, owner = np.divmod(who, self.threads)
        finished = self.finished[blocks if len(self.finished) > 1 else 0, kind % WORKERS, threads]
        late = late & ~((owner == threads) & (kind < WORKERS) & (stamps <= finished))
        return late if np.count_nonzero(late) else None

    def instruction(self, stamp: int) -> Instruction:
        return self.history[(stamp >> TIME_SHIFT) - 1]

    def describe(self, stamp: int) -> str:
        instruction = self.instruction(stamp)
        kind, thread = divmod(stamp & WHO, self.threads)
        if kind == Kind.THREAD:
            return f"{instruction} in thread {thread}, with no barrier between them"
        return f"{instruction}, which this thread has not seen finish: a wait or a barrier is missing"
