"""Sliding windows: laid out as columns, summed from columns, or multiplied by computed filters."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.ir.shapes import common_factor, resized
from convgen.ir.sliding import Correlation, DeformedUnfold, Fold, Unfold
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.ops.cellwise import SPATIAL_AXES, cell_plan
from convgen.kernels.ops.resampling import in_boxes

EVERY_AXIS = (1, *SPATIAL_AXES)
# A box takes whole columns up to this size, since all of their taps read the same pixels.
COLUMN_BYTES = 8192


class Unfolding(FixedFamily[Unfold | Fold]):
    name = "columns"
    ops = (Unfold, Fold)
    purpose = "each cell looks up its tap, or the taps that lie on it, so no two threads write one cell"

    def plan(self, task: Task[Unfold | Fold], schedule: Schedule) -> Sequence[Plan]:
        op, together = task.op, common_factor(task.output.dtype.lanes, task.op.run)
        if isinstance(op, DeformedUnfold):
            together = common_factor(together, task.input.channels // op.offset_groups)
        moved = SPATIAL_AXES if together % task.output.width == 0 else EVERY_AXIS
        exact = task.on_integers and op.kind == "unfold"
        plan = replace(cell_plan(op.kind, task, moved, exact=exact), reads=task.reads)
        return [in_boxes(plan, moved) if isinstance(op, Fold) else in_boxes(plan, moved, COLUMN_BYTES)]


class Correlating(FixedFamily[Correlation]):
    name = "correlation"
    ops = (Correlation,)
    purpose = "a thread sums each window's products, which too few channels share for tensor cores"

    def plan(self, task: Task[Correlation], schedule: Schedule) -> Sequence[Plan]:
        source, filters = task.inputs
        seen = replace(task, inputs=(source, filters.broadcast(resized(filters.shape, 0, task.batch))))
        moved = SPATIAL_AXES if filters.shape[1:3] == (task.op.groups, 1) else EVERY_AXIS
        return [
            in_boxes(replace(cell_plan("correlation", seen, moved, widens=False), reads=seen.reads), moved)
        ]
