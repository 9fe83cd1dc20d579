"""Layers that work element by element."""

from typing import cast

import numpy as np

from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Number, Positive
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.epilogue import Binary, Operator
from convgen.ir.graph import Node
from convgen.ir.op import Constant, Elementwise
from convgen.ir.shapes import Shape, show
from convgen.ir.weight import Weight


class IdentityLayer(Layer):
    """Also a cast, and an activation that stands as a layer of its own."""

    @property
    def keeps_type(self) -> bool:
        return self.op == "identity"

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType) if self.op in ("identity", "cast") else FLOATS

    def build(self, scope: Scope) -> Node:
        return scope.add(Elementwise(scope.shape), scope.input)


class ConstantLayer(Layer):
    arity = range(0, 1)

    shape: tuple[Positive, ...] = ()
    value: Number | None = None

    def build(self, scope: Scope) -> Node:
        if self.value is None:
            value = scope.weight("value", self.shape, 0.5, 1.5)
        else:
            value = Weight.full(self.shape, self.value)
        return scope.add(Constant(1 if scope.draft.fixed_batch else scope.draft.batch, value))


class BinaryLayer(Layer):
    arity = range(2, 1000)

    def build(self, scope: Scope) -> Node:
        operator = cast(Operator, self.op)
        if operator in ("sub", "div") and len(scope.inputs) > 2:
            raise BadKey("from", f"{operator} takes two names")
        rank = max(len(node.shape) for node in scope.inputs)
        shapes = [_shape_at_rank(node, rank) for node in scope.inputs]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise BadKey(
                "from", f"{' and '.join(map(show, shapes))} do not broadcast; make each axis equal, or 1"
            ) from None

        # The chain starts from a computed value, so that constants can ride along in float32.
        nodes = list(scope.inputs)
        start = min(nodes, key=lambda node: (len(node.shape) < rank, isinstance(node.op, Constant)))
        if len(start.shape) < rank or any(len(n.shape) < rank and not _is_constant(n) for n in nodes):
            raise BadKey("from", f"{' and '.join(map(show, shapes))} differ in rank; reshape the smaller")
        swapped = start is not nodes[0] and operator in ("sub", "div")
        nodes.remove(start)
        steps = tuple(Binary(operator, _operand(node, rank), swapped) for node in nodes)
        return scope.add(Elementwise(shape), start, epilogue=steps)


class PReluLayer(Layer):
    num_parameters: Positive = 1

    def build(self, scope: Scope) -> Node:
        channels = scope.shape[scope.axis("from", 1)]
        if self.num_parameters not in (1, channels):
            raise BadKey("num_parameters", f"use 1, or the input's {channels} channels")
        slope = scope.weight("weight", (self.num_parameters,), 0.0, 0.5)
        step = Binary("prelu", slope.reshape(1, -1, *[1] * (len(scope.shape) - 2)))
        return scope.add(Elementwise(scope.shape), scope.input, epilogue=(step,))


def _is_constant(node: Node) -> bool:
    return isinstance(node.op, Constant)


def _shape_at_rank(node: Node, rank: int) -> Shape:
    """A constant lines up with the last axes, as in PyTorch. Its batch stays first."""
    missing = rank - len(node.shape) if _is_constant(node) else 0
    return (node.shape[0], *[1] * missing, *node.shape[1:])


def _operand(node: Node, rank: int) -> str | Weight | float:
    if not isinstance(node.op, Constant):
        return node.name
    if node.op.value.step == "full":
        return float(node.op.value.numbers[0])
    return node.op.value.reshape(1, *_shape_at_rank(node, rank)[1:])
