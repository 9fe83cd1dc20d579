"""Copies of whole axes, or of their cells."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.ir.resampling import Repeat
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.ops.cellwise import cell_plan
from convgen.kernels.ops.resampling import in_boxes


class Repeating(FixedFamily[Repeat]):
    name = "repeat"
    ops = (Repeat,)
    purpose = "a block writes all the copies of what it reads"

    def plan(self, task: Task[Repeat], schedule: Schedule) -> Sequence[Plan]:
        """The copies get axes of their own, after the others. Those of the innermost stay in it."""
        op, sizes, inner = task.op, task.input.shape, task.output.innermost_axis
        split = [axis for axis, count in enumerate(op.counts) if count != 1 and axis != inner]
        counts = tuple(op.counts[axis] for axis in split)

        def with_copies(tensor: Tensor) -> Tensor:
            shape, strides = list(tensor.shape), list(tensor.strides)
            for axis, count in zip(split, counts, strict=True):
                step = strides[axis]
                shape[axis], strides[axis] = sizes[axis], step * count if op.interleaved else step
                strides.append(step if op.interleaved else step * sizes[axis])
            return replace(tensor, shape=(*shape, *counts), strides=tuple(strides))

        source = replace(task.input, shape=sizes + counts, strides=task.input.strides + (0,) * len(split))
        seen = replace(replace(task, inputs=()).mapped(with_copies), inputs=(source,))
        moved = [inner] if op.counts[inner] != 1 else []
        plan = cell_plan("repeat", seen, moved, exact=task.on_integers, moved=moved)
        return [in_boxes(plan, (*moved, *range(len(sizes), len(source.shape))))]
