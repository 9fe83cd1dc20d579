"""Ops that take a tensor apart into sliding windows, put it together again, or multiply its windows."""

from dataclasses import dataclass
from math import prod

from convgen.ir.op import Op
from convgen.ir.shapes import Shape
from convgen.ir.window import Window


@dataclass(frozen=True)
class Columns(Op):
    """Windows lie along the channels: tap t of channel c is at (c // run * taps + t) * run + c % run.

    PyTorch's order has runs of 1. A product is fastest when a run is a whole group of channels.
    """

    window: Window
    run: int


@dataclass(frozen=True)
class Unfold(Columns):
    """Cells in the padding are zeros."""

    def output_shape(self, *inputs: Shape) -> Shape:
        batch, channels, *sizes = inputs[0]
        return (batch, channels * self.window.taps, *self.window.positions(tuple(sizes)))

    def __str__(self) -> str:
        return f"{self.kind} {self.window}"


@dataclass(frozen=True)
class DeformedUnfold(Unfold):
    """Each tap moves by an offset, and blends the cells around it, of which those outside are zeros.

    It reads the cells, the offsets, and perhaps a mask that scales each tap. The mask's channels count
    through the groups and then the taps. The offsets have a channel for each axis in place of each of those.
    """

    offset_groups: int  # of adjacent channels


@dataclass(frozen=True)
class Fold(Columns):
    """Each cell is the sum of the taps that lie on it."""

    sizes: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], inputs[0][1] // self.window.taps, *self.sizes)

    def __str__(self) -> str:
        return f"fold {self.window}"


@dataclass(frozen=True)
class Correlation(Op):
    """A convolution whose second input has its filters: for each sample, or with one sample, for all.

    A sample's filters lie as the weight of a `Conv` does, or if it is `transposed`, of a `ConvTranspose`.
    """

    window: Window
    groups: int
    transposed: bool

    def output_shape(self, *inputs: Shape) -> Shape:
        (batch, _, *sizes), filters = inputs
        if self.transposed:
            return (batch, filters[2] * self.groups, *self.window.covered(tuple(sizes)))
        return (batch, filters[1], *self.window.positions(tuple(sizes)))

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(inputs[0] if self.transposed else output) * prod(inputs[1][2:])

    def __str__(self) -> str:
        return f"{'transposed ' * self.transposed}correlation {self.window}"
