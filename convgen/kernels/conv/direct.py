"""A thread for each output. It takes every convolution, and is the one to read first."""

from collections.abc import Sequence

from convgen.ir.conv import Conv, ConvTranspose
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.plain import plain_weights
from convgen.kernels.core.task import Task

THREADS = 256


class Direct(FixedFamily[Conv | ConvTranspose]):
    name = "direct"
    ops = (Conv, ConvTranspose)
    purpose = "takes every layer"

    def plan(self, task: Task[Conv | ConvTranspose], schedule: Schedule) -> Sequence[Plan]:
        return [
            Plan(
                "conv/direct",
                task,
                reads={"input": task.input, "weights": plain_weights(task), **task.operands},
                writes={"output": task.output},
                grid=(task.rows * task.op.out_channels).tiles(THREADS),
                threads=THREADS,
            )
        ]
