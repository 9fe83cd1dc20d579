"""Layers that read or give float64."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from convgen.errors import SpecError
from convgen.frontends.spec.layer import Scope
from convgen.ir.doubles import APPROXIMATE, MISSING, DoubleMap
from convgen.ir.dtypes import DType
from convgen.ir.expr import Call, Expr, Variable, X, call
from convgen.ir.formulas import in_primitives
from convgen.ir.graph import Node
from convgen.ir.op import Constant
from convgen.ir.reductions import Collapse, Cumsum, Mean
from convgen.ir.shapes import Shape, broadcast, is_open
from convgen.ir.views import Reshape, Slice


def add_double_map(scope: Scope, formula: Expr, variables: Mapping[Variable, Node], shape: Shape) -> Node:
    """A function that is not exact ends a node, so that every other step can be held to the last bit."""
    whole, nodes = in_primitives(formula), dict(variables)
    if missing := [each.function for each in whole.calls if each.function in MISSING]:
        remedy = "; of an angle, take the remainder by 2 pi before that" * (missing[0] in MISSING[:3])
        raise SpecError(f"{missing[0]} is not supported in float64; cast its input to float32{remedy}")
    first = next(iter(variables))

    def add(part: Expr, helper: bool) -> Node:
        read = part.leaves(Variable) or [first]
        by_place = part.substitute({each: Variable(str(place)) for place, each in enumerate(read)})
        inputs = [nodes[each] for each in read]
        if not helper:
            return scope.add(DoubleMap(by_place, shape), *inputs)
        own = broadcast(*scope.draft.simplest(tuple(node.shape for node in inputs)))
        return _wide(scope).add(DoubleMap(by_place, own), *inputs, name=scope.helper_name("doubles"))

    def of_call(old: Call, arguments: list[Expr]) -> Expr:
        part = call(old.function, *arguments)
        if old.function not in APPROXIMATE or (old is whole and scope.dtype is DType.FLOAT64):
            return part
        node = add(part, helper=True)
        nodes[Variable(node.name)] = node
        return Variable(node.name)

    return add(whole.fold(lambda leaf: leaf, of_call), helper=False)


def add_double_sum(scope: Scope, op: Collapse | Cumsum) -> Node:
    """A sum, a mean or a cumulative sum. The first two take the last cell of the third, along each axis."""
    wide, count = _wide(scope), prod(scope.shape[axis] for axis in op.axes)
    x = wide.cast(scope.input)
    if isinstance(op, Cumsum) and scope.dtype is DType.FLOAT64:
        return scope.add(op, x)
    for axis in op.axes:
        x = wide.add(Cumsum((axis,)), x, name=scope.helper_name("cumsum"))
        if isinstance(op, Collapse):
            x = wide.add(Slice(axis, x.shape[axis] - 1, x.shape[axis]), x, name=scope.helper_name("last"))
    if (shape := op.output_shape(scope.shape)) != x.shape:
        x = wide.add(Reshape(shape), x, name=scope.helper_name("total"))
    if isinstance(op, Mean) and is_open(count):
        raise SpecError("a mean over a named size is not supported in float64; cast its input to float32")
    return add_double_map(scope, call("div", X, count) if isinstance(op, Mean) else X, {X: x}, shape)


def unrounded(scope: Scope, node: Node) -> Node:
    """A constant of floats keeps all its digits, as it rides in float32 beside narrower tensors."""
    if not isinstance(node.op, Constant) or node.dtype.is_integer or node.dtype is DType.FLOAT64:
        return node
    return _wide(scope).add(node.op, name=scope.helper_name("constant"))


def _wide(scope: Scope) -> Scope:
    return replace(scope, dtype=DType.FLOAT64)
