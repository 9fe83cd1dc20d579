"""A thread for each output. It takes every convolution, and is the one to read first."""

from collections.abc import Sequence

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import FixedFamily, OtherKind, Plan, Schedule
from convgen.kernels.core.plain import plain_weights
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.work import START_INSTRUCTIONS, finishing, memory_bytes
from convgen.kernels.core.zero_points import zero_points_of

THREADS = 256


class Direct(FixedFamily[Conv | ConvTranspose]):
    name = "direct"
    ops = (Conv, ConvTranspose)
    takes_large = True
    purpose = "takes every layer"
    eight_bits = True
    fuses = "elementwise conv(_transpose)?"

    def declines(self, task: Task[Conv | ConvTranspose]) -> str | None:
        return OtherKind("it takes one stage") if task.later else None

    def plan(self, task: Task[Conv | ConvTranspose], schedule: Schedule) -> Sequence[Plan]:
        return [
            Plan(
                "conv/direct",
                task,
                reads={
                    "input": task.input,
                    "weights": plain_weights(task),
                    **zero_points_of(task, "input", "weight"),
                    **task.reads,
                },
                writes={"output": task.output},
                grid=(task.rows * task.op.out_channels).tiles(THREADS),
                threads=THREADS,
            )
        ]

    def work(self, task: Task[Conv | ConvTranspose], schedule: Schedule) -> Sequence[Work]:
        """Each multiply-add waits for two loads, most of which L1 serves."""
        op, taps, warps = task.op, task.op.window.taps, THREADS // WARP
        tiles = ceil_div(task.batch * task.output.pixels * op.out_channels, THREADS)
        depth = task.multiply_adds / (tiles * THREADS)
        channels, pixels = min(op.out_channels, THREADS), ceil_div(THREADS, op.out_channels)
        # A block's pixels lie in one row, and share the cells under their windows.
        across = op.window.kernel[-1]
        under = taps // across * min(pixels * across, (pixels - 1) * op.window.stride[-1] + across)
        cells = (under * op.in_channels + op.weight.size) * channels / op.out_channels
        loop = Usage(
            instructions=warps * (6 * depth + 12 * taps + START_INSTRUCTIONS),
            shared_bytes=THREADS * depth * 2 * 4,
            l2_bytes=cells * task.dtype.bytes,
            round_trips=2 + taps * (1 + op.in_channels / op.groups / 4) / 2,
        )
        stretches = (loop, finishing(task, tiles, pixels, channels))
        return [Work(tiles, warps, occupancy(task.target, THREADS, 0, 32), memory_bytes(task), stretches)]
