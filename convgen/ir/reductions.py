"""Ops that need a statistic of a whole set of cells: those that differ only along some axes.

A norm's weight and bias are in its node's epilogue.
"""

from dataclasses import dataclass

from convgen.ir.dtypes import DType
from convgen.ir.op import Op
from convgen.ir.shapes import Shape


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
class Argmax(Collapse):
    """The index of the first NaN, or else of the first of the largest."""

    takes_epilogue = False

    def output_dtype(self, asked: DType) -> DType:
        return asked if asked.is_integer else DType.INT32


@dataclass(frozen=True)
class Softmax(Reduction):
    pass


@dataclass(frozen=True)
class LayerNorm(Reduction):
    eps: float


@dataclass(frozen=True)
class GroupNorm(Reduction):
    """Its axes are all but the batch, and each group of adjacent channels is a set of its own."""

    eps: float
    groups: int

    def __str__(self) -> str:
        return f"group_norm, {self.groups} groups"
