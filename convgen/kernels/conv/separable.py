"""A depthwise layer and the 1x1 after it in one kernel. What lies between them stays on chip."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, hypot

from convgen.ir.activations import ACTIVATIONS
from convgen.ir.conv import Conv
from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, X, call
from convgen.ir.separable import Separable
from convgen.ir.shapes import Layout, Shape, ceil_div, round_up
from convgen.ir.size import BATCH
from convgen.kernels.conv.depthwise import SMALL_FILTER, best_tiles
from convgen.kernels.conv.row_walk import (
    DepthwiseSchedule,
    DepthwiseTile,
    cannot_walk,
    fastest,
    thread_layouts,
)
from convgen.kernels.core import cost
from convgen.kernels.core.family import Family, OpT, Plan
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed
from convgen.program.target import Target

SIDE = 16  # a warp makes this many pixels by this many channels at a time, from this many channels a step
PIECE = 4  # the adjacent output channels that one lane holds


@dataclass(frozen=True)
class SeparableTile(DepthwiseTile):
    """A tile of all the channels, whose warps multiply each finished row by the 1x1's weights."""

    whole: Task[Separable]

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
        pointwise = self.whole.op.pointwise
        matrix = pointwise.weight.reshape(pointwise.out_channels, -1)
        matrix = matrix.pad_to_multiple(0, SIDE).pad_to_multiple(1, SIDE)
        split = matrix.reshape(-1, 4, 2, 2, self.channels // SIDE, 2, 4, 2)
        return Packed(split.transpose(0, 4, 1, 3, 6, 2, 5, 7), self.whole.dtype)

    @property
    def projection_bytes(self) -> int:
        return round_up(self.whole.output.channels, SIDE) * self.channels * 2

    @property
    def shared_bytes(self) -> int:
        finished_rows = 2 * round_up(self.columns, SIDE) * self.hidden_pitch
        return super().shared_bytes + self.projection_bytes + finished_rows

    @cached_property
    def registers(self) -> int:
        """The product borrows the finished row's registers, and needs more where those are few."""
        borrowed = self.schedule.channels * self.schedule.columns
        return super().registers + round_up(max(8 * len(self.whole.operands) - borrowed, 0), 8)

    @property
    def zero_stays_finite(self) -> bool:
        """Through what lies between the two layers. One activation is known to keep it so."""
        return [call.function in ACTIVATIONS for call in self.whole.op.between.calls] in ([], [True])

    @property
    def least_us(self) -> float:
        return cost.memory_us(self.whole)

    def setup_bytes(self) -> int:
        return super().setup_bytes() + self.projection_bytes

    def step_instructions(self) -> float:
        """A warp's mma wait for each other, or for shared memory when every warp has work."""
        jobs = ceil_div(self.columns, SIDE) * ceil_div(self.whole.output.channels, SIDE) * WARP / self.threads
        rounds = ceil(jobs)
        return super().step_instructions() + self.channels // SIDE * max(16 * rounds, 32 * jobs) + 80 * rounds


class SeparableFamily(Family[Separable, DepthwiseSchedule]):
    name = "separable"
    ops = (Separable,)
    purpose = "a depthwise layer hands its rows to the next 1x1 on chip, which the cost model finds faster"

    def schedules(self, task: Task[Separable]) -> Sequence[DepthwiseSchedule]:
        return [tile.schedule for tile in fastest(_layouts(task))]

    def plan(self, task: Task[Separable], schedule: DepthwiseSchedule) -> Sequence[Plan]:
        tile = SeparableTile(_depthwise_part(task), schedule, task)
        return [
            Plan(
                "conv/separable",
                task,
                reads={
                    "input": task.input,
                    "weights": tile.weights,
                    **tile.layer.operands,
                    "projection": tile.projection,
                    **task.operands,
                },
                writes={"output": task.output},
                grid=tile.grid,
                threads=tile.threads,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={"tile": tile},
            )
        ]


def pays(op: Separable, shape: Shape, operands: int, dtype: DType, target: Target) -> bool:
    """Whether one kernel can take the pair, however its input lies, and is estimated to beat two.

    `shape` is the input's, and `operands` counts the tensors that the epilogue reads.
    """

    def task_of(part: OpT, shape: Shape, layout: Layout = Layout.CHANNELS_LAST) -> Task[OpT]:
        source, result = (
            Tensor.dense("", each, dtype, layout.order(len(shape)))
            for each in (shape, part.output_shape(shape))
        )
        epilogue: Expr = X
        for index in range(operands if part is op else 0):
            epilogue = call("add", epilogue, Load(str(index), result))
        return Task(part, (source,), result, epilogue, BATCH, target)

    fused = task_of(op, shape)
    if cannot_walk(op.depthwise) or op.depthwise.window.taps > SMALL_FILTER:
        return False
    if dtype.bytes != 2 or not cost.on_tensor_cores(fused) or op.pointwise.out_channels % PIECE:
        return False
    # An input that is copied an element at a time takes the most registers.
    if not any(tile.blocks_per_sm for tile in _layouts(task_of(op, shape, Layout.CHANNELS_FIRST))):
        return False

    depthwise = task_of(op.depthwise, shape)
    pointwise = task_of(op.pointwise, depthwise.output.shape)
    # The 1x1 is given the best that any kernel could do: its floor, and a load, a product and a store.
    pointwise_us = cost.LAUNCH_US + hypot(cost.floor_us(pointwise), 3 * cost.ROUND_TRIP_US)
    return fastest(_layouts(fused))[0].estimate_us < best_tiles(depthwise)[0].estimate_us + pointwise_us


def _layouts(task: Task[Separable]) -> list[DepthwiseTile]:
    layer = _depthwise_part(task)
    channels = round_up(layer.input.channels, SIDE)
    return [SeparableTile(layer, schedule, task) for schedule in thread_layouts(layer, {channels}, widest=4)]


def _depthwise_part(task: Task[Separable]) -> Task[Conv]:
    """Its output is never stored. Its bias is padded as its weights are, so every lane has one."""
    op = task.op.depthwise
    hidden = replace(task.output, shape=op.output_shape(task.input.shape))
    between = task.op.between
    if op.bias is not None:
        packed = Packed(op.bias.pad_to_multiple(0, SIDE), DType.FLOAT32)
        shape = (task.batch, packed.recipe.size, *hidden.sizes)
        bias = Load("inner_bias", Tensor(packed, shape, packed.dtype, (0, 1, 0, 0)))
        between = call("add", X, bias).then(between)
    return Task(op, task.inputs, hidden, between, task.samples, task.target)
