"""Reductions, and the norms that measure their own input."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from convgen.frontends.spec.doubles import add_double_sum
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Finite, Flag, Integer, Keyword, Length, OneOrMore, Positive
from convgen.ir import reductions
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.expr import Expr, Operand, X, call
from convgen.ir.graph import Node
from convgen.ir.op import Op
from convgen.ir.reductions import GroupNorm, LayerNorm, RmsNorm
from convgen.ir.shapes import is_open, show

_COLLAPSES: dict[str, type[reductions.Collapse]] = {
    "mean": reductions.Mean,
    "logsumexp": reductions.LogSumExp,
    "sum": reductions.Sum,
    "prod": reductions.Product,
    "max": reductions.Maximum,
    "min": reductions.Minimum,
    "any": reductions.AnyTrue,
    "all": reductions.AllTrue,
}


class _Collapse(Layer):
    axis: OneOrMore[Integer]
    keepdim: Flag = False

    def _axes(self, scope: Scope) -> tuple[int, ...]:
        return tuple(sorted(scope.axes("axis", self.axis)))


class CollapseLayer(_Collapse):
    @property
    def keeps_type(self) -> bool:
        return self.op in ("max", "min")

    @property
    def result_types(self) -> tuple[DType, ...]:
        return (*FLOATS, DType.FLOAT64) if self.op in ("mean", "logsumexp") else tuple(DType)

    def build(self, scope: Scope) -> Node:
        if self.keeps_type and scope.name not in scope.draft.wide:  # its input may have been widened for it
            scope = replace(scope, dtype=scope.draft.narrow.get(scope.name, scope.dtype))
        return _add(scope, _COLLAPSES[self.op](self._axes(scope), self.keepdim))


class TruthLayer(CollapseLayer):
    dtype: Keyword[DType] | None = DType.BOOL


class VectorNormLayer(_Collapse):
    ord: Literal[1, 2] = 2

    def build(self, scope: Scope) -> Node:
        op = reductions.Sum(self._axes(scope), self.keepdim, "magnitude" if self.ord == 1 else "square")
        return scope.add(op, scope.input, epilogue=X if self.ord == 1 else call("sqrt", X))


class VarianceLayer(_Collapse):
    correction: Annotated[Finite, Field(ge=0)] = 1.0

    def build(self, scope: Scope) -> Node:
        op = reductions.Variance(self._axes(scope), self.keepdim, self.correction)
        return scope.add(op, scope.input, epilogue=call("sqrt", X) if self.op == "std" else X)


class SoftmaxLayer(Layer):
    axis: Integer = 1

    def build(self, scope: Scope) -> Node:
        op = reductions.Softmax if self.op == "softmax" else reductions.LogSoftmax
        return scope.add(op((scope.axis("axis", self.axis),)), scope.input)


class CumsumLayer(Layer):
    axis: Integer

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)

    def build(self, scope: Scope) -> Node:
        return _add(scope, reductions.Cumsum((scope.axis("axis", self.axis),)))


class ArgExtremeLayer(Layer):
    axis: Integer = 1
    keepdim: Flag = False

    @property
    def result_types(self) -> tuple[DType, ...]:
        return DType.INT32, DType.INT64

    def build(self, scope: Scope) -> Node:
        op = reductions.Argmax if self.op == "argmax" else reductions.Argmin
        return scope.add(op((scope.axis("axis", self.axis),), self.keepdim), scope.input)


def _add(scope: Scope, op: Op) -> Node:
    if op.reads_integers and scope.dtype.is_integer and not scope.input.dtype.is_integer:
        raise BadKey("dtype", f"the input is {scope.input.dtype}; cast it, or the result, to {scope.dtype}")
    if scope.meets_doubles and isinstance(op, reductions.Sum | reductions.Mean | reductions.Cumsum):
        return add_double_sum(scope, op)
    return scope.add(op, scope.input)


class _Norm(Layer):
    eps: Annotated[Finite, Field(ge=0)] = 1e-5


class _AxesNorm(_Norm):
    normalized_shape: OneOrMore[Length] | None = None
    axis: OneOrMore[Integer] | None = None  # default: the last axes, as many as normalized_shape has
    elementwise_affine: Flag = True

    def _axes(self, scope: Scope) -> tuple[int, ...]:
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
        return axes


class RmsNormLayer(_AxesNorm):
    def build(self, scope: Scope) -> Node:
        axes = self._axes(scope)
        affine = _affine(scope, axes, bias=False) if self.elementwise_affine else X
        return scope.add(RmsNorm(axes, self.eps), scope.input, epilogue=affine)


class LayerNormLayer(_AxesNorm):
    bias: Flag = True

    def build(self, scope: Scope) -> Node:
        axes = self._axes(scope)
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
