"""Layers that work element by element."""

import keyword
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from convgen.frontends.spec.activations import expression
from convgen.frontends.spec.doubles import add_double_map, unrounded
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Flag, Length, Number, OneOrMore, Positive
from convgen.ir import expr
from convgen.ir.dtypes import WITHIN_FLOAT32, DType
from convgen.ir.expr import Call, Expr, Operand, Variable, X, call
from convgen.ir.graph import Node
from convgen.ir.integers import IntegerMap, on_integers
from convgen.ir.op import Constant, Elementwise
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, broadcast, show
from convgen.ir.weight import Weight


class _OfAnyType(Layer):
    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)


class _Arithmetic(_OfAnyType):
    wrap: Flag = False  # integers that pass their type's range keep their low bits, and do not saturate


class IdentityLayer(_Arithmetic):
    """Also a cast, and an activation that stands as a layer of its own."""

    @property
    def keeps_type(self) -> bool:
        return self.op == "identity"

    def build(self, scope: Scope) -> Node:
        if self.wrap:
            return add_elementwise(scope, X, {X: scope.input}, self.wrap)
        return scope.add(Elementwise(scope.shape), scope.input)


class ConstantLayer(_OfAnyType):
    arity = range(0, 1)

    shape: tuple[Length, ...] = ()
    value: Number | None = None

    def build(self, scope: Scope) -> Node:
        shape = tuple(scope.length("shape", size) for size in self.shape)
        if min(typical(shape), default=1) < 1:
            raise BadKey("shape", "use sizes from 1 up")
        batch = 1 if scope.draft.fixed_batch else scope.draft.batch
        if self.value is None:
            high = 100.0 if scope.dtype.is_integer else 1.5
            return scope.add(Constant(batch, scope.weight("value", shape, 0.5, high)))
        if shape == self.shape:
            return scope.add(Constant(batch, Weight.full(shape, self.value)))
        # No weight can have a named size, so one cell is spread out.
        cell = Constant(batch, Weight.full((1,) * len(shape), self.value))
        return scope.add(Elementwise((batch, *shape)), scope.add(cell, name=scope.helper_name("cell")))


class BinaryLayer(_Arithmetic):
    arity = range(2, 1000)

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return (_start(list(sources)),)

    def build(self, scope: Scope) -> Node:
        if self.op in ("sub", "div") and len(scope.inputs) > 2:
            raise BadKey("from", f"{self.op} takes two names")
        nodes = list(scope.inputs)
        if self.op in ("add", "mul"):
            nodes.insert(0, nodes.pop(nodes.index(_start(nodes))))
        variables = {Variable(str(place)): node for place, node in enumerate(nodes)}
        return add_elementwise(
            scope, reduce(partial(call, self.op), list[Expr](variables)), variables, self.wrap
        )


def _layers_named(written: object) -> object:
    return list(written.values()) if isinstance(written, Mapping) else written


class ElementwiseLayer(_Arithmetic):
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
        given = dict(zip(map(Variable, names), scope.inputs, strict=True))
        masks = [variable.name for variable, node in given.items() if node.dtype is DType.BOOL]
        formula = expression(self.expr, names, masks)
        used = {variable: node for variable, node in given.items() if variable in formula.uses}
        return add_elementwise(scope, formula, used or given, self.wrap)


class PReluLayer(Layer):
    num_parameters: Positive = 1

    def build(self, scope: Scope) -> Node:
        channels = scope.shape[scope.axis("from", 1)]
        if self.num_parameters not in (1, channels):
            raise BadKey("num_parameters", f"use 1, or the input's {channels} channels")
        slope = scope.weight("weight", (self.num_parameters,), 0.0, 0.5)
        per_channel = Operand(slope.reshape(1, -1, *[1] * (len(scope.shape) - 2)))
        return scope.add(Elementwise(scope.shape), scope.input, epilogue=call("prelu", X, per_channel))


