"""A thread for each output. It takes every convolution, and is the one to read first."""

from collections.abc import Sequence

from convgen.ir.conv import Conv, ConvTranspose
from convgen.kernels.family import FixedFamily, Plan, Schedule, padding_helpers
from convgen.kernels.task import Task
from convgen.program import Packed

THREADS = 256


class Direct(FixedFamily[Conv | ConvTranspose]):
    name = "direct"
    ops = (Conv, ConvTranspose)
    purpose = "takes every layer"

    def plan(self, task: Task[Conv | ConvTranspose], schedule: Schedule) -> Sequence[Plan]:
        op = task.op
        # Packed as [tap][input channel of the group][output channel].
        grouped = op.weight.reshape(op.groups, -1, op.weight.shape[1], op.window.taps)
        axes = (3, 2, 0, 1) if isinstance(op, Conv) else (3, 1, 0, 2)
        weights = Packed(grouped.transpose(*axes), task.dtype)
        return [
            Plan(
                "direct",
                task,
                reads={"input": task.input, "weights": weights, **task.operands},
                writes={"output": task.output},
                grid=(task.rows * op.out_channels).tiles(THREADS),
                threads=THREADS,
                helpers=padding_helpers(op),
                values={"transposed": isinstance(op, ConvTranspose)},
            )
        ]
