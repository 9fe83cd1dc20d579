"""Reductions, norms and global pools: a team of threads summarises each set of cells.

A small set takes one kernel. A large one is cut into parts for several blocks, a second kernel merges
their summaries, and for softmax and the norms a third applies the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, cast

from convgen.base import limits
from convgen.ir.dtypes import DType
from convgen.ir.open_extents import typical
from convgen.ir.pooling import AvgPool, MaxPool
from convgen.ir.reductions import Collapse, Cumsum, GroupNorm, Moments, Reduction
from convgen.ir.shapes import ceil_div, extent, is_open, round_up
from convgen.ir.size import Size
from convgen.kernels.core.axes import arranged, lengthened, outermost_first, split_axis
from convgen.kernels.core.cost import Work
from convgen.kernels.core.excitation import PRODUCTS, Excitation, cannot_excite
from convgen.kernels.core.family import Family, OtherKind, Parameter, Plan, Schedule
from convgen.kernels.core.sizes import WARP, even_share, power_of_two_above
from convgen.kernels.core.statistics import affine_weights, is_statistic
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.work import streaming
from convgen.kernels.ops.summaries import is_exact, summary_of

THREADS = 256
# Loads for each thread: enough to overlap their latency, and few enough to be cached for a second pass.
FEW_LOADS = 4
# The oracle's bound counts on no thread summing more than this in turn.
MOST_LOADS = 256
LINE_BYTES = 128
# Cells in one access. The summaries of 16 sets of bytes for each thread would not fit in shared memory.
MOST_WIDTH = 8

ReducingOp = Reduction | MaxPool | AvgPool


@dataclass(frozen=True)
class ReduceSchedule(Schedule):
    team: int  # threads of one block that share a set
    parts: int  # blocks that share a set


@dataclass(frozen=True)
class Sets:
    """A task as a matrix whose channels are adjacent in the input.

    If that axis is reduced, a set is some whole rows. If not, sets lie `side_by_side`: each is one channel
    of some rows, and a thread works on as many sets as one access holds.
    """

    seen: Task[Any]
    side_by_side: bool
    cells: int  # in one set
    group: int = 1  # adjacent sets whose summaries merge in the end

    @property
    def per_sample(self) -> int:
        return extent(prod(self.seen.input.shape[1:]) // self.cells)

    @property
    def width(self) -> int:
        return min(self.seen.input.width, MOST_WIDTH)

    @property
    def loads(self) -> int:
        """That one team makes."""
        return self.cells if self.side_by_side else self.cells // self.width

    @property
    def teams_per_sample(self) -> int:
        return self.per_sample // self.width if self.side_by_side else self.per_sample

    def teams_per_block(self, team: int) -> int:
        if self.side_by_side and team > 1:
            return min(THREADS // team, WARP)
        return THREADS // team if team <= WARP else 1


class Reduce(Family[ReducingOp, ReduceSchedule]):
    name = "reduce"
    ops = (Reduction, MaxPool, AvgPool)
    takes_large = True
    fuses = "(mean|avg_pool)" + PRODUCTS
    purpose = "a team of threads shares each set of cells"

    def declines(self, task: Task[ReducingOp]) -> str | None:
        if task.later:
            is_plain = is_statistic(task) and task.is_chain
            return cannot_excite(task) if is_plain else OtherKind("the products take no global mean")
        if isinstance(task.op, Cumsum):
            return OtherKind("each cell has a sum of its own")
        if not (isinstance(task.op, Reduction) or task.op.is_global(task.input.shape)):
            return "the window is not the whole input"
        if task.is_large and max(_sets_of(task).cells, _sets_of(task).per_sample) > limits.LAUNCH_ELEMENTS:
            return "it takes at most 2^30 sets, of as many cells"
        return None

    def schedules(self, task: Task[ReducingOp]) -> Sequence[ReduceSchedule]:
        sets = _sets_of(task)
        teams, loads, channels = typical(
            (task.batch * sets.teams_per_sample, sets.loads, sets.seen.input.channels)
        )
        full = task.target.sm_count * task.target.threads_per_sm // 2
        if sets.side_by_side:
            # Neighbouring teams must span a line, or every channel that there is.
            line = min(LINE_BYTES // (sets.width * task.dtype.bytes), channels // sets.width)
            largest = THREADS // min(power_of_two_above(line), WARP)
            # These teams merge through shared memory, so they grow only to fill the GPU or to stay cached.
            cached = ceil_div(loads, 4 * FEW_LOADS) if _applies(task.op) else 1
            wanted = max(min(ceil_div(full, teams), ceil_div(loads, FEW_LOADS)), cached)
        else:
            largest, wanted = THREADS, ceil_div(loads, FEW_LOADS)
        team = min(power_of_two_above(max(wanted, ceil_div(loads, MOST_LOADS))), largest)
        each = ceil_div(loads, team)
        # More launches pay only where the GPU would otherwise idle through a long loop.
        filling = min(2 * full // (teams * team), each // FEW_LOADS) if each > 8 * FEW_LOADS else 1
        return [ReduceSchedule(team, max(filling, ceil_div(each, MOST_LOADS)))]

    def plan(self, task: Task[ReducingOp], schedule: ReduceSchedule) -> Sequence[Plan]:
        sets = _sets_of(task)
        summary, words = summary_of(task)
        teams = sets.teams_per_block(schedule.team)
        result = "apply" if _applies(task.op) else "collapse"
        # As an open set grows, so does the number of blocks that share it, or else a lone block's loop.
        loads, blocks = ceil_div(sets.loads, schedule.team * schedule.parts), schedule.parts
        if is_open(loads) and blocks > 1:
            loads = round_up(typical(loads), FEW_LOADS)
            blocks = ceil_div(sets.loads, schedule.team * loads)
        burst = even_share(typical(loads), FEW_LOADS)
        values = {
            "sets": sets,
            "summary": summary,
            "exact": is_exact(task),
            "team": schedule.team,
            "parts": blocks,
            "loads": round_up(loads, burst) if result == "apply" else loads,
            "burst": burst,
            "most_loads": MOST_LOADS,
        }
        cells: dict[str, Parameter] = {"input": task.input}
        output: dict[str, Parameter] = {"output": task.output}
        operands = affine_weights(task.op) if isinstance(task.op, Moments) else task.operands
        parts = {"part": blocks} if blocks != 1 else {}  # blocks that share a set
        whole = Plan(
            "ops/reduce/reduce",
            task,
            reads={**cells, **operands},
            writes=output,
            grid=TileGrid(**parts, set_tile=(task.samples * sets.teams_per_sample).tiles(teams)),
            threads=teams * schedule.team,
            values={**values, "stages": ("summarise", result)},
        )
        if blocks == sets.group == 1 and not task.later:
            return [whole]

        merged_sets = sets.per_sample // sets.group
        partials = {"partials": Scratch("partials", DType.FLOAT32, sets.per_sample * blocks * words)}
        totals = {"totals": Scratch("totals", DType.FLOAT32, merged_sets * words)}
        first = replace(whole, reads=cells, writes=partials, values={**values, "stages": ("summarise",)})
        if task.later:
            return [first, _excitation(task, first).plan]
        merge = _merge(whole, task.samples * merged_sets, blocks * sets.group)
        if result == "collapse":
            return [first, replace(merge, reads={**partials, **operands})]
        last = replace(whole, reads={**totals, **whole.reads}, values={**values, "stages": ("apply",)})
        return [first, replace(merge, reads=partials, writes=totals), last]

    def work(self, task: Task[ReducingOp], schedule: ReduceSchedule) -> Sequence[Work]:
        """A thread waits for each burst of its loads, except in a merge, which has but one."""
        bursts = ceil_div(_sets_of(task).loads, schedule.team * schedule.parts * FEW_LOADS)
        plans = self.plan(task, schedule)
        if task.later:
            first = replace(plans[0], task=task.stages[0])
            return [streaming(first, round_trips=2 + bursts), _excitation(task, first).work]
        return [streaming(plan, round_trips=2 + bursts * ("input" in plan.reads)) for plan in plans]


def _excitation(task: Task[Any], first: Plan) -> Excitation:
    """From the sums that the `first` launch leaves."""
    partials = first.writes["partials"]
    assert isinstance(partials, Scratch)
    return Excitation(task, partials, extent(cast(int, first.values["parts"])), parts_are_adjacent=True)


def _merge(whole: Plan, sets: Size, partials: int) -> Plan:
    team = min(power_of_two_above(ceil_div(typical(partials), FEW_LOADS)), THREADS)
    teams = THREADS // team if team <= WARP else 1
    values = {**whole.values, "team": team, "partials": partials}
    return replace(
        whole, template="ops/reduce/merge_parts", grid=sets.tiles(teams), threads=teams * team, values=values
    )


def _applies(op: ReducingOp) -> bool:
    """Whether it gives a result for every cell, and not one for each set."""
    return isinstance(op, Reduction) and not isinstance(op, Collapse | Moments)


def _sets_of(task: Task[ReducingOp]) -> Sets:
    op, source = task.op, task.input
    reduced = set(op.axes if isinstance(op, Reduction) else range(2, len(source.shape)))
    if isinstance(op, Collapse) and not op.keepdim:
        task = replace(replace(task, inputs=()).mapped(lambda t: _restored(t, op.axes)), inputs=(source,))
    seen, group = task.mapped(lambda tensor: tensor.broadcast(source.shape)), 1
    if isinstance(op, GroupNorm | Moments):
        members = source.channels // op.groups
        has_short_runs = source.innermost_axis == 1 and members * task.dtype.bytes < LINE_BYTES
        if source.pixels != 1 and (has_short_runs or task.is_large):
            # If each channel is summarised first, whole lines are read, and no set is too large.
            reduced, group = reduced - {1}, members
        else:
            seen = seen.mapped(lambda tensor: split_axis(tensor, 1, members))
            reduced = {axis + 1 for axis in reduced}

    seen = seen.with_channel_axis(1)
    inner, kept = seen.input.innermost_axis, set(range(1, len(seen.input.shape))) - reduced
    cells = prod(seen.input.shape[axis] for axis in reduced)
    rows = [*outermost_first(seen.input, kept), *outermost_first(seen.input, reduced)]
    joined = lengthened(seen, inner, kept if inner in kept else reduced)
    return Sets(arranged(joined, inner, rows), inner in kept, cells, group)


def _restored(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """With the axes that the op dropped, each of one cell."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    for axis in axes:
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))
