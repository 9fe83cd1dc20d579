"""The ways to cut a product into tiles, and the work of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from convgen.ir.dtypes import DType
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import IDLE, Usage, Work
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.split_sums import useful_splits, with_join
from convgen.kernels.core.work import finishing, memory_bytes, ring_trips
from convgen.kernels.gemm.wgmma.product import WgmmaProblem
from convgen.program.target import KB

CONSUMERS = 2  # warpgroups that multiply
BLOCK_ROWS = 64  # of one wgmma
TILE_ROWS = (256, 128, 64)
TILE_CHANNELS = (256, 192, 160, 128, 96, 64, 32)
MOST_SUMS = 160  # for one thread, which has 232 registers
MOST_WITH_PROLOGUE = 192  # of those, for its sums, and the prologue's fragments and operands
STAGES = range(3, 9)
BARRIER_BYTES = KB
LEAST_STAGING = 16 * KB  # for one consumer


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
    """All that fit."""
    found = []
    for shape in _shapes(product):
        divisible = shape.ping_pong and len(product.phases) == 1
        tiles, steps = _tiles(product, shape), int(_steps(product, shape))
        for splits in useful_splits(product.task.target, tiles, steps) if divisible else [1]:
            space = footprint(product, replace(shape, splits=splits))
            # Room for a whole result lets a consumer go straight on. Less may buy another stage.
            depths = {
                space.stages_beside(n) for n in (space.slabs, ceil_div(LEAST_STAGING, space.slab_bytes))
            }
            found += [replace(space.tiling, stages=stages) for stages in sorted(depths) if stages in STAGES]
    return found


def work_of(product: WgmmaProblem, tiling: WgmmaSchedule) -> Work:
    task, space = product.task, footprint(product, tiling)
    rows, channels, row_bytes = tiling.tile_rows, tiling.tile_channels, tiling.tile_depth * task.dtype.bytes
    tiles, steps = _tiles(product, tiling) * tiling.splits, _steps(product, tiling) / tiling.splits
    # Consumers that take turns share the ring, and one's epilogue runs beside the other's products.
    together = CONSUMERS if tiling.ping_pong and tiles > task.target.sm_count else 1
    gathered = sum(source.gathered_bytes for source in product.sources)
    loop = Usage(
        wgmma_flops=steps * rows * channels * row_bytes,
        shared_bytes=steps * (rows // BLOCK_ROWS * (BLOCK_ROWS + channels) * row_bytes + space.stage_bytes),
        l2_bytes=gathered * ceil_div(task.op.out_channels, channels) / tiles + steps * channels * row_bytes,
        round_trips=together * ring_trips(steps, tiling.stages, space.stage_bytes),
    ).beside(_prologue_usage(product, tiling, steps))
    finish = finishing(product.ending, tiles, rows, channels)
    # A slab with no free slot waits for a store, and then for its residual.
    stalls = Usage(round_trips=(space.slabs - space.slots) * (1.5 if product.residual else 0.5))
    sums = task.batch * task.output.pixels * task.output.channels * tiling.splits / tiles
    work = Work(
        tiles,
        warps=4 if tiling.ping_pong else 4 * CONSUMERS,
        tiles_per_sm=together,
        memory_bytes=memory_bytes(task),
        stretches=(loop, finish, stalls),
        # The producer runs ahead, so only the first loads and the last epilogue are waited for.
        setup=Usage(instructions=finish.instructions * (together - 1), round_trips=2),
    )
    return with_join(work, tiling.splits, sums)


def _prologue_usage(product: WgmmaProblem, tiling: WgmmaSchedule, steps: float) -> Usage:
    """Its operands come through L1. Those that are not held keep a step waiting for L2."""
    if not (prologue := product.task.prologue):
        return IDLE
    cells, late = steps * tiling.tile_rows * tiling.tile_depth, len(prologue.loads) - len(product.held)
    loads = cells / 8 / WARP * (2 * len(product.held) + 4 * late)  # a lane has 8 cells of a fragment
    samples = 1 + tiling.tile_rows // typical(product.pixels)
    by_channel = sum(
        load.tensor.dtype.bytes * (1 if load.per_channel else samples) for load in prologue.loads
    )
    return Usage(
        instructions=cells * product.prologue_instructions / WARP + loads,
        shared_bytes=loads * LINE,
        l2_bytes=by_channel * product.task.op.in_channels,
        round_trips=steps * 0.4 * bool(late),
    )


def _fits_registers(product: WgmmaProblem, tiling: WgmmaSchedule, blocks: int) -> bool:
    sums = blocks * tiling.tile_channels // 2
    if not (prologue := product.task.prologue):
        return sums <= MOST_SUMS
    late = len(prologue.loads) - len(product.held)
    others = len(product.held) * tiling.tile_depth // 4 + blocks * (16 + 8 * min(late, 4))
    return sums <= MOST_SUMS and sums + others <= MOST_WITH_PROLOGUE


def _shapes(product: WgmmaProblem) -> Iterator[WgmmaSchedule]:
    op, size = product.task.op, product.task.dtype.bytes
    widest = min((n for n in TILE_CHANNELS if n >= op.out_channels), default=TILE_CHANNELS[0])
    # A shallower step is worth offering only where it multiplies fewer zeros.
    depths = {product.steps(row // size) * row: row // size for row in (32, 64, 128)}
    for depth in depths.values():
        for channels in (n for n in TILE_CHANNELS if n <= widest):
            for rows in TILE_ROWS:
                for ping_pong in (0, 1):
                    shape = WgmmaSchedule(rows, channels, depth, STAGES[0], ping_pong)
                    blocks = footprint(product, shape).consumer_rows // BLOCK_ROWS
                    if blocks and _fits_registers(product, shape, blocks):
                        yield shape


def _tiles(product: WgmmaProblem, tiling: WgmmaSchedule) -> int:
    down = ceil_div(product.task.batch * typical(product.pixels), tiling.tile_rows)
    return down * ceil_div(product.task.op.out_channels, tiling.tile_channels) * len(product.phases)


def _steps(product: WgmmaProblem, tiling: WgmmaSchedule) -> float:
    return product.steps(tiling.tile_depth) / len(product.phases)
