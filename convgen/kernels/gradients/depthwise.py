"""A depthwise weight's gradient. A thread sums whole rows of taps, for four bytes of channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import ceil_div, round_up
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import NOT_DEPTHWISE, Family, Plan, Schedule
from convgen.kernels.core.sizes import CHUNK_BYTES, LINE, WARP, even_share, in_3d
from convgen.kernels.core.work import per_task
from convgen.kernels.gemm.panels import times
from convgen.kernels.gradients.parts import OUTPUTS_INNERMOST, Parts, useful_splits
from convgen.kernels.gradients.problem import GradientTask, Problem
from convgen.kernels.gradients.tiles import BANK_CHUNKS, Tiles

MOST_TAPS = 49  # of one thread, unless one row has more
MOST_PRODUCTS = 2000  # of one thread in one step, which are unrolled


@dataclass(frozen=True)
class DepthwiseSchedule(Schedule):
    """A block's threads form *workers*. Each takes all the block's channels, some pixels, and some taps."""

    chunks: int  # of 16 bytes of channels
    rows: int  # of one worker
    columns: int
    tap_rows: int
    row_workers: int
    column_workers: int
    tap_workers: int
    stages: int = 2
    splits: int = 1


@dataclass(frozen=True)
class Workers(Problem):
    schedule: DepthwiseSchedule

    @property
    def width(self) -> int:
        """The channels of one thread."""
        return 4 // self.task.dtype.bytes

    @property
    def threads(self) -> int:
        s = self.schedule
        return 4 * s.chunks * s.row_workers * s.column_workers * s.tap_workers

    @cached_property
    def tiles(self) -> Tiles | None:
        """With rows so long that a warp's workers read different banks, if any are."""
        s = self.schedule
        shape, sharing = (s.rows * s.row_workers, s.columns * s.column_workers), BANK_CHUNKS // s.chunks
        for gap in range(sharing):
            tiles = Tiles(self, shape, s.tap_rows * s.tap_workers, s.chunks, s.chunks, gap)
            starts = [
                (down * s.rows * tiles.row + across * s.columns) % sharing
                for down, across in product(range(s.row_workers), range(s.column_workers))
            ]
            if all(len(set(starts[n : n + sharing])) == sharing for n in range(0, len(starts), sharing)):
                return tiles
        return None

    @property
    def products(self) -> int:
        """Of one thread in one step."""
        s = self.schedule
        return self.width * s.rows * s.columns * s.tap_rows * self.window.kernel[-1]

    def grid(self, tiles: Tiles) -> dict[str, int]:
        channels = self.schedule.chunks * self.task.dtype.lanes
        return {"channel_tile": ceil_div(self.x.channels, channels), **tiles.tap_tiles}

    def parts(self, tiles: Tiles) -> Parts:
        return Parts(self.task, self.grid(tiles), self.schedule.splits, OUTPUTS_INNERMOST)

    def shared_bytes(self, tiles: Tiles) -> int:
        """The stages, in whose place the workers then add up a row of taps."""
        return max(self.schedule.stages * tiles.bytes, self.threads * self.width * self.window.kernel[-1] * 4)

    def together(self, tiles: Tiles) -> int:
        s, across = self.schedule, self.window.kernel[-1]
        held = (
            s.tap_rows * across
            + s.rows * s.columns
            + across
            + (s.rows > 1) * s.columns * self.window.stride[-1]
        )
        return self.blocks_per_sm(self.threads // WARP, self.shared_bytes(tiles), self.width * held + 44)


class DepthwiseWeightGrad(Family[ConvWeightGrad, DepthwiseSchedule]):
    name = "wgrad_depthwise"
    ops = (ConvWeightGrad,)
    purpose = "keeps each tap's sum in registers"

    def declines(self, task: GradientTask) -> str | None:
        if not Problem(task).is_depthwise:
            return NOT_DEPTHWISE
        return None if _schedules(task) else "its filter is too large for one block"

    def schedules(self, task: GradientTask) -> Sequence[DepthwiseSchedule]:
        return _schedules(task)

    def plan(self, task: GradientTask, schedule: DepthwiseSchedule) -> Sequence[Plan]:
        workers = Workers(task, schedule)
        tiles = workers.tiles
        assert tiles
        block = workers.threads, workers.shared_bytes(tiles), workers.together(tiles)
        return workers.parts(tiles).plans(
            "gradients/wgrad_depthwise",
            workers.reads,
            *block,
            problem=workers,
            tiles=tiles,
            schedule=schedule,
        )

    def work(self, task: GradientTask, schedule: DepthwiseSchedule) -> Sequence[Work]:
        workers, s = Workers(task, schedule), schedule
        tiles, warps = workers.tiles, workers.threads // WARP
        assert tiles
        parts = workers.parts(tiles)
        blocks, steps = parts.blocks, tiles.steps / s.splits
        down, across = tiles.axes
        met = (
            min(cells * taps, (cells - 1) * axis.stride + (taps - 1) * axis.spacing + 1)
            for axis, cells, taps in ((down, s.rows, s.tap_rows), (across, s.columns, across.taps))
        )
        loads = s.rows * s.columns + prod(met)
        step = Usage(
            float32_flops=2 * WARP * workers.products,
            instructions=workers.products + loads * (2 * workers.width - 1) + 30,
            shared_bytes=loads * LINE,
        )
        loop = times(steps * warps, step).beside(tiles.filling(steps, s.stages, 1 / blocks, 1 / blocks))
        return parts.work(warps, workers.together(tiles), loop, s.chunks * CHUNK_BYTES)


@per_task
def _schedules(task: GradientTask) -> list[DepthwiseSchedule]:
    found = []
    for division, stages in product(dict.fromkeys(_divisions(Problem(task))), (2, 3)):
        tried = Workers(task, replace(division, stages=stages))
        if tried.products <= MOST_PRODUCTS and (tiles := tried.tiles) and (together := tried.together(tiles)):
            splits = useful_splits(task, tried.grid(tiles), together, tiles.steps)
            found += [replace(tried.schedule, splits=count) for count in splits]
    return found


def _divisions(problem: Problem) -> Iterator[DepthwiseSchedule]:
    (_, height, width), (_, down, across) = in_3d(problem.positions), in_3d(problem.window.kernel)
    tap_rows = even_share(down, max(MOST_TAPS // across, 1))
    # Workers on different taps must meet the same phases of the stride.
    is_in_phase = tap_rows * in_3d(problem.window.dilation)[1] % in_3d(problem.window.stride)[1] == 0
    tap_workers = [n for n in (1, 4, 8) if n == 1 or (is_in_phase and n < 2 * ceil_div(down, tap_rows) - 1)]
    needed = ceil_div(problem.x.channels, problem.task.dtype.lanes)
    for chunks, rows, most, on_taps, threads in product(
        [n for n in (8, 4, 2, 1) if n < 2 * needed and (n > 1 or needed == 1)],
        (1, 2)[:height],
        (7, 14, 28),
        tap_workers,
        (128, 256),
    ):
        columns, on_pixels = even_share(width, most), threads // (4 * chunks * on_taps)
        columns |= height == 1  # an odd number keeps neighbours in different banks
        for side in (1, 2, 4) if height > 1 else (on_pixels,):
            if side <= on_pixels and (height == 1 or side <= ceil_div(width, columns)):
                stacked = even_share(ceil_div(height, rows), on_pixels // side)
                stacked = round_up(stacked, max(BANK_CHUNKS // chunks // side, 1))
                if 0 < side * stacked <= on_pixels:
                    yield DepthwiseSchedule(chunks, rows, columns, tap_rows, stacked, side, on_taps)
