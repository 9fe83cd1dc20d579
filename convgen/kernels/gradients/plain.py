"""A thread for each weight and split. It takes every weight's gradient, and is the one to read first."""

from collections.abc import Sequence
from math import prod

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.sizes import WARP
from convgen.kernels.gradients.parts import Parts, filling_splits
from convgen.kernels.gradients.problem import GradientTask, Problem

THREADS = 256
FEWEST_ROWS = 32  # for one split


class PlainWeightGrad(FixedFamily[ConvWeightGrad]):
    name = "wgrad_plain"
    ops = (ConvWeightGrad,)
    purpose = "takes every weight's gradient"
    stands_in = True

    def plan(self, task: GradientTask, schedule: Schedule) -> Sequence[Plan]:
        return _parts(task).plans("gradients/wgrad_plain", Problem(task).reads, THREADS)

    def work(self, task: GradientTask, schedule: Schedule) -> Sequence[Work]:
        parts, warps = _parts(task), THREADS // WARP
        rows, (filters, inputs, taps) = Problem(task).rows / parts.splits, parts.shape
        # L1 serves all but one read of each channel.
        filters = min(ceil_div(THREADS, inputs * taps), filters)
        channels = filters + min(ceil_div(filters * task.op.groups, parts.shape[0]) * inputs, THREADS)
        loop = Usage(
            instructions=warps * rows * 30,
            shared_bytes=THREADS * rows * 2 * 4,
            l2_bytes=rows * channels * task.dtype.bytes,
            round_trips=rows / 4,
        )
        return parts.work(warps, occupancy(task.target, THREADS, 0, 32), loop)


def _parts(task: GradientTask) -> Parts:
    tiles = {"tile": ceil_div(prod(task.output.shape), THREADS)}
    return Parts(task, tiles, filling_splits(task, tiles, 8, Problem(task).rows // FEWEST_ROWS))
