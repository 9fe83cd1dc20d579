"""The state of a cohort: blocks that run side by side, one NumPy operation for all of their threads."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from convgen.emulator.barriers import BlockBarrier, MemoryBarrier
from convgen.emulator.clocks import Clocks
from convgen.emulator.counters import Counters
from convgen.emulator.global_memory import GlobalMemory
from convgen.emulator.lanes import WARP, Lanes
from convgen.emulator.scalars import Array
from convgen.emulator.shared import Access, Pattern, SharedMemory
from convgen.emulator.syntax import Instruction

Extents = tuple[int, int, int]


@dataclass
class Launch:
    """What all the cohorts of a launch share."""

    grid: Extents
    block: Extents
    parameters: int  # their address in global memory
    symbols: dict[str, int]  # the addresses of global and constant variables
    dynamic_shared: int
    shared_end: int
    local_size: int
    copies_in_bulk: bool
    memory: GlobalMemory
    counters: Counters = field(default_factory=Counters)
    conflicts: Counter[Instruction] = field(default_factory=Counter)

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]


def coordinates(index: Array | int, extents: Extents) -> tuple[Array | int, ...]:
    return index % extents[0], index // extents[0] % extents[1], index // (extents[0] * extents[1])


class Cohort:
    instruction: Instruction  # the one that is running

    def __init__(self, launch: Launch, blocks: list[int], blocks_before: int) -> None:
        self.launch = launch
        self.blocks = blocks
        self.shape = (len(blocks), -(-launch.threads // WARP) * WARP)
        self.thread = np.arange(self.shape[1], dtype=np.uint32)[None]
        self.alive: Array = self.thread < launch.threads
        self.clocks = Clocks(self.shape[1], launch.copies_in_bulk)
        self.shared = SharedMemory(len(blocks), launch.shared_end, self.clocks)
        self.memory = launch.memory
        self.memory.begin_cohort(blocks_before, self.clocks)
        self.barriers: defaultdict[int, BlockBarrier] = defaultdict(lambda: BlockBarrier(self.clocks))
        self.mbarriers: defaultdict[int, MemoryBarrier] = defaultdict(lambda: MemoryBarrier(self.clocks))
        nobody = np.zeros((1, self.shape[1]), bool)
        self.in_warp_barrier: Array = nobody
        self.wgmma_fenced: Array = nobody
        self.last_bulk_store: Array = np.zeros((1, 1), np.int64)
        # Caches of the matrix instructions.
        self.fragments: dict[tuple[object, ...], tuple[list[Array], Array]] = {}
        self.wgmma_reads: dict[tuple[object, ...], Access] = {}
        self.steps = 0
        self.events = 0  # goes up whenever a blocked thread might have become free

    @cached_property
    def local(self) -> Array:
        return np.full((*self.shape, -(-self.launch.local_size // 32) * 32), 0xFF, np.uint8)

    def tick(self) -> int:
        return self.clocks.tick(self.instruction)

    def shared_pattern(self, addresses: Array, size: int, lanes: Lanes) -> Pattern:
        """Checks a warp-wide access to shared memory, and counts its bank conflicts."""
        pattern = self.shared.pattern(addresses, size, lanes)
        if pattern.conflicts:
            self.launch.conflicts[self.instruction] += pattern.conflicts * self.shape[0] // len(pattern.index)
        return pattern

    def special_register(self, name: str) -> Array:
        launch = self.launch
        if name in launch.symbols:
            return np.full((1, 1), launch.symbols[name], np.uint64)
        stem, _, axis = name.partition(".")
        value: Array | int
        if axis:
            vectors = {
                "%tid": coordinates(self.thread, launch.block),
                "%ctaid": coordinates(np.array(self.blocks)[:, None], launch.grid),
                "%ntid": launch.block,
                "%nctaid": launch.grid,
            }
            value = vectors[stem]["xyz".index(axis)]
        else:
            bit = np.uint32(1) << self.thread % WARP
            value = {
                "%laneid": self.thread % WARP,
                "%warpid": self.thread // WARP,
                "%lanemask_eq": bit,
                "%lanemask_lt": bit - 1,
                "%lanemask_le": bit | (bit - 1),
                "%lanemask_gt": ~(bit | (bit - 1)),
                "%lanemask_ge": ~(bit - 1),
                "%dynamic_smem_size": launch.dynamic_shared,
            }[name]
        values = np.array(value, np.uint32, ndmin=2)
        return values[:1, :1] if (values == values[0, 0]).all() else values


SPECIAL_REGISTERS = {
    *(f"%{stem}.{axis}" for stem in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    *("%laneid", "%warpid", "%dynamic_smem_size"),
}
# No launch has clusters, so each block is a cluster of one.
CONSTANT_REGISTERS = {
    **{f"%cluster_ctaid.{axis}": 0 for axis in "xyz"},
    **{f"%cluster_nctaid.{axis}": 1 for axis in "xyz"},
    "%cluster_ctarank": 0,
    "%cluster_nctarank": 1,
    "WARP_SZ": WARP,
}
