"""A norm's moments or a global mean, from the producer of their input. See docs/kernels/statistics.md.

Its kernel summarises each channel of each *part* of a sample, with templates/macros/statistics.j2.
One more launch merges the parts in a fixed order.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from convgen.ir.dtypes import DType
from convgen.ir.open_extents import typical
from convgen.ir.pooling import AvgPool
from convgen.ir.reductions import Mean, Moments
from convgen.ir.shapes import ceil_div, is_open
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.excitation import PRODUCTS, Excitation, cannot_excite
from convgen.kernels.core.family import OtherKind, Plan
from convgen.kernels.core.sizes import SECTOR, WARP, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch
from convgen.kernels.core.traffic import tensor_bytes
from convgen.kernels.core.work import START_INSTRUCTIONS, per_task
from convgen.program.records import Packed

# Ends a producer's `fuses`.
STATISTICS = f"( moments|( mean| avg_pool){PRODUCTS})?"

THREADS = 256
FEW_LOADS = 4  # that a thread has in flight
# The squares of these types' values can overflow a float32, so their norms take a longer summary.
WIDE_TYPES = (DType.BFLOAT16, DType.TFLOAT32, DType.FLOAT32, DType.INT64)


@dataclass(frozen=True)
class Summary:
    name: str  # of its struct in device/summaries.cuh.j2
    words: int
    instructions: int  # to merge two

    def tally_words(self, channels: int) -> int:
        """Of those of several channels, which share one count."""
        return channels if self.words == 1 else 1 + channels * (self.words - 1)


SUM, MOMENTS, WIDE_MOMENTS = Summary("Sum", 1, 1), Summary("Moments", 3, 5), Summary("WideMoments", 4, 12)


def moments_for(dtype: DType) -> Summary:
    return WIDE_MOMENTS if dtype in WIDE_TYPES else MOMENTS


def affine_weights(op: Moments) -> dict[str, Packed]:
    """What the `write_moments` macro reads."""
    weights = {"norm_weight": op.weight, "norm_bias": op.bias}
    return {name: Packed(each.reshape(-1), DType.FLOAT32) for name, each in weights.items() if each}


@per_task
def producer_of(task: Task[Any]) -> Task[Any]:
    """The stages before a statistic, which are the family's own. With none, the task itself."""
    own = next((index for index, stage in enumerate(task.later) if is_statistic(stage)), None)
    return task if own is None else replace(task, later=task.later[:own])


def is_statistic(stage: Task[Any]) -> bool:
    """Whether it summarises all the pixels of each sample."""
    match stage.op:
        case Mean(axes):
            return axes == tuple(range(2, len(stage.input.shape)))
        case AvgPool():
            return stage.op.is_global(stage.input.shape)
    return isinstance(stage.op, Moments)


def cannot_summarise(task: Task[Any]) -> str | None:
    """For `declines`. It says nothing of `producer_of(task)`, whose last stage need not be `stored`."""
    own = producer_of(task).stages
    if len(own) == len(task.stages):
        return None
    source, rest = own[-1].output, task.stages[len(own) :]
    links = [link for link in task.links if link.reader >= len(own)]
    chain = [(i, f"{stage.prefix}input", i - 1) for i, stage in enumerate(rest, len(own))]
    if links != chain or rest[0].input.shape != source.shape or any(stage.prologue for stage in rest):
        return OtherKind("the statistic is not of its output")
    if any(stage.in_eight_bits for stage in rest):
        return OtherKind("a product after the statistic is in eight bits")
    if (source.dtype.is_integer and not own[-1].in_eight_bits) or is_open(source.channels):
        return "statistics need a fixed number of channels of floats"
    return cannot_excite(_from_statistic(task))


@per_task
def _from_statistic(task: Task[Any]) -> Task[Any]:
    first, *products = task.later[len(producer_of(task).later) :]
    return replace(first, later=tuple(products))


@per_task
def _merges(task: Task[Any]) -> dict[tuple[int, int], Work]:
    """By parts and strip, which many schedules share."""
    return {}


