"""2D depthwise layers with small filters, on CUDA cores, at the speed of memory."""

from collections.abc import Sequence
from math import gcd

from convgen.ir.conv import Conv
from convgen.ir.shapes import round_up
from convgen.kernels.conv.row_walk import (
    DepthwiseSchedule,
    DepthwiseTile,
    cannot_walk,
    schedules_of,
    thread_layouts,
)
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, Plan
from convgen.kernels.core.sizes import SECTOR, even_share
from convgen.kernels.core.task import Task

MOST_TAPS = 13 * 13  # a thread holds them all in registers


class Depthwise(Family[Conv, DepthwiseSchedule]):
    name = "depthwise"
    ops = (Conv,)
    purpose = "a small depthwise filter stays in registers while each input row passes once"

    def declines(self, task: Task[Conv]) -> str | None:
        if objection := cannot_walk(task.op):
            return objection
        if task.op.window.taps > MOST_TAPS or not any(tile.blocks_per_sm for tile in _layouts(task)):
            return "its filter does not fit a thread's registers"
        return None

    def schedules(self, task: Task[Conv]) -> Sequence[DepthwiseSchedule]:
        return schedules_of(_layouts(task))

    def work(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Work]:
        return [DepthwiseTile(task, schedule).work(task)]

    def plan(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Plan]:
        tile = DepthwiseTile(task, schedule)
        return [
            Plan(
                "conv/depthwise",
                task,
                reads={"input": task.input, "weights": tile.weights, **task.operands},
                writes={"output": task.output},
                grid=tile.grid,
                threads=tile.threads,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={"tile": tile},
            )
        ]


def _layouts(task: Task[Conv]) -> list[DepthwiseTile]:
    """A tile has all the channels, or an even share of them in whole sectors."""
    channels, sector = task.input.channels, SECTOR // task.dtype.bytes
    shares = (even_share(channels, most) for most in (32, 64, 128, 256, 512))
    tile_channels = {min(round_up(share, sector), channels) for share in shares}
    return [
        DepthwiseTile(task, schedule)
        for schedule in thread_layouts(task, tile_channels, widest=gcd(channels, 4))
    ]
