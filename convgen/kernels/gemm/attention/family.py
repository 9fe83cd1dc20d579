"""The plans of attention: one kernel, and a second that merges where blocks divide the keys."""

from collections.abc import Sequence
from typing import ClassVar

from convgen.ir.dtypes import DType
from convgen.ir.matmul import Attention
from convgen.kernels.core.cost import Usage, Work, on_tensor_cores
from convgen.kernels.core.family import Family, OtherKind, Plan
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch
from convgen.kernels.core.traffic import tensor_bytes
from convgen.kernels.gemm import panels
from convgen.kernels.gemm.attention.tiling import AttentionProblem, AttentionSchedule, AttentionTile, tilings

MERGING_THREADS = 128


class FusedAttention(Family[Attention, AttentionSchedule]):
    name = "attention"
    ops = (Attention,)
    purpose = "both products and the softmax in one pass over the keys, with the scores in registers"
    uses_tensor_cores: ClassVar[bool] = True

    def declines(self, task: Task[Attention]) -> str | None:
        suits = on_tensor_cores(task) or not self.uses_tensor_cores
        return None if suits else OtherKind("tensor cores cannot multiply its type")

    def schedules(self, task: Task[Attention]) -> Sequence[AttentionSchedule]:
        return list(tilings(AttentionProblem(task, self.uses_tensor_cores)))

    def plan(self, task: Task[Attention], schedule: AttentionSchedule) -> Sequence[Plan]:
        problem, seen = AttentionProblem(task, self.uses_tensor_cores), _by_query(task)
        tiled, scratch = AttentionTile(problem, schedule), _scratch(problem, schedule.splits)
        matrices = {"queries": tiled.queries.tensor, "keys": tiled.keys.tensor, "values": tiled.values.tensor}
        masks = {**problem.scoring.operands, **problem.gating.operands}
        attending = Plan(
            "gemm/attention/attention",
            seen,
            reads={**matrices, **masks, **({} if scratch else seen.operands)},
            writes=scratch or {"output": seen.output},
            grid=tiled.grid,
            threads=WARP * tiled.warps,
            shared_bytes=tiled.shared_bytes,
            blocks_per_sm=tiled.blocks_per_sm,
            values={"problem": problem, "tiling": schedule, "tiled": tiled},
        )
        return [attending, *_merging(problem, schedule.splits)]

    def work(self, task: Task[Attention], schedule: AttentionSchedule) -> Sequence[Work]:
        problem, splits = AttentionProblem(task, self.uses_tensor_cores), schedule.splits
        return [AttentionTile(problem, schedule).work(), *map(_merging_work, _merging(problem, splits))]


class PlainAttention(FusedAttention):
    name = "plain_attention"
    purpose = "attention in one pass over the keys, multiplied in float32"
    uses_tensor_cores, stands_in = False, True


def _by_query(task: Task[Attention]) -> Task[Attention]:
    return panels.with_columns_as_channels(task, -2 if task.op.transposed else -1)


def _scratch(problem: AttentionProblem, splits: int) -> dict[str, Scratch]:
    """For each query and split: its sums, and a summary of its softmax."""
    if splits == 1:
        return {}
    rows = _by_query(problem.task).output.pixels * splits
    return {
        "parts": Scratch("parts", DType.FLOAT32, rows * problem.columns),
        "summaries": Scratch("summaries", DType.FLOAT32, rows * problem.summary_width),
    }


def _merging(problem: AttentionProblem, splits: int) -> list[Plan]:
    if splits == 1:
        return []
    seen = _by_query(problem.task)
    return [
        Plan(
            "gemm/attention/merge_attention",
            seen,
            reads={**_scratch(problem, splits), **seen.operands},
            writes={"output": seen.output},
            grid=(seen.rows * (problem.columns // problem.width)).tiles(MERGING_THREADS),
            threads=MERGING_THREADS,
            values={"problem": problem, "splits": splits},
        )
    ]


def _merging_work(plan: Plan) -> Work:
    """A thread has four loads of 16 bytes in flight."""
    tiles, moved = plan.blocks(batch=plan.task.batch), tensor_bytes(plan)
    usage = Usage(l2_bytes=moved / tiles, round_trips=2 + moved / tiles / MERGING_THREADS / 64)
    return Work(tiles, MERGING_THREADS // WARP, 16, moved, (usage,))
