"""The tiles that a product can be cut into, and the work of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product as combinations
from math import gcd, inf, prod

from convgen.ir.dtypes import DType
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, ceil_div, round_up
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.sizes import CHUNK_BYTES, LINE, MOST_REGISTERS, WARP
from convgen.kernels.core.split_sums import useful_splits, with_join
from convgen.kernels.core.statistics import Statistics
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import START_INSTRUCTIONS, carrying, finishing, memory_bytes, ring_trips
from convgen.kernels.gemm.implicit_gemm.product import GemmProblem

# A block's rows and columns, and each of its warps'.
TENSOR_CORE_TILES = {
    (128, 128): (64, 64),
    (128, 256): (64, 64),
    (256, 128): (64, 64),
    (256, 64): (64, 64),
    (128, 96): (32, 96),
    (128, 64): (64, 32),
    (64, 64): (32, 32),
    (128, 32): (32, 32),
    (128, 16): (32, 16),
    (64, 32): (16, 32),
    (16, 64): (16, 16),
}
FMA_TILES = {
    (128, 128): (64, 32),
    (128, 64): (64, 32),
    (64, 64): (32, 32),
    (128, 32): (32, 32),
    (128, 16): (32, 16),
    (64, 32): (16, 32),
    (16, 64): (16, 16),
}
MOST_STORES = 64  # by one lane; each has its own unrolled copy of the epilogue
OTHER_REGISTERS = 19  # for addresses and counters
OTHER_INSTRUCTIONS = 50  # in a step, to find its tap and start its copies
PROLOGUE_REGISTERS = 8  # for the cells at hand, and again for each operand
FEWEST_SKIPPED = 0.05  # the share of steps on padding for which it pays to look for them
ROW_INSTRUCTIONS = 30  # to find a row's pixel, before the first step


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    tile_rows: int
    tile_columns: int
    tile_depth: int
    stages: int
    splits: int = 1
    merged: int = 0  # 1 puts the phases of a transposed convolution side by side, as columns


@dataclass(frozen=True)
class GemmTile:
    """A product and a tiling, and all that follows from the two."""

    product: GemmProblem
    tiling: GemmSchedule

    @property
    def sources(self) -> list["GemmTile"]:
        """The products that add up to its sums, one after another."""
        return [self, *(GemmTile(product, self.tiling) for product in self.product.sources[1:])]

    @cached_property
    def statistics(self) -> Statistics | None:
        """Each warp's rows are a strip."""
        return Statistics.of_strips(self.product.task, self.warp_tile[0])

    @cached_property
    def warp_tile(self) -> tuple[int, int]:
        return _tiles(self.product)[self.tiling.tile_rows, self.tiling.tile_columns]

    @property
    def warps(self) -> int:
        return self.tiling.tile_rows * self.tiling.tile_columns // prod(self.warp_tile)

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def row_bytes(self) -> int:
        return self.tiling.tile_depth * self.product.source.dtype.bytes

    @property
    def shared_bytes(self) -> int:
        return self.tiling.stages * (self.tiling.tile_rows + self.tiling.tile_columns) * self.row_bytes

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.product.columns, self.tiling.tile_columns)

    @property
    def tiles_across(self) -> int:
        """The tiles that read the same rows."""
        return self.column_tiles * self.product.groups * len(self.product.phases)

    @property
    def tiles(self) -> int:
        """At the spec's batch and the typical sizes."""
        rows = self.product.task.batch * typical(self.product.positions)
        return ceil_div(rows, self.tiling.tile_rows) * self.tiles_across

    @cached_property
    def steps(self) -> Shape:
        return tuple(ceil_div(depth, self.tiling.tile_depth) for depth in self.product.depths)

    @property
    def most_steps(self) -> int:
        """That any one block takes."""
        return ceil_div(max(self.steps), self.tiling.splits)

    @cached_property
    def skipped(self) -> float:
        """The share of steps that tiles leave out, as their taps on the outermost axis meet only padding."""
        product, axis = self.product, self.product.axes[0]
        if product.padding_mode != "zeros" or len(product.phases) > 1 or product.pool or axis.taps[0] < 2:
            return 0
        size, positions, corner = typical((axis.size, axis.positions, axis.corners[0]))
        span = self.tiling.tile_rows * positions / typical(product.positions)
        starts = [corner + tap * axis.dilation for tap in range(axis.taps[0])]
        before = (ceil_div(-start, axis.stride) for start in starts)
        after = (positions - ceil_div(size - start, axis.stride) for start in starts)
        share = sum(max(min(run, positions) - span, 0) for run in (*before, *after)) / (
            len(starts) * positions
        )
        return share if share >= FEWEST_SKIPPED else 0

    @property
    def run(self) -> int:
        """The adjacent output channels in one lane's sums."""
        return gcd(self.product.run, self.warp_tile[1] // 4)

    @property
    def passes(self) -> int:
        """The rows of which each thread copies one chunk."""
        return self.tiling.tile_rows * self.row_bytes // (CHUNK_BYTES * self.threads)

    @property
    def registers(self) -> int:
        """An estimate of the fewest that ptxas can do with. It sets the launch bounds."""
        product, (rows, columns) = self.product, self.warp_tile
        sums = rows * columns // WARP
        fragments = (rows + columns) // 2 if product.on_tensor_cores else rows + columns // 4
        copies = max(source._copy_registers for source in self.sources)
        carried = sums * product.task.output.dtype.bytes // 4 * product.carries
        totals = rows // 4 * product.totals_inputs
        # Float8's sums start afresh, and on Hopper its operands become float16 first.
        is_float8 = product.task.dtype is DType.FLOAT8_E4M3FN
        afresh = (sums // 2 + fragments * product.task.target.features.wgmma) * is_float8
        return sums + carried + totals + afresh + fragments + copies + OTHER_REGISTERS

    @property
    def _copy_registers(self) -> int:
        product, prologue = self.product, self.product.task.prologue
        row_state = 2 + (1 if product.masked else len(product.padded_axes))
        pieces = product.source.dtype.lanes // product.piece
        copies = self.passes * (row_state + pieces - 1)
        if not product.copies_async:
            copies += 4 * self.shared_bytes // (self.tiling.stages * CHUNK_BYTES * self.threads)
        return copies + (PROLOGUE_REGISTERS * (1 + len(prologue.loads)) if prologue else 0)

    @property
    def blocks_per_sm(self) -> int:
        # Below these, more warps gain nothing, and ptxas starts to spill.
        registers = max(round_up(self.registers, 8), 128 if self.product.on_tensor_cores else 136)
        return occupancy(self.product.task.target, self.threads, self.shared_bytes, registers)

    @property
    def fits(self) -> bool:
        return (
            self.passes > 0
            and self.shared_bytes <= self.product.task.target.shared_bytes
            and self.registers <= MOST_REGISTERS
            and prod(self.warp_tile) // (WARP * self.run) <= MOST_STORES
            and self.warp_tile[0] // 8 % self.product.pool_taps == 0
        )

    @property
    def work(self) -> Work:
        tiling, task = self.tiling, self.product.task
        sums = task.batch * task.output.pixels * task.output.channels / self.tiles
        stretches = (*(stretch for source in self.sources for stretch in source._summing), self._finishing)
        memory = memory_bytes(task) + (self.statistics.bytes if self.statistics else 0)
        tiles = self.tiles * tiling.splits
        work = Work(tiles, self.warps, self.blocks_per_sm, memory, stretches, run_bytes=self._run_bytes)
        return with_join(work, tiling.splits, sums)

    @property
    def _run_bytes(self) -> float:
        """A group has only a short run of each pixel, which takes a turn of L1 to itself."""
        return self.product.inputs * self.product.task.dtype.bytes if self.product.groups > 1 else inf

    @property
    def _summing(self) -> tuple[Usage, ...]:
        product, tiling, task = self.product, self.tiling, self.product.task
        rows, columns, tiles = tiling.tile_rows, tiling.tile_columns, self.tiles * tiling.splits
        steps = sum(self.steps) / len(self.steps) / tiling.splits * (1 - self.skipped)
        multiply_adds = steps * rows * columns * tiling.tile_depth
        instructions = steps * self.warps * self._step_instructions
        gathered = product.gathered_bytes * self.column_tiles / tiles
        loop = Usage(
            mma_flops=multiply_adds * task.dtype.bytes * product.on_tensor_cores,
            # About half of the other instructions take a turn that a product could have had.
            float32_flops=(multiply_adds + instructions * WARP) * (not product.on_tensor_cores),
            instructions=instructions,
            shared_bytes=steps * self.warps * sum(self.warp_tile) * self.row_bytes
            + gathered * LINE / self._run_bytes,
            l2_bytes=gathered + steps * columns * self.row_bytes,
            round_trips=ring_trips(steps, tiling.stages, (rows + columns) * self.row_bytes),
        )
        start = Usage(instructions=self.warps * (2 * START_INSTRUCTIONS + self.passes * ROW_INSTRUCTIONS))
        stretches = (start, Usage(round_trips=2), loop)  # it waits for first loads and last stores
        if not task.prologue:
            return stretches
        # The block's products wait for this, at the barrier.
        preparing = Usage(
            instructions=steps * rows * tiling.tile_depth * product.prologue_instructions / WARP,
            shared_bytes=steps * rows * self.row_bytes * (2 + len(task.prologue.loads) / 2),
            l2_bytes=sum(t.dtype.bytes for t in task.prologue.operands.values())
            * product.inputs
            / tiling.splits,
        )
        return *stretches, preparing

    @property
    def _finishing(self) -> Usage:
        product, ending, tiles = self.product, self.product.ending, self.tiles * self.tiling.splits
        rows, columns = self.tiling.tile_rows, self.tiling.tile_columns
        run = min(4 * self.run, product.outputs)
        finish = finishing(ending, tiles, rows, columns, run)
        if not ending.stored:
            finish = finish._replace(l2_bytes=finish.l2_bytes - bytes_of(ending.output) / tiles)
        if product.carries:
            finish = finish.beside(carrying(product.task, tiles, rows, columns))
        if product.pool:
            return finish.beside(finishing(product.pool, tiles, rows // product.pool_taps, columns, run))
        if self.statistics:
            strips = rows // self.warp_tile[0]
            return finish.beside(self.statistics.usage(rows, columns, 8 * strips, strips))
        return finish

    @property
    def _step_instructions(self) -> float:
        product, (rows, columns), depth = self.product, self.warp_tile, self.tiling.tile_depth
        pieces = self.passes * product.source.dtype.lanes // product.piece
        copying = OTHER_INSTRUCTIONS + pieces * (3 if product.copies_async else 6)
        if product.on_tensor_cores:
            return copying + self.row_bytes / 32 * (rows * columns / 128 + (rows + columns) / 16)
        return copying + depth * (rows * columns / WARP + (rows / 8 + columns / 4) / 4)


def tilings(products: Sequence[GemmProblem]) -> list[GemmSchedule]:
    """All that fit."""
    return [tiled.tiling for product in products for tiled in _candidates(product) if tiled.fits]


def _candidates(product: GemmProblem) -> Iterator[GemmTile]:
    stage_counts = (2, 3, 4) if product.copies_async else (2,)
    for (rows, columns), row_bytes in combinations(_tiles(product), (64, 128)):
        depth = row_bytes // product.source.dtype.bytes
        whole = GemmTile(product, GemmSchedule(rows, columns, depth, stages=1, merged=int(product.merged)))
        # A step is unrolled, and a longer one would outgrow the instruction cache.
        if not product.on_tensor_cores and row_bytes > 64 and rows + columns > 96:
            continue
        longest = max(source.most_steps for source in whole.sources)
        # A pool's rows are shuffled across samples, for which the parts have no room.
        # Nor have they any for a second kind of sum.
        unsplit = product.pool or product.carries or product.totals_inputs
        for splits in [1] if unsplit else useful_splits(product.task.target, whole.tiles, longest):
            steps = max(ceil_div(longest, splits), 1)
            for stages in sorted({min(stages, steps) for stages in stage_counts}):
                yield GemmTile(product, replace(whole.tiling, stages=stages, splits=splits))


def _tiles(product: GemmProblem) -> dict[tuple[int, int], tuple[int, int]]:
    return TENSOR_CORE_TILES if product.on_tensor_cores else FMA_TILES
