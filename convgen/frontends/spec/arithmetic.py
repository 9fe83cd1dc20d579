"""Layers that work element by element."""

import keyword
from collections.abc import Mapping
from functools import partial, reduce
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from convgen.frontends.spec.activations import expression
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Number, OneOrMore, Positive
from convgen.ir import expr
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.expr import Expr, Operand, Variable, X, call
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
        if self.op in ("sub", "div") and len(scope.inputs) > 2:
            raise BadKey("from", f"{self.op} takes two names")
        nodes = list(scope.inputs)
        if self.op in ("add", "mul"):
            nodes.insert(0, nodes.pop(nodes.index(_start(nodes))))
        variables = {Variable(str(place)): node for place, node in enumerate(nodes)}
        return _add_elementwise(scope, reduce(partial(call, self.op), list[Expr](variables)), variables)


def _layers_named(written: object) -> object:
    return list(written.values()) if isinstance(written, Mapping) else written


class ElementwiseLayer(Layer):
    arity = range(1, 101)

    expr: str
    sources: Annotated[OneOrMore[str] | None, BeforeValidator(_layers_named)] = Field(None, alias="from")
    variables: Any = Field(None, alias="from")

    def build(self, scope: Scope) -> Node:
        names = list(self.variables) if isinstance(self.variables, Mapping) else [X.name]
        if len(names) < len(scope.inputs):
            raise BadKey("from", 'name the variables, as in from = { x = "conv1", a = "alpha" }')
        for name in map(str, names):
            if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
                raise BadKey("from", f"{name!r:.80} cannot be a variable; use a name such as a or gate_2")
        formula = expression(self.expr, names)
        given = dict(zip(map(Variable, names), scope.inputs, strict=True))
        used = {variable: node for variable, node in given.items() if variable in formula.uses}
        return _add_elementwise(scope, formula, used or given)


class PReluLayer(Layer):
    num_parameters: Positive = 1

    def build(self, scope: Scope) -> Node:
        channels = scope.shape[scope.axis("from", 1)]
        if self.num_parameters not in (1, channels):
            raise BadKey("num_parameters", f"use 1, or the input's {channels} channels")
        slope = scope.weight("weight", (self.num_parameters,), 0.0, 0.5)
        per_channel = Operand(slope.reshape(1, -1, *[1] * (len(scope.shape) - 2)))
        return scope.add(Elementwise(scope.shape), scope.input, epilogue=call("prelu", X, per_channel))


def _add_elementwise(scope: Scope, formula: Expr, variables: Mapping[Variable, Node]) -> Node:
    nodes = list(variables.values())
    rank = max(len(node.shape) for node in nodes)
    shapes = [_shape_at_rank(node, rank) for node in nodes]
    listed = " and ".join(map(show, shapes))
    if any(len(shape) < rank for shape in shapes):
        raise BadKey("from", f"{listed} differ in rank; reshape the smaller")
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise BadKey("from", f"{listed} do not broadcast; make each axis equal, or 1") from None
    start = _start(nodes)
    leaves = {variable: X if node is start else _operand(node, rank) for variable, node in variables.items()}
    return scope.add(Elementwise(shape), start, epilogue=formula.substitute(leaves))


def _start(nodes: list[Node]) -> Node:
    """The op's own input. It is a computed value, so that constants can ride along in float32."""
    return min(nodes, key=lambda node: (-len(node.shape), _is_constant(node)))


def _is_constant(node: Node) -> bool:
    return isinstance(node.op, Constant)


def _shape_at_rank(node: Node, rank: int) -> Shape:
    """A constant lines up with the last axes, as in PyTorch. Its batch stays first."""
    missing = rank - len(node.shape) if _is_constant(node) else 0
    return (node.shape[0], *[1] * missing, *node.shape[1:])


def _operand(node: Node, rank: int) -> Expr:
    if not isinstance(node.op, Constant):
        return Operand(node.name)
    if node.op.value.step == "full":
        return expr.Number(float(node.op.value.numbers[0]))
    return Operand(node.op.value.reshape(1, *_shape_at_rank(node, rank)[1:]))