@dataclass(frozen=True)
class Statistics:
    """How a fused task's pixels are cut into parts. Every part of every sample must be written, once."""

    task: Task[Any]
    parts: int  # of one sample, at most
    strip: int = 0  # if not 0, parts are cut at each multiple of so many rows, counted over the whole batch
    phases: int = 1  # equal shares of a sample's pixels, each with its own rows and strips

    @classmethod
    def of_tiles(cls, task: Task[Any], parts: int) -> "Statistics | None":
        """For tiles that each lie in one sample. None if the task has no statistic."""
        return cls(task, parts) if len(producer_of(task).later) < len(task.later) else None

    @classmethod
    def of_strips(cls, task: Task[Any], rows: int, phases: int = 1) -> "Statistics | None":
        """For tiles of so many rows of a matrix, which may span any number of samples."""
        pixels = producer_of(task).stages[-1].output.pixels // phases
        strips = ceil_div(pixels - 1, rows) + 1 if pixels % rows else pixels // rows
        whole = cls.of_tiles(task, strips * phases)
        return whole and replace(whole, strip=rows, phases=phases)

    @cached_property
    def stage(self) -> Task[Any]:
        """The statistic, with any products that follow it."""
        return _from_statistic(self.task)

    @property
    def rows(self) -> int:
        """Of one sample, in one phase."""
        return self.stage.input.pixels // self.phases

    @property
    def spans_samples(self) -> bool:
        return bool(self.strip and self.rows % self.strip)

    @property
    def summary(self) -> Summary:
        return moments_for(self.stage.input.dtype) if isinstance(self.stage.op, Moments) else SUM

    @property
    def writes(self) -> dict[str, Scratch]:
        """Of the producer's kernel, beside its own: summaries, as [sample][part][channel]."""
        words = self.parts * self.stage.input.channels * self.summary.words
        return {"partials": Scratch("partials", DType.FLOAT32, words)}

    @property
    def bytes(self) -> int:
        """That it adds to the producer's `Work.memory_bytes`."""
        return 4 * self.task.batch * typical(self.writes["partials"].elements_per_sample)

    def tally_bytes(self, width: int) -> int:
        """Of one thread's tally of so many channels, in registers or in shared memory."""
        return 4 * self.summary.tally_words(width)

    def usage(self, pixels: int, channels: int, sharers: int, parts: int = 1) -> Usage:
        """What a tile of so many `parts` adds to the producer's work. `sharers` threads have each channel."""
        summary, rounds = self.summary, min(sharers, WARP).bit_length() - 1
        merging = sharers * rounds * (summary.instructions + summary.words)
        laps = 1 + self.spans_samples * self.strip / typical(self.rows)
        return Usage(
            instructions=laps * channels * (pixels * (summary.instructions + 1) + merging) / WARP,
            l2_bytes=laps * parts * channels * summary.words * 4,
        )

    @property
    def plan(self) -> Plan:
        """The launch that follows the producer's."""
        if self.stage.later:
            return self._excitation.plan
        stage, team = self.stage, self._team
        teams = THREADS // team if team <= WARP else 1
        weights = affine_weights(stage.op) if isinstance(stage.op, Moments) else stage.operands
        return Plan(
            "ops/statistics/merge",
            stage,
            reads={**self.writes, **weights},
            writes=stage.writes,
            grid=(stage.samples * (stage.input.channels // self.members)).tiles(teams),
            threads=teams * team,
            values={"statistics": self, "team": team},
        )

    @property
    def work(self) -> Work:
        """Of that launch."""
        known, key = _merges(self.task), (self.parts, self.strip)
        if key not in known:
            known[key] = self._excitation.work if self.stage.later else self._merging
        return known[key]

    @property
    def _excitation(self) -> Excitation:
        return Excitation(
            self.stage, self.writes["partials"], self.parts, strip=self.strip, phases=self.phases
        )

    @property
    def _merging(self) -> Work:
        plan, summary = self.plan, self.summary
        blocks, warps = plan.blocks(batch=self.task.batch), plan.threads // WARP
        loads, memory = ceil_div(self.parts * self.members, self._team), tensor_bytes(plan)
        usage = Usage(
            instructions=warps * (2 * START_INSTRUCTIONS + (loads + 5) * (2 * summary.instructions + 6)),
            l2_bytes=memory / blocks,
            round_trips=1 + ceil_div(loads, FEW_LOADS),
        )
        together = occupancy(self.task.target, plan.threads, 0, 32)
        return Work(
            blocks, warps, together, memory, (usage,), run_bytes=max(4 * summary.words * self.members, SECTOR)
        )

    @property
    def members(self) -> int:
        """Adjacent channels whose summaries merge."""
        op = self.stage.op
        return self.stage.input.channels // op.groups if isinstance(op, Moments) else 1

    @property
    def _team(self) -> int:
        return min(power_of_two_above(ceil_div(typical(self.parts) * self.members, FEW_LOADS)), THREADS)
