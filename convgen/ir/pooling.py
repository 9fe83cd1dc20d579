"""Ops that slide a window over each channel alone."""

from dataclasses import dataclass
from typing import Literal

from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.op import Op
from convgen.ir.shapes import Shape, ceil_div, larger, most, show, smaller
from convgen.ir.window import Window


@dataclass(frozen=True)
class Pool(Op):
    window: Window
    ceil_mode: bool  # keep a last window that overhangs the padding, unless it starts past the input

    def output_shape(self, *inputs: Shape) -> Shape:
        window, sizes = self.window, inputs[0][2:]
        positions = list(window.positions(sizes))
        for axis, (size, stride) in enumerate(zip(sizes, window.stride, strict=True)):
            if self.ceil_mode:
                last = ceil_div(size + sum(window.padding[axis]) - window.reach[axis], stride)
                positions[axis] = last + smaller(larger(size + window.before[axis] - last * stride, 0), 1)
        if min(map(most, positions)) < 1:
            raise SpecError(
                f"the window spans {show(window.reach)}, more than the padded input of {show(sizes)}; "
                "lower kernel_size or dilation, or raise padding"
            )
        return (*inputs[0][:2], *positions)

    def is_global(self, source: Shape) -> bool:
        """Whether one window covers the input, and nothing else."""
        window = self.window
        return window.kernel == window.reach == source[2:] and not any(map(any, window.padding))

    def __str__(self) -> str:
        return f"{self.kind} {self.window}" + (", ceil_mode" if self.ceil_mode else "")


@dataclass(frozen=True)
class MaxPool(Pool):
    pass


@dataclass(frozen=True)
class AvgPool(Pool):
    count_include_pad: bool


@dataclass(frozen=True)
class AdaptivePool(Op):
    """Output i of n folds the cells, of m, from floor(i * m / n) to before ceil((i + 1) * m / n)."""

    fold: Literal["avg", "max"]
    sizes: Shape
    is_long: bool  # those products need 64 bits

    def output_shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:2], *self.sizes)

    def __str__(self) -> str:
        return f"adaptive_{self.fold}_pool"


@dataclass(frozen=True)
class MaxTaps(Pool):
    """The number of the tap that holds each window's maximum: the last NaN, or else the first of the largest.

    It is -1 for a window that lies wholly in the padding.
    """

    takes_epilogue = False

    def output_dtype(self, asked: DType) -> DType:
        # Even bfloat16 counts exactly to 256, and taps in the values' own type cost no more memory than they.
        return asked if self.window.taps <= 256 else DType.FLOAT32


@dataclass(frozen=True)
class MaxUnpool(Op):
    """Puts its first input where its second, a MaxTaps, points. The last window to point at a cell wins."""

    window: Window
    sizes: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        values, taps = inputs
        if values != taps:
            raise SpecError(f"the input is {show(values)}, but the pool gave {show(taps)}; make them equal")
        return (*values[:2], *self.sizes)

    def __str__(self) -> str:
        return f"max_unpool {self.window}"
