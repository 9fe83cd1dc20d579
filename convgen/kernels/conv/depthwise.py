"""2D depthwise layers with small filters, on CUDA cores, at the speed of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.reductions import LayerNorm
from convgen.ir.shapes import ceil_div, round_up
from convgen.kernels.conv.row_walk import (
    DepthwiseSchedule,
    DepthwiseTile,
    cannot_walk,
    schedules_of,
    thread_layouts,
)
from convgen.kernels.core.cost import IDLE, Usage, Work
from convgen.kernels.core.family import Family, OtherKind, Plan
from convgen.kernels.core.sizes import SECTOR, WARP, even_share
from convgen.kernels.core.statistics import (
    STATISTICS,
    Statistics,
    Summary,
    cannot_summarise,
    moments_for,
    producer_of,
)
from convgen.kernels.core.task import Task
from convgen.kernels.core.work import instructions_of, per_task
from convgen.kernels.core.zero_points import zero_points_of

MOST_TAPS = 13 * 13  # a thread holds them all in registers
MOST_TURNS = 16  # of a lane over a pixel that it helps to normalise


@dataclass(frozen=True)
class PixelNorm:
    """A layer norm over the channels of each finished pixel, by a team of adjacent lanes."""

    stage: Task[Any]

    @property
    def width(self) -> int:
        return gcd(self.stage.input.channels, 4)

    @property
    def team(self) -> int:
        """Below a warp it takes an odd number of turns, so that adjacent teams meet in no bank."""
        return gcd(self.stage.input.channels // self.width, WARP)

    @property
    def turns(self) -> int:
        return self.stage.input.channels // (self.width * self.team)

    @property
    def summary(self) -> Summary:
        return moments_for(self.stage.dtype)


@dataclass(frozen=True)
class FusedTile(DepthwiseTile):
    """A tile of the first stage of a `whole` task, with what the kernel does before and after that."""

    whole: Task[Conv]

    @cached_property
    def statistics(self) -> Statistics | None:
        return Statistics.of_tiles(self.whole, self.y_tiles * self.x_tiles) if self.whole.later else None

    @property
    def norm(self) -> PixelNorm | None:
        return _norm_of(self.whole)

    @property
    def shared_bytes(self) -> int:
        """A norm has two finished rows behind the ring. Tallies take the ring's place in the end."""
        rows = 2 * self.columns * self.channels * self.layer.output.dtype.bytes if self.norm else 0
        return max(self.ring_bytes + rows, self.threads * self._tally_bytes)

    @cached_property
    def registers(self) -> int:
        prologue, norm = self.layer.prologue, self.norm
        before = self.piece * (1 + len(prologue.loads)) + 2 * self.copies if prologue else 0
        after = 8 + norm.width * (2 + len(norm.stage.operands)) if norm else self._tally_bytes // 2
        return super().registers + round_up(before + after, 8)

    def besides(self) -> Usage:
        """What a block does besides filtering, and finishing the last stage that it computes."""
        layer, rows, usage = self.layer, self.schedule.rows, IDLE
        if prologue := layer.prologue:
            read = (rows + self.open_rows - 1) * self.stage_bytes / layer.dtype.bytes
            each = instructions_of(prologue.expr) + 2 + (8 + 2 * len(prologue.loads)) / self.piece
            moved = 2 * layer.dtype.bytes + sum(load.tensor.dtype.bytes for load in prologue.loads)
            usage = Usage(instructions=read * each / WARP, shared_bytes=read * moved)
        if norm := self.norm:
            cells, merging = rows * self.columns * self.channels, norm.summary.instructions
            lane = norm.turns * norm.width * (merging + 4) + norm.team.bit_length() * (merging + 6) + 30
            instructions = rows * ceil_div(self.columns * norm.team, WARP) * lane
            instructions += cells * (instructions_of(layer.epilogue) + 2) // WARP
            moved = 3 * layer.output.dtype.bytes + 4 * len(norm.stage.operands)
            return usage.beside(Usage(instructions=instructions, shared_bytes=cells * moved))
        if self.statistics:
            return usage.beside(
                self.statistics.usage(rows * self.columns, self.channels, self.schedule.groups)
            )
        return usage

    @property
    def _tally_bytes(self) -> int:
        return self.statistics.tally_bytes(self.schedule.channels) if self.statistics else 0


class Depthwise(Family[Conv, DepthwiseSchedule]):
    name = "depthwise"
    ops = (Conv,)
    takes_large = True
    fuses = f"(elementwise )?conv( layer_norm|{STATISTICS})"
    purpose = "a small depthwise filter stays in registers while each input row passes once"
    eight_bits = True

    def declines(self, task: Task[Conv]) -> str | None:
        if objection := cannot_walk(task.op) or cannot_summarise(task):
            return objection
        if task.prologue and (task.input.dtype != task.dtype or task.input.channel_stride != 1):
            return "its prologue changes the type or the layout"
        if producer_of(task).later and not _norm_of(task):
            return OtherKind("what follows is no statistic, and no norm over the channels")
        if (norm := _norm_of(task)) and norm.turns > MOST_TURNS:
            return "its channels do not divide among the lanes of a norm"
        if task.op.window.taps > MOST_TAPS or not any(tile.blocks_per_sm for tile in _layouts(task)):
            return "its filter does not fit a thread's registers"
        return None

    def schedules(self, task: Task[Conv]) -> Sequence[DepthwiseSchedule]:
        return schedules_of(_layouts(task))

    def work(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Work]:
        tile = _tile(task, schedule)
        walk = tile.work(producer_of(task), tile.besides())
        if not tile.statistics:
            return [walk]
        return [replace(walk, memory_bytes=walk.memory_bytes + tile.statistics.bytes), tile.statistics.work]

    def plan(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Plan]:
        tile, own = _tile(task, schedule), producer_of(task)
        statistics, norm = tile.statistics, tile.norm
        walk = Plan(
            "conv/depthwise",
            task,
            reads={
                "input": task.input,
                "weights": tile.weights,
                **zero_points_of(task, "input"),
                **task.reads,
                **(norm.stage.operands if norm else {}),
            },
            writes={**own.writes, **(statistics.writes if statistics else {})},
            grid=tile.grid,
            threads=tile.threads,
            shared_bytes=tile.shared_bytes,
            blocks_per_sm=tile.blocks_per_sm,
            values={"tile": tile, "statistics": statistics, "norm": norm},
        )
        return [walk, statistics.plan] if statistics else [walk]


@per_task
def _norm_of(task: Task[Conv]) -> PixelNorm | None:
    stage = task.stages[-1]
    if not isinstance(stage.op, LayerNorm) or stage.op.axes != (1,) or stage.prologue or not task.is_chain:
        return None
    return PixelNorm(stage) if stage.input.shape == task.output.shape else None


@per_task
def _first_stage(task: Task[Conv]) -> Task[Conv]:
    return task.stages[0]


def _tile(task: Task[Conv], schedule: DepthwiseSchedule) -> FusedTile:
    return FusedTile(_first_stage(task), schedule, task)


def _layouts(task: Task[Conv]) -> list[DepthwiseTile]:
    """A tile has all the channels, as a norm needs, or an even share of them in whole sectors."""
    channels, sector = task.input.channels, SECTOR // task.dtype.bytes
    shares = (even_share(channels, most) for most in (32, 64, 128, 256, 512))
    tile_channels = {channels} if _norm_of(task) else {min(round_up(n, sector), channels) for n in shares}
    return [_tile(task, each) for each in thread_layouts(task, tile_channels, widest=gcd(channels, 4))]
