"""Ops whose every output cell has a position in the input, and takes or blends the cells there."""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from convgen.ir.pooling import AdaptivePool
from convgen.ir.resampling import CUBIC_COEFFICIENT, RADII, AxisMap, GridSample, Upsample
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.axes import outermost_first
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.work import streaming
from convgen.kernels.ops.cellwise import SPATIAL_AXES, THREADS, cell_plan

# A box grows to this many turns of its block, for as long as that leaves a few blocks for each SM.
MOST_TURNS, ENOUGH_BLOCKS = 16, 512
# What a box takes of the innermost axis at least: of a pixel's channels, and of a row.
CHANNEL_BYTES, ROW_BYTES = 64, 256


class Upsampling(FixedFamily[Upsample]):
    name = "upsample"
    ops = (Upsample,)
    takes_large = True
    purpose = "each cell works out where its source lies"

    def work(self, task: Task[Upsample], schedule: Schedule) -> Sequence[Work]:
        op = task.op
        lines = [line for line in op.maps if isinstance(line, AxisMap) and not line.keeps_cells]
        taps = prod(2 * RADII[op.mode] * m.width / m.divisor for m in lines) if op.mode in RADII else 1
        return [streaming(plan, loads=taps) for plan in self.plan(task, schedule)]

    def plan(self, task: Task[Upsample], schedule: Schedule) -> Sequence[Plan]:
        op = task.op
        axes = enumerate(zip(op.maps, task.input.sizes, op.sizes, strict=True), start=2)
        kept = [a for a, (m, old, new) in axes if isinstance(m, AxisMap) and m.keeps_cells and old == new]
        moved = [axis for axis in range(2, len(task.output.shape)) if axis not in kept]
        if op.mode == "nearest":
            return [cell_plan("upsample", task, moved, moved=moved)]
        return [in_boxes(cell_plan("blend", task, moved, moved=moved, radius=RADII[op.mode]), moved)]


class AdaptivePooling(FixedFamily[AdaptivePool]):
    name = "adaptive_pool"
    ops = (AdaptivePool,)
    takes_large = True
    purpose = "a thread finds each window, and folds it"

    def plan(self, task: Task[AdaptivePool], schedule: Schedule) -> Sequence[Plan]:
        return [in_boxes(cell_plan("adaptive_pool", task, SPATIAL_AXES, widens=False), SPATIAL_AXES)]


class GridSampling(FixedFamily[GridSample]):
    name = "grid_sample"
    ops = (GridSample,)
    takes_large = True
    purpose = "each cell reads its point, and blends the cells around that"

    def plan(self, task: Task[GridSample], schedule: Schedule) -> Sequence[Plan]:
        seen = replace(task, inputs=tuple(t.broadcast((task.batch, *t.shape[1:])) for t in task.inputs))
        values: Any = {"radius": RADII.get(task.op.mode, 0), "coefficient": CUBIC_COEFFICIENT}
        plan = replace(cell_plan("grid_sample", seen, SPATIAL_AXES, **values), reads=seen.reads)
        return [in_boxes(plan, range(1, 5))]  # channels share their points


def in_boxes(plan: Plan, sharing: Container[int], channel_bytes: int = CHANNEL_BYTES) -> Plan:
    """A block takes a box of the output, as near a cube as may be on the axes whose cells share their reads.

    So most of what it reads again comes from L1. Sides are counted in threads.
    """
    task, width = plan.task, plan.values["width"]
    assert isinstance(width, int)
    output, inner = task.typical.output, task.output.innermost_axis
    axes = [inner, *(a for a in outermost_first(output, range(1, len(output.shape)))[::-1] if a != inner)]
    cells = {axis: width if axis == inner else 1 for axis in axes}
    whole = {axis: output.shape[axis] // cells[axis] for axis in axes}
    turns = min(max(task.batch * prod(whole.values()) // (THREADS * ENOUGH_BLOCKS), 1), MOST_TURNS)

    box = dict.fromkeys(axes, 1)
    least_bytes = channel_bytes if inner == 1 else ROW_BYTES
    box[inner] = min(least_bytes // (width * output.dtype.bytes), whole[inner])
    while prod(box.values()) < turns * THREADS and (short := [a for a in axes if box[a] < whole[a]]):
        axis = min(short, key=lambda axis: (axis not in sharing, box[axis] * cells[axis]))
        box[axis] = min(2 * box[axis], whole[axis])
    for axis in axes[1:]:  # so that the last box is no sliver
        box[axis] = ceil_div(whole[axis], ceil_div(whole[axis], box[axis]))
    counts = {axis: ceil_div(task.output.shape[axis], box[axis] * cells[axis]) for axis in axes}
    values = {**plan.values, "box": box, "boxes": counts}
    return replace(plan, grid=task.samples * prod(counts.values()), values=values)
