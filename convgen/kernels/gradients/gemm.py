"""A weight's gradient as a matrix product over gathered pixels, for any layer on any architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import Usage, Work, on_tensor_cores
from convgen.kernels.core.family import Family, Plan, Schedule
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.work import ring_trips
from convgen.kernels.gemm.panels import COPY_BYTES, FRAGMENT, Multiplier, times
from convgen.kernels.gradients.parts import Parts, useful_splits
from convgen.kernels.gradients.problem import GradientTask, Problem, divisors

WARP_TILES = ((64, 64), (48, 64), (64, 32), (32, 64), (32, 32), (16, 64), (16, 32), (16, 16))
WARP_GRIDS = ((2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
DEPTH_BYTES = 64  # of each channel, in one step


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    tile_rows: int  # channels of dy
    tile_columns: int  # taps and channels of x
    warp_rows: int
    warp_columns: int
    stages: int
    splits: int


@dataclass(frozen=True)
class Gathered:
    """One operand's panel: a line for each pixel of a step, which holds so many `cells`."""

    task: GradientTask
    cells: int
    piece: int
    threads: int

    @property
    def pitch(self) -> int:
        return self.cells * self.task.dtype.bytes + 16

    @property
    def across(self) -> int:
        """The threads that take one line."""
        return min(COPY_BYTES // (self.piece * self.task.dtype.bytes), WARP)

    @property
    def pieces(self) -> int:
        """Of one line, for each of those."""
        return ceil_div(self.cells, self.across * self.piece)

    @property
    def lines(self) -> int:
        """Of one step, for each thread."""
        return ceil_div(DEPTH_BYTES // self.task.dtype.bytes * self.across, self.threads)

    @property
    def asynchronous(self) -> bool:
        return self.task.copies_async(self.piece)


@dataclass(frozen=True)
class Product(Problem):
    schedule: GemmSchedule

    @cached_property
    def bundle(self) -> int:
        return _bundle(self)

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // self.task.dtype.bytes

    @property
    def warps(self) -> int:
        s = self.schedule
        return s.tile_rows // s.warp_rows * (s.tile_columns // s.warp_columns)

    @cached_property
    def left(self) -> Gathered:
        piece = self.piece(self.dy, self.bundle * self.outputs)
        return Gathered(self.task, self.schedule.tile_rows, piece, self.warps * WARP)

    @cached_property
    def right(self) -> Gathered:
        piece = self.piece(self.x, self.bundle * self.inputs)
        return Gathered(self.task, self.schedule.tile_columns, piece, self.warps * WARP)

    @property
    def multiplier(self) -> Multiplier:
        return Multiplier(self.task.dtype, on_tensor_cores(self.task))

    @property
    def stage_bytes(self) -> int:
        return self.depth * (self.left.pitch + self.right.pitch)

    @property
    def tiles(self) -> dict[str, int]:
        return {
            "column_tile": ceil_div(self.bundle * self.inputs * self.window.taps, self.schedule.tile_columns),
            "row_tile": ceil_div(self.bundle * self.outputs, self.schedule.tile_rows),
            "bundle": self.groups // self.bundle,
        }

    @property
    def parts(self) -> Parts:
        return Parts(self.task, self.tiles, self.schedule.splits)

    @property
    def together(self) -> int:
        s = self.schedule
        operands = (
            (s.warp_rows + s.warp_columns) // 2
            if self.multiplier.on_tensor_cores
            else s.warp_rows + 2 * s.warp_columns
        )
        registers = (
            s.warp_rows * s.warp_columns // WARP + operands + self.right.pieces * (1 + self.window.rank) + 40
        )
        return self.blocks_per_sm(self.warps, s.stages * self.stage_bytes, registers)


class GemmWeightGrad(Family[ConvWeightGrad, GemmSchedule]):
    name = "wgrad_gemm"
    ops = (ConvWeightGrad,)
    purpose = "multiplies dy by gathered pixels, for any layer"

    def schedules(self, task: GradientTask) -> Sequence[GemmSchedule]:
        problem, found = Problem(task), []
        bundle, stages = _bundle(problem), (3, 4) if task.target.features.cp_async else (2,)
        for (rows, columns), (down, across), ring in product(WARP_TILES, WARP_GRIDS, stages):
            shape = (rows * down, columns * across, rows, columns, ring)
            is_smallest = shape[:2] == (FRAGMENT, 4 * FRAGMENT)
            overhangs = shape[0] >= 2 * max(bundle * problem.outputs, FRAGMENT) or (
                shape[1] >= 2 * bundle * problem.inputs * problem.window.taps and columns > FRAGMENT
            )
            tried = Product(task, GemmSchedule(*shape, 1))
            if (is_smallest or not overhangs) and tried.together:
                steps = ceil_div(tried.rows, tried.depth)
                splits = useful_splits(task, tried.tiles, tried.together, steps)
                found += [GemmSchedule(*shape, count) for count in splits]
        return found

    def plan(self, task: GradientTask, schedule: GemmSchedule) -> Sequence[Plan]:
        whole = Product(task, schedule)
        block = whole.warps * WARP, schedule.stages * whole.stage_bytes, whole.together
        return whole.parts.plans(
            "gradients/wgrad_gemm", whole.reads, *block, problem=whole, schedule=schedule
        )

    def work(self, task: GradientTask, schedule: GemmSchedule) -> Sequence[Work]:
        whole = Product(task, schedule)
        parts, tiles = whole.parts, whole.tiles
        steps, sides = ceil_div(whole.rows, whole.depth) / schedule.splits, (whole.left, whole.right)
        copying = sum(side.lines * (12 + side.pieces * 8) for side in sides)
        waits = sum(side.lines / 4 for side in sides if not side.asynchronous)
        products = whole.multiplier.usage((schedule.warp_rows, schedule.warp_columns), whole.depth)
        loop = times(steps * whole.warps, products, Usage(instructions=copying)).beside(
            Usage(
                shared_bytes=steps * whole.stage_bytes,
                l2_bytes=(whole.gathered_bytes * tiles["row_tile"] + whole.dy_bytes * tiles["column_tile"])
                / parts.blocks,
                round_trips=ring_trips(steps, schedule.stages, whole.stage_bytes) + steps * waits,
            )
        )
        run_bytes = whole.bundle * whole.inputs * task.dtype.bytes * (whole.bundle < whole.groups)
        return parts.work(whole.warps, whole.together, loop, run_bytes)


def _bundle(problem: Problem) -> int:
    """The groups that are multiplied as one, to fill a fragment. Products across groups are dropped."""
    return divisors(problem.groups, max(FRAGMENT // max(problem.inputs, problem.outputs), 1))[0]
