"""2D depthwise layers with small filters, on CUDA cores, at the speed of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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
from convgen.kernels.core.family import Family, OtherKind, Plan
from convgen.kernels.core.sizes import SECTOR, even_share
from convgen.kernels.core.statistics import STATISTICS, Statistics, cannot_summarise, producer_of
from convgen.kernels.core.task import Task

MOST_TAPS = 13 * 13  # a thread holds them all in registers


@dataclass(frozen=True)
class FusedTile(DepthwiseTile):
    """A tile of the first stage of a `whole` task, with what the kernel does for the others."""

    whole: Task[Conv]

    @cached_property
    def statistics(self) -> Statistics | None:
        return Statistics.of_tiles(self.whole, self.y_tiles * self.x_tiles)

    @property
    def tally_bytes(self) -> int:
        return self.statistics.tally_bytes(self.schedule.channels) if self.statistics else 0

    @property
    def shared_bytes(self) -> int:
        """In the end, tallies take the ring's place."""
        return max(self.ring_bytes, self.threads * self.tally_bytes)

    @cached_property
    def registers(self) -> int:
        return super().registers + round_up(self.tally_bytes // 2, 8)


class Depthwise(Family[Conv, DepthwiseSchedule]):
    name = "depthwise"
    ops = (Conv,)
    fuses = "conv" + STATISTICS
    purpose = "a small depthwise filter stays in registers while each input row passes once"

    def declines(self, task: Task[Conv]) -> str | None:
        if objection := cannot_walk(task.op) or cannot_summarise(task):
            return objection
        if producer_of(task).later:
            return OtherKind("what follows is no statistic of whole channels")
        if task.op.window.taps > MOST_TAPS or not any(tile.blocks_per_sm for tile in _layouts(task)):
            return "its filter does not fit a thread's registers"
        return None

    def schedules(self, task: Task[Conv]) -> Sequence[DepthwiseSchedule]:
        return schedules_of(_layouts(task))

    def work(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Work]:
        tile = _tile(task, schedule)
        if not (statistics := tile.statistics):
            return [tile.work(task)]
        walk = tile.work(
            tile.layer, statistics.usage(schedule.rows * tile.columns, tile.channels, schedule.groups)
        )
        return [replace(walk, memory_bytes=walk.memory_bytes + statistics.bytes), statistics.work]

    def plan(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Plan]:
        tile = _tile(task, schedule)
        statistics = tile.statistics
        return [
            Plan(
                "conv/depthwise",
                task,
                reads={"input": task.input, "weights": tile.weights, **task.operands},
                writes={**tile.layer.writes, **(statistics.writes if statistics else {})},
                grid=tile.grid,
                threads=tile.threads,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={"tile": tile, "statistics": statistics},
            ),
            *([statistics.plan] if statistics else []),
        ]


def _tile(task: Task[Conv], schedule: DepthwiseSchedule) -> FusedTile:
    return FusedTile(producer_of(task), schedule, task)


def _layouts(task: Task[Conv]) -> list[DepthwiseTile]:
    """A tile has all the channels, or an even share of them in whole sectors."""
    channels, sector = task.input.channels, SECTOR // task.dtype.bytes
    shares = (even_share(channels, most) for most in (32, 64, 128, 256, 512))
    tile_channels = {min(round_up(share, sector), channels) for share in shares}
    return [
        _tile(task, schedule) for schedule in thread_layouts(task, tile_channels, widest=gcd(channels, 4))
    ]