def add_elementwise(
    scope: Scope, formula: Expr, variables: Mapping[Variable, Node], wrap: bool = False
) -> Node:
    nodes = list(variables.values())
    rank = max(len(node.shape) for node in nodes)
    shapes = [_shape_at_rank(node, rank) for node in nodes]
    listed = " and ".join(map(show, shapes))
    if any(len(shape) < rank for shape in shapes):
        raise BadKey("from", f"{listed} differ in rank; reshape the smaller")
    for sizes in zip(*shapes, strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(scope.agree(first, other, "combines tensors that must agree") is None for other in others):
            raise BadKey("from", f"{listed} do not broadcast; make each axis equal, or 1")
    shape = broadcast(*scope.draft.simplest(tuple(shapes)))
    start = _start(nodes)
    numbers = {v: _number(node) for v, node in variables.items() if node is not start and _is_number(node)}
    formula = formula.substitute(numbers)
    given = {v: node for v, node in variables.items() if v not in numbers}
    if DType.FLOAT64 in (scope.dtype, *(node.dtype for node in nodes)):
        given = {v: _at_rank(scope, unrounded(scope, node), rank) for v, node in given.items()}
        return add_double_map(scope, formula, given, shape)
    given = {v: _at_rank(scope, node, rank) if node.dtype.is_integer else node for v, node in given.items()}
    integers = {variable: node for variable, node in given.items() if node.dtype.is_integer}
    exact = (
        on_integers(formula, integers, truncated=scope.dtype is not DType.BOOL)
        if scope.dtype.is_integer and not _is_logic(formula, given)
        else None
    )
    if exact is not None and _spans(exact, integers, shape):
        return _add_integer_map(scope, exact, integers, wrap)
    formula = _with_exact_parts(scope, formula, integers)
    leaves = {variable: X if node is start else _operand(node, rank) for variable, node in given.items()}
    return scope.add(Elementwise(shape), start, epilogue=formula.substitute(leaves))


def _is_logic(formula: Expr, variables: Mapping[Variable, Node]) -> bool:
    """On bools, which is exact in float32, and so may fuse with its neighbours."""
    on_bools = all(node.dtype is DType.BOOL for node in variables.values())
    return (
        on_bools
        and bool(formula.calls)
        and all(each.function in ("and", "or", "not") for each in formula.calls)
    )


def _spans(formula: Expr, variables: Mapping[Variable, Node], shape: Shape) -> bool:
    spanned = broadcast(*(variables[each].shape for each in formula.leaves(Variable)))
    return [size == 1 for size in spanned] == [size == 1 for size in shape]


def _add_integer_map(scope: Scope, formula: Expr, variables: Mapping[Variable, Node], wrap: bool) -> Node:
    read = formula.leaves(Variable)
    by_place = formula.substitute({each: Variable(str(place)) for place, each in enumerate(read)})
    return scope.add(IntegerMap(by_place, wrap), *(variables[each] for each in read))


def _with_exact_parts(scope: Scope, formula: Expr, integers: Mapping[Variable, Node]) -> Expr:
    """`ids == 16777217` and `t - start` are worked out first, from integers that float32 would round.

    A product is left to float32, since it might pass int64.
    """
    wide = {variable for variable, node in integers.items() if node.dtype not in WITHIN_FLOAT32}
    if not wide:
        return formula
    exact: dict[Expr, Expr] = {
        part: whole
        for part in formula.calls
        if isinstance(whole := on_integers(part, integers), Call)
        and not wide.isdisjoint(whole.uses)
        and all(each.function not in ("mul", "prelu", "bitwise_left_shift") for each in whole.calls)
    }
    outermost = {formula, *(each for part in formula.calls if part not in exact for each in part.arguments)}

    def of_call(part: Call, arguments: list[Expr]) -> Expr:
        if part not in exact or part not in outermost:
            return call(part.function, *arguments)
        helper = replace(scope, name=scope.helper_name("integers"), dtype=DType.INT64)
        return Operand(_add_integer_map(helper, exact[part], integers, wrap=False).name)

    return formula.fold(lambda leaf: leaf, of_call)


def _start(nodes: list[Node]) -> Node:
    """The op's own input. It is a computed value, so that constants can ride along in float32."""
    return min(nodes, key=lambda node: (-len(node.shape), _is_constant(node)))


def _is_constant(node: Node) -> bool:
    return isinstance(node.op, Constant)


def _shape_at_rank(node: Node, rank: int) -> Shape:
    """A constant lines up with the last axes, as in PyTorch. Its batch stays first."""
    missing = rank - len(node.shape) if _is_constant(node) else 0
    return (node.shape[0], *[1] * missing, *node.shape[1:])


def _at_rank(scope: Scope, node: Node, rank: int) -> Node:
    """A constant that is read as a tensor of its own type needs the result's rank."""
    if not isinstance(node.op, Constant) or len(node.shape) == rank:
        return node
    lined_up = replace(node.op, value=node.op.value.reshape(*_shape_at_rank(node, rank)[1:]))
    return replace(scope, dtype=node.dtype).add(lined_up, name=scope.helper_name("constant"))


def _is_number(node: Node) -> bool:
    return isinstance(node.op, Constant) and node.op.value.step == "full"


def _number(node: Node) -> Expr:
    value = next(node.op.weights()).numbers[0]
    return expr.Number(float(node.dtype.store(value) if node.dtype.is_integer else value))


def _operand(node: Node, rank: int) -> Expr:
    if not isinstance(node.op, Constant) or node.dtype.is_integer:
        return Operand(node.name)
    return Operand(node.op.value.reshape(1, *_shape_at_rank(node, rank)[1:]))
