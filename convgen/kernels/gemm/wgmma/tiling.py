"""The ways to cut a product into tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.split_sums import useful_splits
from convgen.kernels.core.stream_k import filling_splits
from convgen.kernels.core.task import Task
from convgen.kernels.core.work import per_task
from convgen.kernels.gemm.wgmma.division import Division
from convgen.kernels.gemm.wgmma.product import WgmmaProblem, problem_of
from convgen.program.target import KB

CONSUMERS = 2  # warpgroups that multiply
BLOCK_ROWS = 64  # of one wgmma
TILE_ROWS = (256, 128, 64)
TILE_CHANNELS = (256, 192, 160, 128, 96, 64, 32)
MOST_SUMS = 160  # for one thread, which has 232 registers
MOST_WITH_PROLOGUE = 192  # of those, for its sums, and the prologue's fragments and operands
SEQUEL_SLOTS = 4  # a sequel's slabs leave one after another, and so many hide each other's trips
STAGES = range(3, 9)
BARRIER_BYTES = KB
MOST_SLOTS = 16  # whose barriers fit there
LEAST_STAGING = 16 * KB  # for one consumer


@dataclass(frozen=True)
class WgmmaSchedule(Schedule):
    tile_rows: int
    tile_channels: int
    tile_depth: int
    stages: int
    ping_pong: int  # 1: the consumers take whole tiles in turn; 0: each takes half of every tile
    splits: int = 1  # the most blocks for each tile. Above 1, they share the last waves' steps evenly


@dataclass(frozen=True)
class Footprint:
    """What a tiling puts in shared memory. A result leaves in *slabs*: a consumer's rows by some channels."""

    tiling: WgmmaSchedule
    dtype: DType
    result: DType
    limit: int
    laps: int = 0  # of a sequel

    @property
    def consumer_rows(self) -> int:
        return self.tiling.tile_rows // (1 if self.tiling.ping_pong else CONSUMERS)

    @property
    def stage_bytes(self) -> int:
        return (self.tiling.tile_rows + self.tiling.tile_channels) * self.tiling.tile_depth * self.dtype.bytes

    @property
    def slab_channels(self) -> int:
        return 64 if self.result.bytes <= 2 and self.tiling.tile_channels % 64 == 0 else 32

    @property
    def slab_bytes(self) -> int:
        return self.consumer_rows * self.slab_channels * self.result.bytes

    @property
    def slabs(self) -> int:
        """In one tile."""
        return max(self.laps, 1) * self.tiling.tile_channels // self.slab_channels

    @property
    def fixed_bytes(self) -> int:
        """Of the barriers, and a sequel's weights."""
        return BARRIER_BYTES + self.laps * self.tiling.tile_channels**2

    @cached_property
    def stages(self) -> int:
        """Those asked for, as far as they leave room for a slab."""
        return min(self.tiling.stages, self.stages_beside(1))

    @property
    def slots(self) -> int:
        """The slabs that each consumer has room for."""
        spare = self.limit - self.fixed_bytes - self.stages * self.stage_bytes
        return min(spare // (CONSUMERS * self.slab_bytes), self.slabs, MOST_SLOTS)

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes + CONSUMERS * self.slots * self.slab_bytes + self.fixed_bytes

    def stages_beside(self, slots: int) -> int:
        spare = self.limit - self.fixed_bytes - CONSUMERS * min(slots, self.slabs) * self.slab_bytes
        return min(spare // self.stage_bytes, STAGES[-1])


def footprint(product: WgmmaProblem, tiling: WgmmaSchedule) -> Footprint:
    task, laps = product.task, product.sequel.laps(tiling.tile_channels) if product.sequel else 0
    return Footprint(tiling, task.dtype, product.ending.output.dtype, task.target.shared_bytes, laps)


def division_of(product: WgmmaProblem, tiling: WgmmaSchedule) -> Division:
    divide = _divisions(product.task)
    return divide(tiling.tile_rows, tiling.tile_channels, tiling.tile_depth, tiling.splits)


@per_task
def _divisions(task: Task[Any]) -> Callable[[int, int, int, int], Division]:
    """Schedules that differ only in their stages, or in their consumers' turns, have the same one."""
    return cache(partial(Division, problem_of(task).typical))


def tilings(product: WgmmaProblem) -> list[WgmmaSchedule]:
    """All that fit."""
    found: list[WgmmaSchedule] = []
    for shape in _shapes(product):
        for splits in _splits(product, shape):
            space = footprint(product, replace(shape, splits=splits))
            # Room for a whole result lets a consumer go straight on. Less may buy another stage.
            slots = [space.slabs, ceil_div(LEAST_STAGING, space.slab_bytes), *[0] * (splits > 1)]
            slots += [SEQUEL_SLOTS] * bool(product.sequel)
            depths = sorted({space.stages_beside(n) for n in slots}.intersection(STAGES))
            spaces = (replace(space, tiling=replace(space.tiling, stages=stages)) for stages in depths)
            found += {each.stages: each.tiling for each in spaces if each.stages > 1}.values()
    return found


def _splits(product: WgmmaProblem, shape: WgmmaSchedule) -> list[int]:
    """Enough to fill every SM, if many would idle. Small tiles may do better with fewer, in even parts."""
    if product.carries:
        return [1]
    target, division = product.task.target, division_of(product, shape)
    steps = product.steps(shape.tile_depth) // len(product.phases)
    found = set(useful_splits(target, division.tiles, steps) if shape.ping_pong else [1])
    return sorted(found.union(filling_splits(target, division.tiles, steps)))


def _fits_registers(product: WgmmaProblem, tiling: WgmmaSchedule, blocks: int) -> bool:
    sums = blocks * tiling.tile_channels // 2
    if not (prologue := product.task.prologue):
        carried = sums * product.task.output.dtype.bytes // 4 * product.carries
        one_step = sums * (product.task.dtype is DType.FLOAT8_E4M3FN)
        return sums + carried + one_step <= MOST_SUMS
    late = len(prologue.loads) - len(product.held)
    others = len(product.held) * tiling.tile_depth // 4 + blocks * (16 + 8 * min(late, 4))
    return sums <= MOST_SUMS and sums + others <= MOST_WITH_PROLOGUE


def _shapes(product: WgmmaProblem) -> Iterator[WgmmaSchedule]:
    op, size = product.task.op, product.task.dtype.bytes
    widest = min((n for n in TILE_CHANNELS if n >= op.out_channels), default=TILE_CHANNELS[0])
    # A shallower step is worth offering only where it multiplies fewer zeros.
    depths = {product.steps(row // size) * row: row // size for row in (32, 64, 128)}
    for depth in depths.values():
        for channels in (
            n for n in TILE_CHANNELS if n <= widest and not (product.sequel and n < op.out_channels)
        ):
            for rows in TILE_ROWS:
                for ping_pong in (0, 1):
                    shape = WgmmaSchedule(rows, channels, depth, STAGES[0], ping_pong)
                    blocks = footprint(product, shape).consumer_rows // BLOCK_ROWS
                    if blocks and _fits_registers(product, shape, blocks):
                        yield shape
