"""Ops that lay their input out on another grid."""

from dataclasses import dataclass
from typing import Literal

from convgen.errors import SpecError
from convgen.ir.op import Op
from convgen.shapes import Shape, show
from convgen.window import Padding

PadMode = Literal["constant", "reflect", "replicate", "circular"]


@dataclass(frozen=True)
class AxisMap:
    """Output cell i lies at (i * step + start) / divisor in the input, clamped to its ends.

    Whole numbers keep it exact. A float32 scale picks the wrong cell at some sizes.
    """

    step: int
    start: int
    divisor: int


@dataclass(frozen=True)
class Upsample(Op):
    """`nearest` takes the cell at or before each position, and `linear` blends that cell with the next."""

    mode: Literal["nearest", "linear"]
    sizes: Shape
    maps: tuple[AxisMap, ...]

    def output_shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:2], *self.sizes)

    def __str__(self) -> str:
        return f"upsample {self.mode}"


@dataclass(frozen=True)
class Pad(Op):
    padding: Padding  # for every axis, the batch too, where it is zero; a negative amount crops
    mode: PadMode
    value: float = 0.0

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = tuple(size + sum(pair) for size, pair in zip(inputs[0], self.padding, strict=True))
        if min(shape) < 1:
            raise SpecError("the negative padding crops a whole axis away; crop less")
        return shape

    def __str__(self) -> str:
        return f"pad with {self.value:g}" if self.mode == "constant" else f"pad ({self.mode})"


@dataclass(frozen=True)
class PixelShuffle(Op):
    """Input channel (c * factor + i) * factor + j at (y, x) goes to c at (y * factor + i, x * factor + j)."""

    factor: int

    def output_shape(self, *inputs: Shape) -> Shape:
        if len(inputs[0]) != 4 or inputs[0][1] % self.factor**2:
            raise SpecError(
                f"key 'upscale_factor': the input is {show(inputs[0])}; it needs two spatial axes, and "
                f"channels that {self.factor**2} divides"
            )
        batch, channels, height, width = inputs[0]
        return (batch, channels // self.factor**2, height * self.factor, width * self.factor)

    def __str__(self) -> str:
        return f"pixel_shuffle by {self.factor}"
