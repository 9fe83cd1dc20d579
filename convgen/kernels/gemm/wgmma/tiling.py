"""The ways to cut a product into tiles, and which is likely to be fastest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from convgen.ir.dtypes import DType
from convgen.ir.formulas import in_primitives
from convgen.ir.shapes import ceil_div, round_up
from convgen.kernels.core import cost
from convgen.kernels.core.family import Schedule
from convgen.kernels.gemm.wgmma.product import WgmmaProblem
from convgen.program.target import KB

CONSUMERS = 2  # warpgroups that multiply
BLOCK_ROWS = 64  # of one wgmma
TILE_ROWS = (256, 128, 64)
TILE_CHANNELS = (256, 192, 160, 128, 96, 64, 32)
MOST_SUMS = 160  # for one thread, which has 232 registers
STAGES = range(3, 9)
BARRIER_BYTES = KB
LEAST_STAGING = 16 * KB  # for one consumer
# What one SM finishes: with a bias and a ReLU, and for each activation that needs an exponential.
SUMS_PER_US = 40_000
EXPONENTIALS_PER_US = 12_000
EXPONENTIAL = {"logistic", "tanh", "erf", "exp", "expm1", "log", "sin", "cos", "pow"}


@dataclass(frozen=True)
class WgmmaSchedule(Schedule):
    tile_rows: int
    tile_channels: int
    tile_depth: int
    stages: int
    ping_pong: int  # 1: the consumers take whole tiles in turn; 0: each takes half of every tile
    splits: int = 1


@dataclass(frozen=True)
class Footprint:
    """What a tiling puts in shared memory. A result leaves in *slabs*: a consumer's rows by some channels."""

    tiling: WgmmaSchedule
    dtype: DType
    limit: int

    @property
    def consumer_rows(self) -> int:
        return self.tiling.tile_rows // (1 if self.tiling.ping_pong else CONSUMERS)

    @property
    def stage_bytes(self) -> int:
        return (self.tiling.tile_rows + self.tiling.tile_channels) * self.tiling.tile_depth * self.dtype.bytes

    @property
    def slab_channels(self) -> int:
        return 64 if self.dtype.bytes == 2 and self.tiling.tile_channels % 64 == 0 else 32

    @property
    def slab_bytes(self) -> int:
        return self.consumer_rows * self.slab_channels * self.dtype.bytes

    @property
    def slabs(self) -> int:
        """In one tile. Split sums do not leave through shared memory."""
        return self.tiling.tile_channels // self.slab_channels if self.tiling.splits == 1 else 0

    @property
    def slots(self) -> int:
        """The slabs that each consumer has room for."""
        spare = self.limit - BARRIER_BYTES - self.tiling.stages * self.stage_bytes
        return min(spare // (CONSUMERS * self.slab_bytes), self.slabs)

    @property
    def bytes(self) -> int:
        return (
            self.tiling.stages * self.stage_bytes + CONSUMERS * self.slots * self.slab_bytes + BARRIER_BYTES
        )

    def stages_beside(self, slots: int) -> int:
        spare = self.limit - BARRIER_BYTES - CONSUMERS * min(slots, self.slabs) * self.slab_bytes
        return min(spare // self.stage_bytes, STAGES[-1])


def footprint(product: WgmmaProblem, tiling: WgmmaSchedule) -> Footprint:
    return Footprint(tiling, product.task.dtype, product.task.target.shared_bytes)


def tilings(product: WgmmaProblem) -> list[WgmmaSchedule]:
    """All that fit, the most promising first."""
    found = []
    for shape in _shapes(product):
        divisible = shape.ping_pong and len(product.phases) == 1
        tiles, steps = _tiles(product, shape), int(_steps(product, shape))
        for splits in cost.useful_splits(product.task.target, tiles, steps) if divisible else [1]:
            space = footprint(product, replace(shape, splits=splits))
            # Room for a whole result lets a consumer go straight on. Less may buy another stage.
            depths = {
                space.stages_beside(n) for n in (space.slabs, ceil_div(LEAST_STAGING, space.slab_bytes))
            }
            found += [replace(space.tiling, stages=stages) for stages in sorted(depths) if stages in STAGES]
    return sorted(found, key=lambda tiling: estimate_us(product, tiling))


def estimate_us(product: WgmmaProblem, tiling: WgmmaSchedule) -> float:
    task, space = product.task, footprint(product, tiling)
    tiles, steps = _tiles(product, tiling), _steps(product, tiling)
    work = cost.Work(
        tiles=tiles,
        tile_rows=tiling.tile_rows,
        tile_columns=tiling.tile_channels,
        tile_depth=tiling.tile_depth,
        steps=steps,
        splits=tiling.splits,
        stages=tiling.stages,
        warps=4 * CONSUMERS,
        shared_reads=tiling.tile_rows // BLOCK_ROWS * (BLOCK_ROWS + tiling.tile_channels),
        blocks_per_sm=1,
    )
    # The tensor cores idle in an epilogue, unless the other consumer has its own tile to multiply.
    # A slab with no free slot waits for a store, and then for its residual.
    stalls = (space.slabs - space.slots) * cost.ROUND_TRIP_US * (1.5 if product.residual else 0.5)
    exponentials = sum(call.function in EXPONENTIAL for call in in_primitives(task.epilogue).calls)
    each = 1 / SUMS_PER_US + exponentials / EXPONENTIALS_PER_US
    epilogue = idle = tiling.tile_rows * tiling.tile_channels * each + stalls
    if tiling.ping_pong:
        operations = 2 * tiling.tile_rows * tiling.tile_channels * tiling.tile_depth * steps
        idle = max(epilogue - operations * task.target.sm_count / (cost.peak_tflops(task) * 1e6), 0) / 2
    return cost.estimate_us(task, work) + (ceil_div(tiles, task.target.sm_count) - 1) * idle + epilogue


def _shapes(product: WgmmaProblem) -> Iterator[WgmmaSchedule]:
    op, size = product.task.op, product.task.dtype.bytes
    widest = min((n for n in TILE_CHANNELS if n >= op.out_channels), default=TILE_CHANNELS[0])
    # A shallower step is worth offering only where it multiplies fewer zeros.
    depths = {round_up(op.in_channels, row // size): row // size for row in (32, 64, 128)}
    for depth in depths.values():
        for channels in (n for n in TILE_CHANNELS if n <= widest):
            for rows in TILE_ROWS:
                for ping_pong in (0, 1):
                    shape = WgmmaSchedule(rows, channels, depth, STAGES[0], ping_pong)
                    blocks = footprint(product, shape).consumer_rows // BLOCK_ROWS
                    if 0 < blocks * channels // 2 <= MOST_SUMS:
                        yield shape


def _tiles(product: WgmmaProblem, tiling: WgmmaSchedule) -> int:
    down = ceil_div(product.task.batch * product.pixels, tiling.tile_rows)
    return down * ceil_div(product.task.op.out_channels, tiling.tile_channels) * len(product.phases)


def _steps(product: WgmmaProblem, tiling: WgmmaSchedule) -> float:
    taps = len(product.tap_offsets) / len(product.phases)
    return taps * ceil_div(product.task.op.in_channels, tiling.tile_depth)
