"""Large 2D depthwise filters on tensor cores.

One row of a filter, slid along a row of the image, is a product with a banded matrix. A channel's result
is the sum, over the filter's rows, of its plane shifted down by that row times that row's band.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd, inf

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, is_open, most, round_up
from convgen.kernels.core import cost
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import NOT_DEPTHWISE, Family, Plan, Schedule
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import START_INSTRUCTIONS, finishing, memory_bytes
from convgen.program.records import Packed

LARGEST_FILTER = 63
BLOCK = 8  # a band is cut into squares of this side
MOST_FRAGMENTS = 28  # of 16x8 sums, in one warp
ZERO_ROWS = 8
MOST_WARPS = 8  # so that two blocks share an SM, and one multiplies while the other loads or stores
SKEW_BYTES = LINE // 2  # of the second eight planes, which so lie in the other banks


@dataclass(frozen=True)
class BandedSchedule(Schedule):
    rows: int  # of a tile; a multiple of 16
    columns: int  # a multiple of 8
    channels: int = 8  # at most; 16 fill a sector


@dataclass(frozen=True)
class BandedTile:
    """A block takes one tile of up to 16 channels, and each of its warps takes one channel at a time."""

    task: Task[Conv]
    schedule: BandedSchedule

    @property
    def channels(self) -> int:
        return gcd(self.task.input.channels, self.schedule.channels)

    @property
    def width(self) -> int:
        return gcd(self.task.input.width, self.channels)

    @property
    def warps(self) -> int:
        return min(self.channels, MOST_WARPS)

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def y_tiles(self) -> int:
        return ceil_div(self.task.output.sizes[0], self.schedule.rows)

    @property
    def x_tiles(self) -> int:
        return ceil_div(self.task.output.sizes[1], self.schedule.columns)

    @property
    def grid(self) -> TileGrid:
        channel_tiles = self.task.input.channels // self.channels
        return TileGrid(
            channel_tile=channel_tiles, x_tile=self.x_tiles, y_tile=self.y_tiles, sample=self.task.samples
        )

    @cached_property
    def may_span(self) -> bool:
        """Whether one tile spans the image at its typical width, though a call may bring a wider one."""
        return is_open(self.x_tiles) and typical(self.x_tiles) == 1

    @property
    def margin(self) -> int:
        """The patch's columns to the left of its tile. A tile that spans the image has only padding there."""
        before = self.task.op.window.before[1]
        return 0 if self.x_tiles == 1 else round_up(before, BLOCK) if self.may_span else before

    @cached_property
    def patch_columns(self) -> int:
        span = self.schedule.columns + self.task.op.window.kernel[1] - 1
        if self.x_tiles == 1:
            return round_up(int(min(span, most(self.task.input.sizes[1]))), BLOCK)
        return round_up(span - self.first_tap, BLOCK)

    @property
    def main_squares(self) -> range:
        """Those of the patch that the main loop takes. The others are padding if a tile spans the image."""
        if not self.may_span:
            return range(self.patch_columns // BLOCK)
        end = min(self.margin + round_up(typical(self.task.input.sizes[1]), BLOCK), self.patch_columns)
        return range(self.margin // BLOCK, end // BLOCK)

    @cached_property
    def patch_rows(self) -> int:
        """The most rows of the image that lie under one tile."""
        window, rows = self.task.op.window, self.schedule.rows
        if is_open(height := self.task.input.sizes[0]):
            return int(min(rows + window.kernel[0] - 1, most(height)))
        tops = (tile * rows - window.before[0] for tile in range(self.y_tiles))
        return max(min(top + rows + window.kernel[0] - 1, height) - max(top, 0) for top in tops)

    @property
    def pitch(self) -> int:
        """Bytes in a row of the patch: an odd number of 16 bytes."""
        return self.patch_columns * 2 | 16

    @property
    def sums_pitch(self) -> int:
        """Floats in a row of finished sums: an odd number of 32 bytes."""
        return self.schedule.columns | BLOCK

    @property
    def plane_bytes(self) -> int:
        return round_up(max(self.patch_rows * self.pitch, self.schedule.rows * self.sums_pitch * 4), 128)

    @property
    def shared_bytes(self) -> int:
        return ZERO_ROWS * self.pitch + self.channels * self.plane_bytes + SKEW_BYTES * (self.channels > 8)

    @property
    def first_tap(self) -> int:
        """The tap that takes the patch's first column to the tile's first."""
        return self.task.op.window.before[1] - self.margin

    @cached_property
    def diagonals(self) -> range:
        """The distances, in squares, from an output column to the input columns that may reach it."""
        lowest = -((self.first_tap + BLOCK - 1) // BLOCK)
        highest = (self.task.op.window.kernel[1] - self.first_tap + BLOCK - 2) // BLOCK
        return range(lowest, highest + 1)

    @property
    def corner(self) -> int:
        """The tap at a corner of the first square, where the packed band starts. It is below zero."""
        return self.first_tap + self.diagonals[0] * BLOCK - (BLOCK - 1)

    @property
    def band_words(self) -> int:
        return (len(self.diagonals) + 1) * BLOCK

    @property
    def bands(self) -> Packed:
        """[channel][filter row][i] holds the taps i and i + 1, counted from the corner."""
        op = self.task.op
        rows, columns = op.window.kernel
        taps = [self.corner + i + second for i in range(self.band_words) for second in (0, 1)]
        with_zero = op.weight.reshape(op.groups, rows, columns).pad(2, 0, 1)
        return Packed(with_zero.take([t if 0 <= t < columns else columns for t in taps], 2), self.task.dtype)

    @property
    def plain_weights(self) -> Tensor:
        """The filters, where they lie in the bands."""
        op, row = self.task.op, 2 * self.band_words
        strides = (0, op.window.kernel[0] * row, row, 2)
        return Tensor(
            self.bands, (1, op.groups, *op.window.kernel), self.task.dtype, strides, -2 * self.corner
        ).named("weights")

    @property
    def blocks_per_sm(self) -> int:
        registers = self.schedule.rows * self.schedule.columns // 32 + 3 * len(self.diagonals) + 52
        return cost.occupancy(self.task.target, self.threads, self.shared_bytes, round_up(registers, 8))

    @property
    def work(self) -> Work:
        task, (rows, columns) = self.task, (self.schedule.rows, self.schedule.columns)
        channel_tiles = task.input.channels // self.channels
        tiles = task.batch * self.y_tiles * self.x_tiles * channel_tiles
        pairs = product(range(self.patch_columns // BLOCK), range(columns // BLOCK))
        squares = rows // 16 * sum(source - output in self.diagonals for source, output in pairs)
        steps = self.channels * task.op.window.kernel[0]  # of all the warps

        cells = task.batch * cells_under(task.op.window, task.input.sizes, task.output.sizes, (rows, columns))
        # Each pixel is loaded alone, and each of its cells goes to its channel's plane. Sums return so.
        patch, sums = (
            self.channels * n / WARP for n in (self.patch_rows * self.patch_columns, rows * columns)
        )
        load = Usage(
            instructions=4 * patch + self.warps * 2 * START_INSTRUCTIONS,
            shared_bytes=(patch + self.patch_rows * self.patch_columns) * LINE,
            l2_bytes=2 * cells * task.input.channels / tiles,
        )
        multiply = Usage(
            mma_flops=steps * squares * 2 * 16 * BLOCK * BLOCK,
            instructions=steps * (squares * 0.6 + rows * self.pitch / 512 + len(self.diagonals) + 15),
            shared_bytes=steps * (rows * self.pitch + 128 * len(self.diagonals)),
            l2_bytes=steps * self.band_words * 4,
        )
        gather = Usage(instructions=3 * sums, shared_bytes=2 * sums * LINE)
        finish = finishing(task, tiles, rows * columns, self.channels, self.channels).beside(gather)
        run = 2 * self.channels if channel_tiles > 1 else inf
        stretches = (load, Usage(round_trips=3 * self.channels / self.warps), multiply, finish)
        return Work(tiles, self.warps, self.blocks_per_sm, memory_bytes(task), stretches, run_bytes=run)


class Banded(Family[Conv, BandedSchedule]):
    name = "banded"
    ops = (Conv,)
    purpose = "a large depthwise filter runs on tensor cores, as a banded matrix for each of its rows"

    def declines(self, task: Task[Conv]) -> str | None:
        op, window = task.op, task.op.window
        if not op.depthwise:
            return NOT_DEPTHWISE
        if window.rank != 2:
            return "it is not 2D"
        if task.dtype.bytes != 2 or not cost.on_tensor_cores(task):
            return "it needs float16, or bfloat16 on sm_80 and later"
        if max(*window.stride, *window.dilation) > 1:
            return "it has a stride or a dilation"
        if op.padding_mode != "zeros":
            return "its padding is not zeros"
        if max(window.kernel) > LARGEST_FILTER:
            return f"its filter is above {LARGEST_FILTER}x{LARGEST_FILTER}"
        if any(max(sides) >= size for sides, size in zip(window.padding, window.kernel, strict=True)):
            return "its padding is as wide as its filter"
        return None if any(_fitting(task)) else "the input under one tile does not fit shared memory"

    def schedules(self, task: Task[Conv]) -> Sequence[BandedSchedule]:
        return list(_fitting(task))

    def work(self, task: Task[Conv], schedule: BandedSchedule) -> Sequence[Work]:
        return [BandedTile(task, schedule).work]

    def plan(self, task: Task[Conv], schedule: BandedSchedule) -> Sequence[Plan]:
        tile = BandedTile(task, schedule)
        return [
            Plan(
                "conv/banded",
                task,
                reads={
                    "input": task.input,
                    "bands": tile.bands,
                    "plain_weights": tile.plain_weights,
                    **task.operands,
                },
                writes={"output": task.output},
                grid=tile.grid,
                threads=tile.threads,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={"tile": tile},
            )
        ]


def _fitting(task: Task[Conv]) -> Iterator[BandedSchedule]:
    height, width = typical(task.output.sizes)
    depths = (8, 16) if task.input.channels % 16 == 0 else (8,)
    for channels, rows in product(depths, range(1, min(ceil_div(height, 16), 4) + 1)):
        for columns in range(1, min(ceil_div(width, BLOCK), MOST_FRAGMENTS // rows, 8) + 1):
            tile = BandedTile(task, BandedSchedule(16 * rows, BLOCK * columns, channels))
            if tile.shared_bytes <= task.target.shared_bytes and tile.blocks_per_sm:
                yield tile.schedule
