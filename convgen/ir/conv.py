"""Ops that multiply by a matrix of weights, and batch norm, which folds into them."""

from dataclasses import dataclass, fields, replace
from math import prod
from typing import Literal

from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.op import Op
from convgen.ir.shapes import Shape, most, show
from convgen.ir.weight import Weight
from convgen.ir.window import Window

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


@dataclass(frozen=True, kw_only=True)
class _Product(Op):
    """In eight bits, its result is the sum of (x - its zero point) * (weight - its zero point).

    Padding adds nothing to that. A sum of integers is exact in int32, and is converted to float32 once.
    """

    reads_any_type = False
    weight_dtype: DType | None = None  # if it multiplies in eight bits
    input_zero_point: Weight | None = None  # [1]
    weight_zero_point: Weight | None = None  # [out channels]

    @property
    def in_eight_bits(self) -> bool:
        return self.weight_dtype is not None

    def along_channels(self, numbers: Weight, rank: int) -> Weight:
        """One number for each output channel, at the output's rank."""
        return numbers.reshape(1, -1, *[1] * (rank - 2))


@dataclass(frozen=True)
class Conv(_Product):
    mixes_channels = True
    window: Window
    groups: int
    weight: Weight  # [out channels, in channels / groups, *kernel]
    bias: Weight | None  # [out channels]
    padding_mode: PaddingMode = "zeros"
    algorithm: str = "auto"

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    def output_shape(self, *inputs: Shape) -> Shape:
        batch, _, *sizes = inputs[0]
        positions = self.window.positions(tuple(sizes))
        if min(map(most, positions)) < 1:
            raise SpecError(
                f"the kernel spans {show(self.window.reach)}, more than the padded input of "
                f"{show(tuple(sizes))}; lower kernel_size or dilation, or raise padding"
            )
        return (batch, self.out_channels, *positions)

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(output) * prod(self.weight.shape[1:])

    def output_bias(self, rank: int) -> Weight | None:
        return self.bias and self.along_channels(self.bias, rank)

    def __str__(self) -> str:
        mode = "" if self.padding_mode == "zeros" else f" ({self.padding_mode})"
        return f"conv {self.window}{mode}" + (f", {self.groups} groups" if self.groups > 1 else "")


@dataclass(frozen=True)
class ConvTranspose(_Product):
    """Input cell i adds to output cell i * stride + tap * dilation - padding before.

    The window's padding crops the result. It is negative where cells are added, so it covers
    output_padding too.
    """

    mixes_channels = True
    window: Window
    groups: int
    weight: Weight  # [in channels, out channels / groups, *kernel]
    bias: Weight | None
    algorithm: str = "auto"

    @property
    def in_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def out_channels(self) -> int:
        return self.weight.shape[1] * self.groups

    def as_conv(self, window: Window, weight: Weight) -> Conv:
        """A plain convolution that is like it in all else."""
        return replace(
            Conv(**{f.name: getattr(self, f.name) for f in fields(self)}), window=window, weight=weight
        )

    def output_shape(self, *inputs: Shape) -> Shape:
        batch, _, *sizes = inputs[0]
        grown = self.window.covered(tuple(sizes))
        if min(map(most, grown)) < 1:
            raise SpecError("the padding crops the whole output away; lower padding")
        return (batch, self.out_channels, *grown)

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(inputs[0]) * prod(self.weight.shape[1:])

    def output_bias(self, rank: int) -> Weight | None:
        return self.bias and self.along_channels(self.bias, rank)

    def __str__(self) -> str:
        return f"conv_transpose {self.window}" + (f", {self.groups} groups" if self.groups > 1 else "")


@dataclass(frozen=True)
class Linear(_Product):
    """Acts on the last axis, as in PyTorch."""

    weight: Weight  # [out features, in features]
    bias: Weight | None
    algorithm: str = "auto"

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    def as_conv(self, spatial_rank: int) -> Conv:
        """The pointwise convolution that does the same to axis 1."""
        window = Window.pointwise(spatial_rank)
        weight = self.weight.reshape(*self.weight.shape, *window.kernel)
        return Conv(window, 1, **{**{f.name: getattr(self, f.name) for f in fields(self)}, "weight": weight})

    def output_shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:-1], self.weight.shape[0])

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(output) * self.weight.shape[1]

    def output_bias(self, rank: int) -> Weight | None:
        return self.bias and self.along_channels(self.bias, rank)

    def along_channels(self, numbers: Weight, rank: int) -> Weight:
        return numbers.reshape(*[1] * (rank - 1), -1)


Product = Conv | ConvTranspose | Linear


@dataclass(frozen=True)
class BatchNorm(Op):
    weight: Weight
    bias: Weight
    mean: Weight
    variance: Weight
    eps: float

    @property
    def scale(self) -> Weight:
        return self.weight / (self.variance + Weight.full((1,), self.eps)).sqrt()

    @property
    def shift(self) -> Weight:
        return self.bias - self.mean * self.scale

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]
