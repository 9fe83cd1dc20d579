"""Layers that multiply computed matrices."""

from dataclasses import replace
from math import inf

from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Finite, Flag
from convgen.ir.dtypes import DType
from convgen.ir.expr import X, call
from convgen.ir.graph import Node
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Constant
from convgen.ir.shapes import is_open


class MatmulLayer(Layer):
    arity = range(2, 3)
    casts_inputs = True

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:1]

    def build(self, scope: Scope) -> Node:
        _agree(scope, "mk", "kn")
        return scope.add(Matmul(scope.dtype), *scope.inputs)


class AttentionLayer(Layer):
    arity = range(3, 5)
    casts_inputs = True

    scale: Finite | None = None
    is_causal: Flag = False
    softcap: Finite | None = None

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:3]

    def operands(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:3]

    def build(self, scope: Scope) -> Node:
        if self.scale is None and is_open(scope.shape[-1]):
            raise BadKey("scale", "missing; the default would depend on a named size, so give a number")
        _agree(scope, "le", "se", "sv", "ls")
        scale = scope.shape[-1] ** -0.5 if self.scale is None else self.scale
        if self.softcap is None:
            scores = call("mul", X, scale)
        elif self.softcap > 0:
            scores = call("mul", call("tanh", call("mul", X, scale / self.softcap)), self.softcap)
        else:
            raise BadKey("softcap", "give a number above 0, or leave it out")
        masks = [_lined_up(scope, mask) for mask in scope.inputs[3:]]
        for mask in masks:
            if mask.dtype is DType.BOOL:
                scores = call("where", Attention.at(3), scores, -inf)
            elif mask.dtype.is_integer:
                raise BadKey(
                    "from", f"the mask is {mask.dtype}; cast it to bool, or to floats that are added"
                )
            else:
                scores = call("add", scores, Attention.at(3))
        return scope.add(Attention(scope.dtype, scores, self.is_causal), *scope.inputs[:3], *masks)


def _agree(scope: Scope, *matrices: str) -> None:
    """Holds calls to equal sizes in the stacks, and on the matrices' axes that share a letter."""
    first: dict[object, int] = {}
    for node, letters in zip(scope.inputs, matrices, strict=False):
        for axis, size in zip([*range(len(node.shape) - 2), *letters], node.shape, strict=False):
            if is_open(size):
                scope.agree(first.setdefault(axis, size), size, "multiplies matrices that must agree")


def _lined_up(scope: Scope, mask: Node) -> Node:
    """A constant lines up with the last axes, as in PyTorch."""
    missing = len(scope.shape) - len(mask.shape)
    if not isinstance(mask.op, Constant) or missing <= 0:
        return mask
    grown = replace(mask.op, value=mask.op.value.reshape(*[1] * missing, *mask.shape[1:]))
    return replace(scope, dtype=mask.dtype).add(grown, name=scope.helper_name("mask"))
