"""A depthwise convolution and the pointwise one that follows it, as one op."""

from collections.abc import Iterator
from dataclasses import dataclass

from convgen.ir.conv import Conv
from convgen.ir.expr import Expr
from convgen.ir.op import Op
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight


@dataclass(frozen=True)
class Separable(Op):
    """Only a pass makes it. The value between the two is rounded, just as if it were stored."""

    mixes_channels = True
    reads_any_type = False
    depthwise: Conv
    between: Expr  # with no operands
    pointwise: Conv

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.pointwise.output_shape(self.depthwise.output_shape(*inputs))

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return self.depthwise.multiply_adds(self.depthwise.output_shape(*inputs)) + (
            self.pointwise.multiply_adds(output)
        )

    def output_bias(self, rank: int) -> Weight | None:
        return self.pointwise.output_bias(rank)

    def inner_epilogues(self) -> tuple[Expr, ...]:
        return (self.between,)

    def weights(self) -> Iterator[Weight]:
        yield from self.depthwise.weights()
        yield from self.pointwise.weights()

    def __str__(self) -> str:
        return ", then ".join(
            [str(self.depthwise), *(call.function for call in self.between.calls), "conv 1x1"]
        )
