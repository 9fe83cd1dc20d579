"""The product of two computed matrices, as in attention."""

from dataclasses import dataclass
from math import prod

from convgen.errors import SpecError
from convgen.ir.op import Op
from convgen.ir.shapes import Shape, show


@dataclass(frozen=True)
class Matmul(Op):
    """Multiplies the last two axes. The others stack the matrices."""

    def output_shape(self, *inputs: Shape) -> Shape:
        left, right = inputs
        if len(left) < 3 or len(right) != len(left) or right[:-1] != (*left[:-2], left[-1]):
            raise SpecError(
                f"cannot multiply {show(left)} by {show(right)}; give [N, ..., m, k] and [N, ..., k, n]"
            )
        return (*left[:-1], right[-1])

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(output) * inputs[0][-1]
