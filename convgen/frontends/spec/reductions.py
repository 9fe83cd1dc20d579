"""Means, softmax, argmax, and the norms that measure their own input."""

from typing import Annotated

from pydantic import Field

from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Finite, Flag, Integer, Length, OneOrMore, Positive
from convgen.ir.dtypes import WITHIN_FLOAT32, DType
from convgen.ir.expr import Expr, Operand, X, call
from convgen.ir.graph import Node
from convgen.ir.reductions import Argmax, GroupNorm, LayerNorm, Mean, Softmax
from convgen.ir.shapes import is_open, show


class MeanLayer(Layer):
    axis: OneOrMore[Integer]
    keepdim: Flag = False

    def build(self, scope: Scope) -> Node:
        return scope.add(Mean(tuple(sorted(scope.axes("axis", self.axis))), self.keepdim), scope.input)


class SoftmaxLayer(Layer):
    axis: Integer = 1

    def build(self, scope: Scope) -> Node:
        return scope.add(Softmax((scope.axis("axis", self.axis),)), scope.input)


class ArgmaxLayer(Layer):
    axis: Integer = 1
    keepdim: Flag = False

    @property
    def result_types(self) -> tuple[DType, ...]:
        return DType.INT32, DType.INT64

    def build(self, scope: Scope) -> Node:
        if scope.input.dtype not in WITHIN_FLOAT32:
            raise BadKey(
                "from", f"argmax compares in float32, which rounds {scope.input.dtype}; cast it first"
            )
        return scope.add(Argmax((scope.axis("axis", self.axis),), self.keepdim), scope.input)


class _Norm(Layer):
    eps: Annotated[Finite, Field(ge=0)] = 1e-5


class LayerNormLayer(_Norm):
    normalized_shape: OneOrMore[Length] | None = None
    axis: OneOrMore[Integer] | None = None  # default: the last axes, as many as normalized_shape has
    elementwise_affine: Flag = True
    bias: Flag = True

    def build(self, scope: Scope) -> Node:
        if self.axis is not None:
            axes = tuple(sorted(scope.axes("axis", self.axis)))
        elif self.normalized_shape:
            axes = tuple(range(1, len(scope.shape)))[-len(self.normalized_shape) :]
        else:
            raise BadKey("normalized_shape", "missing; add it, or axis = 1 to normalise over the channels")
        stated = [scope.length("normalized_shape", size) for size in self.normalized_shape or ()]
        if self.normalized_shape is not None and stated != [scope.shape[axis] for axis in axes]:
            raise BadKey(
                "normalized_shape",
                f"the input is {show(scope.shape)}; give its last sizes, or name other axes in axis",
            )
        affine = _affine(scope, axes, self.bias) if self.elementwise_affine else X
        return scope.add(LayerNorm(axes, self.eps), scope.input, epilogue=affine)


class _ChannelNorm(_Norm):
    affine: Flag

    def _channels(self, scope: Scope, key: str, stated: int | None) -> int:
        channels = scope.shape[scope.axis("from", 1)]
        if is_open(channels):
            raise BadKey("from", f"its channels are {channels}, but this norm needs a fixed number of them")
        if stated not in (None, channels):
            raise BadKey(key, f"the input has {channels} channels; write that, or leave it out")
        return channels

    def _add(self, scope: Scope, groups: int) -> Node:
        op = GroupNorm(tuple(range(1, len(scope.shape))), self.eps, groups, self.affine)
        return scope.add(op, scope.input, epilogue=_affine(scope, (1,), bias=True) if self.affine else X)


class GroupNormLayer(_ChannelNorm):
    num_groups: Positive
    num_channels: Positive | None = None
    affine: Flag = True

    def build(self, scope: Scope) -> Node:
        channels = self._channels(scope, "num_channels", self.num_channels)
        if channels % self.num_groups:
            raise BadKey("num_groups", f"use a number that divides the input's {channels} channels")
        return self._add(scope, self.num_groups)


class InstanceNormLayer(_ChannelNorm):
    num_features: Positive | None = None
    affine: Flag = False

    def build(self, scope: Scope) -> Node:
        return self._add(scope, self._channels(scope, "num_features", self.num_features))


def _affine(scope: Scope, axes: tuple[int, ...], bias: bool) -> Expr:
    stored = tuple(scope.shape[axis] for axis in axes)
    spread = [size if axis in axes else 1 for axis, size in enumerate(scope.shape)]
    scaled = call("mul", X, Operand(scope.weight("weight", stored, 0.5, 1.5).reshape(*spread)))
    if not bias:
        return scaled
    return call("add", scaled, Operand(scope.weight("bias", stored, -0.5, 0.5).reshape(*spread)))
