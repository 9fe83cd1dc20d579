"""Ops that need a statistic of a whole set of cells: those that differ only along some axes.

A norm's weight and bias are in its node's epilogue.
"""

from dataclasses import dataclass
from typing import Literal

from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, Operand, X, call
from convgen.ir.op import Op
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight


@dataclass(frozen=True)
class Reduction(Op):
    axes: tuple[int, ...]  # ascending, and never the batch

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def __str__(self) -> str:
        return (
            f"{self.kind} over {'axis' if len(self.axes) == 1 else 'axes'} {', '.join(map(str, self.axes))}"
        )


@dataclass(frozen=True)
class Collapse(Reduction):
    """Gives one value for each set."""

    keepdim: bool

    def output_shape(self, *inputs: Shape) -> Shape:
        axes = [(size, axis in self.axes) for axis, size in enumerate(inputs[0])]
        return tuple(1 if reduced else size for size, reduced in axes if self.keepdim or not reduced)


@dataclass(frozen=True)
class Mean(Collapse):
    pass


@dataclass(frozen=True)
class Sum(Collapse):
    """Of the cells, their magnitudes or their squares. From integers to integers, it works in int64."""

    reads_integers = True
    term: Literal["cell", "magnitude", "square"] = "cell"


@dataclass(frozen=True)
class Product(Collapse):
    """Of floats, only the result can overflow or underflow."""

    reads_integers = True


@dataclass(frozen=True)
class Maximum(Collapse):
    reads_integers = True


@dataclass(frozen=True)
class Minimum(Collapse):
    reads_integers = True


@dataclass(frozen=True)
class AnyTrue(Collapse):
    pass


@dataclass(frozen=True)
class AllTrue(Collapse):
    pass


@dataclass(frozen=True)
class LogSumExp(Collapse):
    pass


@dataclass(frozen=True)
class Variance(Collapse):
    correction: float  # is taken from the count of cells, before that divides


@dataclass(frozen=True)
class ArgExtreme(Collapse):
    """The index of the first NaN, or else of the first of the largest or smallest."""

    takes_epilogue = False
    reads_integers = True

    def output_dtype(self, asked: DType) -> DType:
        return asked if asked.is_integer else DType.INT32


@dataclass(frozen=True)
class Argmax(ArgExtreme):
    pass


@dataclass(frozen=True)
class Argmin(ArgExtreme):
    pass


@dataclass(frozen=True)
class Softmax(Reduction):
    pass


@dataclass(frozen=True)
class LogSoftmax(Reduction):
    pass


@dataclass(frozen=True)
class Cumsum(Reduction):
    """Along one axis. From integers to integers, it works in int64."""

    reads_integers = True


@dataclass(frozen=True)
class RmsNorm(Reduction):
    eps: float


@dataclass(frozen=True)
class LayerNorm(Reduction):
    eps: float


@dataclass(frozen=True)
class GroupNorm(Reduction):
    """Its axes are all but the batch, and each group of adjacent channels is a set of its own."""

    eps: float
    groups: int
    affine: bool  # its node's epilogue starts with a weight and a bias

    def moments(self, epilogue: Expr) -> "Moments":
        """Those of a node that has this epilogue."""
        operands = epilogue.trunk[2].leaves(Operand) if self.affine else []
        weights = (each.source for each in operands if isinstance(each.source, Weight))
        return Moments(self.axes, self.eps, self.groups, *weights)

    def __str__(self) -> str:
        return f"group_norm, {self.groups} groups"


@dataclass(frozen=True)
class Moments(Reduction):
    """A group norm as x * scale + shift: a sample's scale for each channel, and then its shift for each.

    Only a pass makes one. Where all of a set's cells are equal, its scale may be 0.
    """

    takes_epilogue = False
    eps: float
    groups: int
    weight: Weight | None = None  # both or neither, at the input's rank
    bias: Weight | None = None

    @property
    def norm(self) -> GroupNorm:
        return GroupNorm(self.axes, self.eps, self.groups, self.weight is not None)

    @property
    def affine(self) -> Expr:
        """With which the norm's epilogue starts."""
        if self.weight is None or self.bias is None:
            return X
        return call("add", call("mul", X, Operand(self.weight)), Operand(self.bias))

    def output_shape(self, *inputs: Shape) -> Shape:
        batch, channels, *sizes = inputs[0]
        return (batch, 2 * channels, *[1] * len(sizes))

    def __str__(self) -> str:
        return f"moments, {self.groups} groups"
