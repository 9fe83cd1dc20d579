"""Ops that lay their input out on another grid."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from convgen.errors import SpecError
from convgen.ir.dtypes import Array
from convgen.ir.op import Op
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, broadcast, most, show
from convgen.ir.window import Padding

PadMode = Literal["constant", "reflect", "replicate", "circular"]
Interpolation = Literal["nearest", "linear", "cubic"]
Outside = Literal["zeros", "border", "reflection"]

# How many cells each filter reaches to either side of a position.
RADII = {"linear": 1, "cubic": 2}
CUBIC_COEFFICIENT = -0.75


@dataclass(frozen=True)
class AxisMap:
    """Output cell i lies at exactly (i * step + start) / divisor in the input."""

    step: int
    start: int
    divisor: int
    width: int  # a filter is stretched width / divisor times, which is more than once only to antialias

    @property
    def jump(self) -> Fraction:
        return Fraction(typical(self.step), typical(self.divisor))

    @property
    def keeps_cells(self) -> bool:
        return self.step == self.divisor == self.width and self.start == 0

    def cells(self, outputs: Array) -> Array:
        """At or before their positions, and not clamped."""
        return np.asarray((outputs * self.step + self.start) // self.divisor)


@dataclass(frozen=True)
class Ratio:
    """A float32 quotient of extents, for a kernel to work out."""

    dividend: int
    divisor: int = 1

    @property
    def value(self) -> float:
        return float(np.float32(self.dividend) / np.float32(self.divisor))


@dataclass(frozen=True)
class FloatStep:
    """One operation on a position, which rounds once. `fma` multiplies by `operand` and adds `addend`."""

    kind: Literal["add", "mul", "div", "fma"]
    operand: float | Ratio
    addend: float = 0.0

    @property
    def number(self) -> float:
        """Its operand, where no size is open."""
        return self.operand.value if isinstance(self.operand, Ratio) else self.operand


@dataclass(frozen=True)
class FloatMap:
    """Output cell i lies where the steps take the number i, in float32, clamped to the input's ends.

    It repeats a framework's own arithmetic, whose rounding picks a neighbouring cell at some sizes.
    """

    jump: Fraction  # between neighbouring outputs, but for that rounding
    steps: tuple[FloatStep, ...]
    up_past: float | None = None  # a position with a larger fractional part takes the next cell
    in_float64: bool = False  # then only the last step's result is rounded to float32

    def cells(self, outputs: Array) -> Array:
        """Not clamped."""
        position: Array = outputs.astype(np.float64 if self.in_float64 else np.float32)
        for step in self.steps:
            match step.kind:
                case "add":
                    position += step.number
                case "mul":
                    position *= step.number
                case "div":
                    position /= step.number
                case "fma":
                    position[...] = position.astype(np.float64) * step.number + step.addend
        cells, rest = np.divmod(position.astype(np.float32), 1)
        return np.asarray(cells if self.up_past is None else cells + (rest > self.up_past), np.float64)


@dataclass(frozen=True)
class Crop:
    """An output whose position lies outside the input, on any axis, is `fill`."""

    maps: tuple[AxisMap, ...]  # before any rounding
    fill: float


@dataclass(frozen=True)
class Upsample(Op):
    """`nearest` takes the cell at or before each position. The other modes blend along each axis in turn.

    Their taps are the cells c with -reach < c - position <= reach, where reach is the filter's stretched
    radius. There is no blending along an axis that keeps its cells, so no NaN comes of it.
    """

    mode: Interpolation
    sizes: Shape
    maps: tuple[AxisMap | FloatMap, ...]  # only `nearest` has the second kind
    is_long: bool = False  # its positions need 64 bits
    antialias: bool = False
    excludes_outside: bool = False  # or else a tap past an end reads the cell at that end
    coefficient: float = CUBIC_COEFFICIENT
    crop: Crop | None = None

    @property
    def clamps_positions(self) -> bool:
        """Then it moves each position into the input, and has no tap past the last cell."""
        return self.mode != "cubic" and not self.antialias

    @property
    def normalises(self) -> bool:
        """Whether it divides by the sum of its weights, which is otherwise 1."""
        return self.antialias or (self.excludes_outside and self.mode == "cubic")

    def output_shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:2], *self.sizes)

    def __str__(self) -> str:
        return f"upsample {self.mode}" + ", antialiased" * self.antialias


@dataclass(frozen=True)
class GridSample(Op):
    """Its first input at the points in its second, whose last axis has x, y and z, each from -1 to 1.

    A coordinate g lies at (g + 1) * scale - shift, with each step rounded to float32, as in the frameworks.
    """

    mode: Interpolation
    outside: Outside
    align_corners: bool

    def output_shape(self, *inputs: Shape) -> Shape:
        source, grid = inputs
        if len(grid) != len(source) or grid[-1] != len(source) - 2:
            raise SpecError(
                f"the grid is {show(grid)}; for an input of {show(source)}, it needs {len(source)} axes, "
                f"with {len(source) - 2} coordinates on the last"
            )
        if source[0] != grid[0] and 1 not in (source[0], grid[0]):
            raise SpecError(f"the grid has {grid[0]} samples, but the input has {source[0]}")
        return (*broadcast(source[:1], grid[:1]), source[1], *grid[1:-1])

    def __str__(self) -> str:
        return f"grid_sample {self.mode}, {self.outside}" + ", align_corners" * self.align_corners


@dataclass(frozen=True)
class Pad(Op):
    padding: Padding  # for every axis, the batch too, where it is zero; a negative amount crops
    mode: PadMode
    value: float = 0.0

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = tuple(size + sum(pair) for size, pair in zip(inputs[0], self.padding, strict=True))
        if min(map(most, shape)) < 1:
            raise SpecError("the negative padding crops a whole axis away; crop less")
        return shape

    def __str__(self) -> str:
        return f"pad with {self.value:g}" if self.mode == "constant" else f"pad ({self.mode})"


@dataclass(frozen=True)
class Repeat(Op):
    """Copies of each whole axis, or if they are `interleaved`, of each of its cells."""

    counts: Shape  # for every axis, the batch too, where it is 1
    interleaved: bool

    def output_shape(self, *inputs: Shape) -> Shape:
        return tuple(size * count for size, count in zip(inputs[0], self.counts, strict=True))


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
