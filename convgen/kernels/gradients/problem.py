"""A weight's gradient, in the terms that its families share."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import Shape, common_factor, round_up
from convgen.ir.window import Window
from convgen.kernels.core.cost import occupancy
from convgen.kernels.core.sizes import MOST_REGISTERS, WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.traffic import taps_inside
from convgen.program.target import SCHEDULERS

GradientTask = Task[ConvWeightGrad]


@dataclass(frozen=True)
class Problem:
    task: GradientTask

    @property
    def x(self) -> Tensor:
        return self.task.inputs[0]

    @property
    def dy(self) -> Tensor:
        return self.task.inputs[1]

    @property
    def window(self) -> Window:
        return self.task.op.window

    @property
    def is_pointwise(self) -> bool:
        """Then x has a row for each of dy's."""
        return self.window.taps == max(self.window.stride) == 1 and not any(map(any, self.window.padding))

    @property
    def groups(self) -> int:
        return self.task.op.groups

    @property
    def inputs(self) -> int:
        """The channels of `x` in one group."""
        return self.x.channels // self.groups

    @property
    def outputs(self) -> int:
        """The channels of `dy` in one group."""
        return self.dy.channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == 1

    @property
    def positions(self) -> Shape:
        """At the typical sizes."""
        return self.task.typical.inputs[1].sizes

    @property
    def rows(self) -> int:
        """The terms of each sum, at the spec's batch and the typical sizes."""
        return self.task.batch * prod(self.positions)

    @cached_property
    def gathered_bytes(self) -> int:
        """Of `x`, if each tap reads it for itself. Padding is not read."""
        cells = taps_inside(self.window, self.task.typical.input.sizes, self.positions)
        return self.task.batch * cells * self.x.channels * self.task.dtype.bytes

    @property
    def dy_bytes(self) -> int:
        return self.rows * self.dy.channels * self.task.dtype.bytes

    @property
    def reads(self) -> dict[str, Tensor]:
        return {"input": self.x, "dy": self.dy}

    def piece(self, tensor: Tensor, channels: int) -> int:
        """The elements that one copy moves, if none may cross a multiple of so many channels."""
        return common_factor(tensor.width, channels)

    def blocks_per_sm(self, warps: int, shared_bytes: int, registers: int) -> int:
        """0 if one block does not fit. Each scheduler has its own quarter of the registers."""
        target = self.task.target
        if shared_bytes > target.shared_bytes or registers > MOST_REGISTERS:
            return 0
        threads = WARP * (warps if warps < 3 else round_up(warps, SCHEDULERS))
        return occupancy(target, threads, shared_bytes, round_up(registers, 8))


def divisors(number: int, most: int) -> list[int]:
    """The largest first."""
    return [each for each in range(min(number, most), 0, -1) if number % each == 0]
