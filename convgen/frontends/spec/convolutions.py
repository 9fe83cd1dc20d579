"""Layers with a matrix of weights, and batch norm."""

from dataclasses import replace
from math import prod, sqrt
from typing import Annotated

from pydantic import Field

from convgen.base import limits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.quantization import add_quantized_product
from convgen.frontends.spec.tables import BadKey, Finite, Flag, Keyword, Length, OneOrMore, Positive
from convgen.frontends.spec.windows import WrittenPadding, window_of
from convgen.ir.conv import BatchNorm, Conv, ConvTranspose, Linear, PaddingMode, Product
from convgen.ir.dtypes import DType
from convgen.ir.graph import Node
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, larger, show
from convgen.ir.weight import Weight
from convgen.ir.window import Padding, Window


class _Weighted(Layer):
    casts_inputs = True

    bias: Flag = True
    algorithm: Keyword[str] = "auto"
    weight_dtype: Keyword[DType] | None = None
    weight_zero_point: Flag | None = None

    def operands(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return () if self.weight_dtype else sources

    def _add(self, scope: Scope, op: Product) -> Node:
        if self.weight_dtype:
            return add_quantized_product(scope, op, self.weight_dtype, self.weight_zero_point)
        if self.weight_zero_point:
            raise BadKey("weight_zero_point", "only a weight of eight bits has one; add weight_dtype")
        return scope.add(op, scope.input)

    def _weights(
        self, scope: Scope, shape: Shape, outputs: int, terms: int, phases: int = 1
    ) -> tuple[Weight, Weight | None]:
        # Seeded weights of this size keep the variance from layer to layer.
        edge = sqrt(3 / max(typical(terms) / phases, 1))
        weight = scope.weight("weight", shape, -edge, edge, self.weight_dtype or "")
        return weight, scope.weight("bias", (outputs,), -0.5, 0.5) if self.bias else None


class Convolution(_Weighted):
    out_channels: Positive
    kernel_size: OneOrMore[Positive]
    in_channels: Positive | None = None
    stride: OneOrMore[Positive] = (1,)
    dilation: OneOrMore[Positive] = (1,)
    padding: WrittenPadding = (0,)
    groups: Positive = 1

    def _window(self, scope: Scope, transposed: bool) -> Window:
        window = filter_window(scope, self.kernel_size, self.stride, self.dilation, self.padding, transposed)
        channels = scope.shape[1]
        if self.in_channels not in (None, channels):
            raise BadKey("in_channels", f"the input has {channels} channels; write that, or leave it out")
        if channels % self.groups or self.out_channels % self.groups:
            raise BadKey(
                "groups",
                f"use a number that divides both {channels} input and {self.out_channels} output channels",
            )
        return window


class ConvLayer(Convolution):
    padding_mode: Keyword[PaddingMode] = "zeros"

    def build(self, scope: Scope) -> Node:
        window = self._window(scope, transposed=False)
        check_padding_fits(scope, self.padding_mode, window.padding, scope.shape[2:])
        shape = (self.out_channels, scope.shape[1] // self.groups, *window.kernel)
        weight, bias = self._weights(scope, shape, self.out_channels, prod(shape[1:]))
        mode = self.padding_mode if any(map(any, window.padding)) else "zeros"
        return self._add(scope, Conv(window, self.groups, weight, bias, mode, self.algorithm))


class ConvTransposeLayer(Convolution):
    output_padding: OneOrMore[Length] = (0,)

    def build(self, scope: Scope) -> Node:
        window = self._window(scope, transposed=True)
        if prod(window.stride) > limits.PHASES:
            raise BadKey("stride", f"{show(window.stride)} passes the limit of {limits.PHASES:,} phases")
        window = cropping(scope, window, self.padding, self.output_padding)
        shape = (scope.shape[1], self.out_channels // self.groups, *window.kernel)
        terms = shape[0] // self.groups * window.taps
        weight, bias = self._weights(scope, shape, self.out_channels, terms, prod(window.stride))
        op = ConvTranspose(window, self.groups, weight, bias, self.algorithm)
        return self._add(scope, op)


class LinearLayer(_Weighted):
    out_features: Positive
    in_features: Positive | None = None

    def build(self, scope: Scope) -> Node:
        features = scope.shape[scope.axis("from", -1)]
        if len(scope.shape) > 5:
            raise BadKey("from", f"the input is {show(scope.shape)}; reshape it to five axes or fewer")
        if self.in_features not in (None, features):
            raise BadKey("in_features", f"the input's last axis is {features}; write that, or flatten first")
        weight, bias = self._weights(scope, (self.out_features, features), self.out_features, features)
        return self._add(scope, Linear(weight, bias, self.algorithm))


class BatchNormLayer(Layer):
    eps: Annotated[Finite, Field(ge=0)] = 1e-5
    affine: Flag = True
    num_features: Positive | None = None

    def build(self, scope: Scope) -> Node:
        shape = (scope.shape[scope.axis("from", 1)],)
        if self.num_features not in (None, *shape):
            raise BadKey("num_features", f"the input has {shape[0]} channels; write that, or leave it out")
        op = BatchNorm(
            scope.weight("weight", shape, 0.5, 1.5) if self.affine else Weight.full(shape, 1.0),
            scope.weight("bias", shape, -0.5, 0.5) if self.affine else Weight.full(shape, 0.0),
            scope.weight("running_mean", shape, -0.5, 0.5),
            scope.weight("running_var", shape, 0.5, 1.5),
            self.eps,
        )
        return scope.add(op, scope.input)


def filter_window(
    scope: Scope, kernel: Shape, stride: Shape, dilation: Shape, padding: WrittenPadding, transposed: bool
) -> Window:
    window = window_of(scope, kernel, stride, dilation, padding, transposed)
    if window.taps > limits.KERNEL_TAPS:
        raise BadKey("kernel_size", f"{show(window.kernel)} passes the limit of {limits.KERNEL_TAPS:,} taps")
    return window


def cropping(
    scope: Scope, window: Window, padding: WrittenPadding, output_padding: tuple[int | str, ...]
) -> Window:
    """A transposed layer's window, whose padding takes in the output's."""
    extra = [
        scope.length("output_padding", each) for each in scope.per_axis("output_padding", output_padding)
    ]
    why = "has an output_padding"
    for more, *steps in zip(extra, window.stride, window.dilation, strict=True):
        if not (scope.require(more, ">=", 0, why) and scope.require(more, "<=", max(steps) - 1, why)):
            raise BadKey("output_padding", "keep it from 0, and below the stride or below the dilation")
    if any(extra) and padding in ("same", "causal"):
        raise BadKey("output_padding", f"{padding!r} already fixes the output's size; leave it out")
    crop = tuple((before, after - e) for (before, after), e in zip(window.padding, extra, strict=True))
    return replace(window, padding=crop)


def check_padding_fits(scope: Scope, mode: str, padding: Padding, sizes: Shape) -> None:
    """Reflected and circular padding can repeat an axis once, as in PyTorch."""
    for pair, size in zip(padding, sizes, strict=True):
        most = {"reflect": size - 1, "circular": size}.get(mode)
        if most is not None and not scope.require(larger(*pair), "<=", most, f"has {mode} padding"):
            raise BadKey("padding", f"{mode} padding of an axis of {size} can be {most} at most; lower it")
