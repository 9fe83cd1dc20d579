"""A weight's gradient on Hopper. TMA brings both operands pixel by pixel, and wgmma transposes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import ceil_div, round_up
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import Family, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import even_share
from convgen.kernels.core.tensor_maps import Map, PixelBox, pixels_map, rows_map, unmappable
from convgen.kernels.core.work import ring_trips
from convgen.kernels.gradients.parts import Parts, useful_splits
from convgen.kernels.gradients.problem import GradientTask, Problem

THREADS, CONSUMERS = 384, 2
BLOCK_ROWS = 64  # of one wgmma
DEPTH = 64  # pixels of one step
MOST_SUMS = 192  # of one thread
FEWEST_STAGES, MOST_STAGES = 3, 8
BARRIER_BYTES = 16  # for each stage


@dataclass(frozen=True)
class WgmmaSchedule(Schedule):
    blocks: int  # of 64 rows, for each consumer
    slab_channels: int  # of x, that one copy brings for one tap
    tile_columns: int  # channels of dy
    splits: int


@dataclass(frozen=True)
class Product(Problem):
    schedule: WgmmaSchedule

    @property
    def slabs(self) -> int:
        """Of one group."""
        return ceil_div(self.inputs, self.schedule.slab_channels) * self.window.taps

    @property
    def tile_rows(self) -> int:
        return CONSUMERS * self.schedule.blocks * BLOCK_ROWS

    @property
    def tile_slabs(self) -> int:
        return self.tile_rows // self.schedule.slab_channels

    @property
    def box_channels(self) -> int:
        """Of dy, in one copy."""
        return 64 if round_up(self.schedule.tile_columns, 32) % 64 == 0 else 32

    @property
    def stage_bytes(self) -> int:
        return DEPTH * 2 * (self.tile_rows + round_up(self.schedule.tile_columns, self.box_channels))

    @property
    def stages(self) -> int:
        return min(self.task.target.shared_bytes // (self.stage_bytes + BARRIER_BYTES), MOST_STAGES)

    @property
    def tiles(self) -> dict[str, int]:
        return {
            "row_tile": ceil_div(self.slabs, self.tile_slabs),
            "column_tile": ceil_div(self.outputs, self.schedule.tile_columns),
            "group": self.groups,
        }

    @property
    def parts(self) -> Parts:
        return Parts(self.task, self.tiles, self.schedule.splits)

    @property
    def reads_rows(self) -> bool:
        return self.is_pointwise and self.x.pitch is not None

    @property
    def maps(self) -> dict[str, Map]:
        box = (self.task.samples, DEPTH, self.schedule.slab_channels)
        return {
            "input": rows_map(self.x, *box)
            if self.reads_rows
            else pixels_map(self.x, *box, _pixel_box(self)),
            "dy": rows_map(self.dy, self.task.samples, DEPTH, self.box_channels),
        }


class WgmmaWeightGrad(Family[ConvWeightGrad, WgmmaSchedule]):
    name = "wgrad_wgmma"
    ops = (ConvWeightGrad,)
    purpose = "runs on Hopper's tensor cores, fed by TMA"

    def declines(self, task: GradientTask) -> str | None:
        problem = Problem(task)
        if not task.target.features.wgmma:
            return OtherKind("it needs sm_90")
        if task.dtype.bytes != 2:
            return "wgmma transposes only 16-bit operands"
        if task.op.padding_mode != "zeros":
            return "TMA pads only with zeros"
        if problem.groups > 1 and (problem.inputs % 8 or problem.outputs % 8):
            return "its groups do not start on 16 bytes"
        for name, tensor in (("x", problem.x), ("dy", problem.dy)):
            if objection := unmappable(tensor):
                return f"{name} {objection}"
        if problem.dy.pitch is None:
            return "the pixels of dy are not evenly spaced"
        return _pixel_box(problem).objection(problem.x.sizes, max(problem.window.reach) - 1)

    def schedules(self, task: GradientTask) -> Sequence[WgmmaSchedule]:
        problem, found = Problem(task), []
        widths = {
            round_up(even_share(problem.outputs, most), 16) for most in (64, 80, 96, 128, 160, 192, 256)
        }
        for blocks, slab, columns in product(range(1, 6), (64, 32), sorted(widths, reverse=True)):
            tried = Product(task, WgmmaSchedule(blocks, slab, columns, 1))
            is_needed = (blocks - 1) * CONSUMERS * BLOCK_ROWS < tried.slabs * slab
            fits = blocks * columns // 2 <= MOST_SUMS and tried.stages >= FEWEST_STAGES
            if is_needed and fits and (slab == 64 or 0 < problem.inputs % 64 <= 32):
                splits = useful_splits(task, tried.tiles, 1, ceil_div(problem.rows, DEPTH))
                found += [WgmmaSchedule(blocks, slab, columns, count) for count in splits]
        return found

    def plan(self, task: GradientTask, schedule: WgmmaSchedule) -> Sequence[Plan]:
        whole = Product(task, schedule)
        block = THREADS, whole.stages * (whole.stage_bytes + BARRIER_BYTES)
        return whole.parts.plans(
            "gradients/wgrad_wgmma", whole.maps, *block, problem=whole, schedule=schedule, depth=DEPTH
        )

    def work(self, task: GradientTask, schedule: WgmmaSchedule) -> Sequence[Work]:
        whole, columns = Product(task, schedule), schedule.tile_columns
        parts, tiles = whole.parts, whole.tiles
        steps = ceil_div(whole.rows, DEPTH) / schedule.splits
        # A last tile repeats its last slab.
        x_reads = tiles["column_tile"] * tiles["row_tile"] * whole.tile_slabs / whole.slabs
        dy_reads = (
            tiles["row_tile"]
            * min(round_up(columns, whole.box_channels), whole.dy.channels)
            / min(columns, whole.outputs)
        )
        operands = CONSUMERS * schedule.blocks * (BLOCK_ROWS + columns) * DEPTH * 2
        loop = Usage(
            wgmma_flops=steps * 2 * whole.tile_rows * columns * DEPTH,
            shared_bytes=steps * (operands + whole.stage_bytes),
            l2_bytes=(whole.gathered_bytes * x_reads + whole.dy_bytes * dy_reads) / parts.blocks,
            round_trips=ring_trips(steps, whole.stages, whole.stage_bytes),
        )
        return parts.work(4 * CONSUMERS, 1, loop)


def _pixel_box(problem: Problem) -> PixelBox:
    window = problem.window
    return PixelBox(
        tuple(-before for before in window.before), window.positions(problem.x.sizes), window.stride
    )
