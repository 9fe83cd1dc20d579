"""Ops that find indices, and ops that follow them.

A negative index counts from the end of its axis. One that is still out of range points at nothing.
"""

from dataclasses import dataclass
from typing import Literal

from convgen.ir.dtypes import DType
from convgen.ir.op import Op
from convgen.ir.pooling import MaxPool
from convgen.ir.shapes import Shape, broadcast, resized

Combination = Literal["replace", "add", "mul", "max", "min"]


@dataclass(frozen=True)
class Indexed(Op):
    """Its last inputs hold indices into its first, one for each of `axes`. All have one rank."""

    reads_integers = True
    axes: tuple[int, ...]

    def without_axes(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def __str__(self) -> str:
        return f"{self.kind} along {', '.join(f'axis {axis}' for axis in self.axes)}"


@dataclass(frozen=True)
class Gather(Indexed):
    """The cells at which the indices point, or zeros. The indices and the other axes broadcast."""

    def output_shape(self, *inputs: Shape) -> Shape:
        source, *indices = inputs
        return broadcast(self.without_axes(source), *indices)


@dataclass(frozen=True)
class Scatter(Indexed):
    """Its first input, combined in turn with the cells of its second, which lie along the first of `axes`."""

    combination: Combination

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


@dataclass(frozen=True)
class OneHot(Op):
    """Its input has one cell along the axis."""

    reads_integers = True
    axis: int
    classes: int

    def output_shape(self, *inputs: Shape) -> Shape:
        return resized(inputs[0], self.axis, self.classes)


@dataclass(frozen=True)
class GivesIndices(Op):
    takes_epilogue = False

    def output_dtype(self, asked: DType) -> DType:
        return asked if asked.is_integer else DType.INT32


@dataclass(frozen=True)
class Argsort(GivesIndices):
    """Of the first `count` cells in sorted order. A NaN is above all numbers, and equals keep their order."""

    reads_integers = True
    axis: int
    count: int
    descending: bool

    def output_shape(self, *inputs: Shape) -> Shape:
        return resized(inputs[0], self.axis, self.count)


@dataclass(frozen=True)
class MaxIndices(GivesIndices):
    """Where in its channel each of a pool's maxima lies, row by row. `MaxTaps` says which cell that is."""

    pool: MaxPool

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.pool.output_shape(*inputs)

    def __str__(self) -> str:
        return f"indices of {self.pool}"
