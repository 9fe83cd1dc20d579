"""What can be done in float64: arithmetic, which is an op of its own, running sums, and moving cells."""

from dataclasses import dataclass
from math import copysign

from convgen.ir.expr import BITWISE, LOGARITHMS, Expr
from convgen.ir.indexing import Gather
from convgen.ir.op import Constant, Elementwise, Input, Op
from convgen.ir.reductions import Cumsum
from convgen.ir.resampling import Pad, Repeat, Upsample
from convgen.ir.shapes import Shape
from convgen.ir.views import Concat, View

# CUDA's library gives these within a few units in the last place. Every other step has one right result.
APPROXIMATE = (
    *("exp", "expm1", *LOGARITHMS, "erf", "erfc", "hypot"),
    *("asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# The library makes calls for the first four, which the emulator cannot follow.
MISSING = ("sin", "cos", "tan", "pow", *BITWISE)


@dataclass(frozen=True)
class DoubleMap(Op):
    """An expression of its inputs, which broadcast to `shape`. Its variables are their places: "0" and so on.

    It has only primitives. One that is `APPROXIMATE` comes last, and then the result is float64.
    A result of any narrower float is rounded to float32 first.
    """

    takes_epilogue = False
    expr: Expr
    shape: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape


def moves_bits(op: Op) -> bool:
    """With no epilogue, its kernel only moves cells and writes zeros. To it, a double is an int64."""
    if isinstance(op, Pad):
        return op.value == 0 and copysign(1, op.value) > 0
    if isinstance(op, Upsample):
        return op.mode == "nearest" and op.crop is None
    return isinstance(op, Elementwise | Gather | Repeat)


def takes_doubles(op: Op) -> bool:
    return moves_bits(op) or isinstance(op, Input | Constant | View | Concat | DoubleMap | Cumsum)
