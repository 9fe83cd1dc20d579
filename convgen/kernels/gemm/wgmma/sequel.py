"""A 1x1 layer after an eight-bit product, whose results are its left operand, straight from registers."""

from dataclasses import dataclass
from math import gcd
from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.shapes import ceil_div
from convgen.ir.weight import Weight
from convgen.kernels.core.fragments import is_pointwise
from convgen.kernels.core.task import Task
from convgen.kernels.core.zero_points import ZeroPoints

# Whole tiles, so that no NaN meets a packed zero, and few enough terms for the tensor cores to add up.
FLOAT8_INPUTS = (32, 64, 96, 128)


@dataclass(frozen=True)
class Sequel:
    """A tile has all of its inputs, and takes its outputs in *laps* of as many. Its weights stay on chip."""

    task: Task[Conv]

    @classmethod
    def of(cls, producer: Task[Any]) -> "Sequel | None":
        if not (producer.in_eight_bits and producer.later and producer.is_chain) or producer.stored:
            return None
        second = producer.later[0]
        alike = (second.dtype, second.weight_dtype) == (producer.dtype, producer.weight_dtype)
        follows = is_pointwise(second.op) and second.input.shape == producer.output.shape
        suits = second.dtype.is_integer or second.input.channels in FLOAT8_INPUTS
        return cls(second) if alike and follows and suits and not second.prologue else None

    @property
    def zero_points(self) -> ZeroPoints:
        return ZeroPoints(self.task)

    def laps(self, tile_channels: int) -> int:
        return ceil_div(self.task.op.out_channels, tile_channels)

    def depth(self, tile_channels: int) -> int:
        """Of a row of its weights in shared memory."""
        return gcd(tile_channels, 128)

    def weights(self, tile_channels: int) -> Weight:
        """Rows of `depth` input channels, by [lap][group of `depth`][output channel]."""
        op, depth = self.task.op, self.depth(tile_channels)
        matrix = op.weight.reshape(op.out_channels, -1)
        matrix = matrix.pad_to_multiple(0, tile_channels).pad_to_multiple(1, tile_channels)
        boxes = matrix.reshape(-1, tile_channels, tile_channels // depth, depth).transpose(0, 2, 1, 3)
        return boxes.reshape(-1, depth)
