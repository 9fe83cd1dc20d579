"""The gradients of a convolution's parameters. Each is summed over the batch, so it has no batch axis."""

from dataclasses import dataclass
from math import prod

from convgen.ir.conv import PaddingMode
from convgen.ir.dtypes import DType
from convgen.ir.op import Op
from convgen.ir.shapes import Shape
from convgen.ir.window import Window


@dataclass(frozen=True)
class ConvWeightGrad(Op):
    """It reads a convolution's input, and its output's gradient: `dy`, a cell for each position."""

    mixes_channels = True
    sums_batch = True
    window: Window
    groups: int
    dtype: DType  # of its operands
    padding_mode: PaddingMode = "zeros"
    algorithm: str = "auto"

    def output_shape(self, *inputs: Shape) -> Shape:
        x, dy = inputs
        return (dy[1], x[1] // self.groups, *self.window.kernel)

    def operand_type(self, place: int) -> DType | None:
        return self.dtype

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(inputs[1]) * prod(output[1:])

    def __str__(self) -> str:
        mode = "" if self.padding_mode == "zeros" else f" ({self.padding_mode})"
        return f"conv_weight_grad {self.window}{mode}" + f", {self.groups} groups" * (self.groups > 1)


@dataclass(frozen=True)
class ConvBiasGrad(Op):
    """The sum of each channel."""

    sums_batch = True

    def output_shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][1],)
