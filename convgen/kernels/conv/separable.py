"""A depthwise layer and the 1x1 after it in one kernel. What lies between them stays on chip."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from convgen.ir.activations import ACTIVATIONS
from convgen.ir.conv import Conv
from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div, round_up
from convgen.ir.window import Window
from convgen.kernels.conv.row_walk import (
    DepthwiseSchedule,
    DepthwiseTile,
    cannot_walk,
    schedules_of,
    thread_layouts,
)
from convgen.kernels.core import cost
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import Family, OtherKind, Plan
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.work import instructions_of, per_task
from convgen.program.records import Packed

SIDE = 16  # a warp makes this many pixels by this many channels at a time, from this many channels a step
PIECE = 4  # the adjacent output channels that one lane holds
MOST_TAPS = 7 * 7


@dataclass(frozen=True)
class SeparableTile(DepthwiseTile):
    """A tile of all the channels, whose warps multiply each finished row by the 1x1's weights."""

    pointwise: Task[Conv]

    @property
    def skips_padding(self) -> bool:
        return False

    @property
    def hidden_pitch(self) -> int:
        """Bytes from one finished pixel to the next: an odd number of 16."""
        return self.channels * 2 + 16

    @property
    def projection(self) -> Packed:
        """As [16 outputs][16 inputs][lane]: each lane's operands for two mma, in one access.

        The outputs are dealt to the columns of the two so that a lane ends with four adjacent ones.
        """
        pointwise = self.pointwise.op
        matrix = pointwise.weight.reshape(pointwise.out_channels, -1)
        matrix = matrix.pad_to_multiple(0, SIDE).pad_to_multiple(1, SIDE)
        split = matrix.reshape(-1, 4, 2, 2, self.channels // SIDE, 2, 4, 2)
        return Packed(split.transpose(0, 4, 1, 3, 6, 2, 5, 7), self.pointwise.dtype)

    @property
    def projection_bytes(self) -> int:
        return round_up(self.pointwise.output.channels, SIDE) * self.channels * 2

    @property
    def shared_bytes(self) -> int:
        finished_rows = 2 * round_up(self.columns, SIDE) * self.hidden_pitch
        return super().shared_bytes + self.projection_bytes + finished_rows

    @cached_property
    def registers(self) -> int:
        """The product borrows the finished row's registers, and needs more where those are few."""
        borrowed = self.schedule.channels * self.schedule.columns
        return super().registers + round_up(max(8 * len(self.pointwise.operands) - borrowed, 0), 8)

    @property
    def zero_stays_finite(self) -> bool:
        """Through what lies between the two layers. One activation is known to keep it so."""
        return [
            call.function in ACTIVATIONS for call in self.layer.epilogue.calls[bool(self.layer.operands) :]
        ] in ([], [True])

    def setup_bytes(self) -> int:
        return super().setup_bytes() + self.projection_bytes

    def step_instructions(self) -> float:
        """A warp's mma wait for each other, or for shared memory when every warp has work."""
        jobs = (
            ceil_div(self.columns, SIDE)
            * ceil_div(self.pointwise.output.channels, SIDE)
            * WARP
            / self.threads
        )
        rounds = ceil(jobs)
        return super().step_instructions() + self.channels // SIDE * max(16 * rounds, 32 * jobs) + 80 * rounds


class SeparableFamily(Family[Conv, DepthwiseSchedule]):
    name = "separable"
    ops = (Conv,)
    fuses = "conv conv"
    purpose = "a depthwise layer hands its rows to the next 1x1 on chip"

    def declines(self, task: Task[Conv]) -> str | None:
        if not task.later or not task.is_chain or task.stored:
            return OtherKind("it takes two layers, with no other reader between them")
        pointwise = task.later[0].op
        if objection := cannot_walk(task.op):
            return objection
        if (
            pointwise.groups > 1
            or pointwise.window != Window.pointwise(2)
            or task.later[0].dtype != task.dtype
        ):
            return "no 1x1 follows it"
        if len(task.operands) > (task.op.bias is not None):
            return "another tensor is read between the two"
        if task.op.window.taps > MOST_TAPS:
            return "its filter is above 7x7"
        if task.dtype.bytes != 2 or not cost.on_tensor_cores(task):
            return "it needs float16, or bfloat16 on sm_80 and later"
        if pointwise.out_channels % PIECE:
            return f"its output channels come in {PIECE}s"
        fits = any(tile.blocks_per_sm for tile in _layouts(task))
        return None if fits else "a row and the weights do not fit on chip"

    def schedules(self, task: Task[Conv]) -> Sequence[DepthwiseSchedule]:
        return schedules_of(_layouts(task))

    def work(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Work]:
        tile = SeparableTile(_depthwise_part(task), schedule, *task.later)
        cells = schedule.rows * tile.columns * tile.channels
        multiply_adds = schedule.rows * round_up(tile.columns, SIDE) * tile.projection_bytes / 2
        projecting = Usage(
            mma_flops=2 * multiply_adds,
            instructions=cells * (2 + instructions_of(tile.layer.epilogue)) / WARP,
            shared_bytes=2 * cells + 4 * multiply_adds / SIDE,
        )
        return [tile.work(task, projecting)]

    def plan(self, task: Task[Conv], schedule: DepthwiseSchedule) -> Sequence[Plan]:
        tile = SeparableTile(_depthwise_part(task), schedule, *task.later)
        return [
            Plan(
                "conv/separable",
                task,
                reads={
                    "input": task.input,
                    "weights": tile.weights,
                    **tile.layer.operands,
                    "projection": tile.projection,
                    **tile.pointwise.operands,
                },
                writes=task.writes,
                grid=tile.grid,
                threads=tile.threads,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={"tile": tile},
            )
        ]


def _layouts(task: Task[Conv]) -> list[DepthwiseTile]:
    layer = _depthwise_part(task)
    channels = round_up(layer.input.channels, SIDE)
    return [
        SeparableTile(layer, schedule, *task.later)
        for schedule in thread_layouts(layer, {channels}, widest=4)
    ]


@per_task
def _depthwise_part(task: Task[Conv]) -> Task[Conv]:
    """Its bias is padded as its weights are, so every lane has one."""
    layer = task.stages[0]
    if task.op.bias is None:
        return layer
    packed = Packed(task.op.bias.pad_to_multiple(0, SIDE), DType.FLOAT32)
    padded = Tensor(packed, (task.batch, packed.recipe.size, *task.output.sizes), packed.dtype, (0, 1, 0, 0))
    (bias,) = layer.loads
    return replace(layer, epilogue=layer.epilogue.substitute({bias: replace(bias, tensor=padded)}))
