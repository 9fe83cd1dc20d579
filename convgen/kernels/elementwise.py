"""A chain of elementwise steps in one pass over memory."""

from collections.abc import Sequence

from convgen.dtypes import DType
from convgen.ir.op import Elementwise
from convgen.kernels.family import FixedFamily, Plan, Schedule
from convgen.kernels.task import Task

THREADS = 256


class Map(FixedFamily[Elementwise]):
    name = "elementwise"
    ops = (Elementwise,)
    purpose = "reads and writes each element once"

    def plan(self, task: Task[Elementwise], schedule: Schedule) -> Sequence[Plan]:
        seen = task.with_channel_axis(task.output.innermost_axis)
        width = 1 if task.dtype is DType.INT32 else seen.output.width
        return [
            Plan(
                "elementwise",
                seen,
                reads={"input": seen.input, **seen.operands},
                writes={"output": seen.output},
                grid=(seen.rows * (seen.output.channels // width)).tiles(THREADS),
                threads=THREADS,
                values={"width": width},
            )
        ]
