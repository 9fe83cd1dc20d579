"""Transposed depthwise layers with a stride, such as the input's gradient of a strided one."""

from collections.abc import Sequence
from itertools import product
from math import gcd, prod

from convgen.ir.conv import ConvTranspose
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import NOT_DEPTHWISE, FixedFamily, Plan, Schedule
from convgen.kernels.core.phases import merged_phase, merged_taps
from convgen.kernels.core.plain import plain_weights
from convgen.kernels.core.task import Task
from convgen.kernels.core.work import streaming

THREADS = 256
MOST_TAPS, MOST_SUMS = 64, 32  # every tap is written out, and every sum is a register


class DepthwiseTransposed(FixedFamily[ConvTranspose]):
    name = "depthwise_transposed"
    ops = (ConvTranspose,)
    purpose = "a thread writes one pixel of every phase, from the few input pixels that they share"

    def declines(self, task: Task[ConvTranspose]) -> str | None:
        op = task.op
        if not op.groups == op.in_channels == op.out_channels:
            return NOT_DEPTHWISE
        if op.window.taps > MOST_TAPS or prod(op.window.stride) > MOST_SUMS:
            return f"it takes up to {MOST_TAPS} taps and {MOST_SUMS} phases"
        return None

    def work(self, task: Task[ConvTranspose], schedule: Schedule) -> Sequence[Work]:
        """Each input pixel and each tap of the filter is loaded and widened once for all the phases."""
        (plan,), window = self.plan(task, schedule), task.op.window
        loads = (merged_phase(task).window.taps + window.taps) / prod(window.stride) / 2
        return [streaming(plan, loads=loads, registers=64)]

    def plan(self, task: Task[ConvTranspose], schedule: Schedule) -> Sequence[Plan]:
        merged, phases = merged_phase(task), list(product(*map(range, task.op.window.stride)))
        width = gcd(task.op.groups, task.dtype.lanes, 1 << (MOST_SUMS // len(phases)).bit_length() - 1)
        return [
            Plan(
                "conv/depthwise_transposed",
                task,
                reads={"input": task.input, "weights": plain_weights(task), **task.operands},
                writes={"output": task.output},
                grid=(task.samples * prod(merged.positions) * (task.op.groups // width)).tiles(THREADS),
                threads=THREADS,
                values={"merged": merged, "phases": phases, "taps": merged_taps(task), "width": width},
            )
        ]
