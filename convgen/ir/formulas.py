"""Text to `Expr`. Python's parser finds its structure, and nothing in it is ever run."""

import ast
import difflib
import functools
import re
import warnings
from collections.abc import Collection, Mapping
from itertools import pairwise
from math import inf, isfinite
from typing import NoReturn

import numpy as np

from convgen.base import limits
from convgen.errors import SpecError
from convgen.ir.activations import ACTIVATIONS
from convgen.ir.expr import (
    BITWISE,
    CONDITIONS,
    DIVISIONS,
    OF_PASSES,
    PRIMITIVES,
    Call,
    Expr,
    Number,
    Variable,
    X,
    call,
)

_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.USub: "neg"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{
        ast.BitAnd: "and",
        ast.BitOr: "or",
        ast.Invert: "not",
        ast.FloorDiv: "floor_divide",
        ast.Mod: "remainder",
    },
}
# Comparisons under a name.
_TESTS = {
    "isnan": call("ne", X, X),
    "isinf": call("eq", call("abs", X), inf),
    "isfinite": call("lt", call("abs", X), inf),
}
_UNNAMED = {*_OPERATORS.values(), *OF_PASSES} - {*DIVISIONS, "pow"}
FUNCTIONS = tuple(name for name in {**PRIMITIVES, **_TESTS, **ACTIVATIONS} if name not in _UNNAMED)

_ON_NUMBERS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"floor_divide": np.floor_divide, "remainder": np.remainder},
}
_REMEDIES = {
    ast.BoolOp: "write & or |, with each comparison in parentheses",
    ast.IfExp: "write where(condition, a, b)",
    ast.Not: "write ~",
    ast.BitXor: "write ** for a power",
    ast.LShift: "write bitwise_left_shift(a, b)",
    ast.RShift: "write bitwise_right_shift(a, b)",
    ast.Attribute: "call a function by its name alone",
}
_GRAMMAR = "use numbers, variables, + - * / // % **, comparisons, & | ~ and calls"
_LARGEST = float(np.finfo(np.float32).max)
# Whole powers up to this are products, which are faster and closer than powf.
_MOST_FACTORS = 8


def parse_expr(text: str, variables: Collection[str], masks: Collection[str] = ()) -> Expr:
    """`masks` are the variables that hold bools."""
    return _Parser(text, variables, masks).result()


def parameters_of(function: str) -> tuple[str, ...]:
    if function in _TESTS:
        return (X.name,)
    return PRIMITIVES.get(function) or ("x", *ACTIVATIONS[function][1])


def applied(function: str, *arguments: Expr | float) -> Expr:
    """A call. An activation that only fixes another's parameters, as relu6 does, is a call of that one."""
    made = call(function, *arguments)
    if function in _TESTS:
        return made.arguments[0].then(_TESTS[function])
    if function not in PRIMITIVES and [c.function in ACTIVATIONS for c in _formula(function).calls] == [True]:
        return defined(made)
    return made


def defined(activation: Call) -> Expr:
    """Its formula, with its arguments in it."""
    variables = map(Variable, parameters_of(activation.function))
    return _formula(activation.function).substitute(dict(zip(variables, activation.arguments, strict=True)))


@functools.lru_cache(64)  # a cost model asks again for each schedule
def in_primitives(expr: Expr, kept: tuple[str, ...] = ()) -> Expr:
    """With each activation as its formula, but for those that are `kept`."""

    def expanded(old: Call, arguments: list[Expr]) -> Expr:
        if old.function in PRIMITIVES or old.function in kept:
            return call(old.function, *arguments)
        variables = map(Variable, parameters_of(old.function))
        return in_primitives(_formula(old.function), kept).substitute(
            dict(zip(variables, arguments, strict=True))
        )

    return expr.fold(lambda leaf: leaf, expanded)


def keeps_nan(expr: Expr) -> bool:
    """Whether it surely gives NaN where x is NaN."""
    nans: set[Expr] = {X}
    for part in (whole := in_primitives(expr)).calls:
        match part.function, *part.arguments:
            case "where", Call("lt" | "le" | "gt" | "ge" | "eq", sides), _, otherwise if nans & {*sides}:
                keeps = otherwise in nans
            case "where", _, *branches:
                keeps = nans.issuperset(branches)
            case "pow", base, exponent:
                keeps = base in nans and isinstance(exponent, Number) and exponent.value != 0
            case "prelu" | "copysign", x, _:
                keeps = x in nans
            case _:
                hides = part.function in (*CONDITIONS, *BITWISE, "hypot")
                keeps = not hides and not nans.isdisjoint(part.arguments)
        nans |= {part} if keeps else set()
    return whole in nans


@functools.cache
def _formula(activation: str) -> Expr:
    return _Parser(ACTIVATIONS[activation][0], parameters_of(activation)).result()


class _Parser:
    def __init__(self, text: str, variables: Collection[str], masks: Collection[str] = ()) -> None:
        if len(text) > limits.EXPRESSION_LENGTH:
            raise SpecError(
                f"it has {len(text):,} characters, and the limit is {limits.EXPRESSION_LENGTH:,}; "
                "split it into layers"
            )
        self.text, self.variables = re.sub(r"\s", " ", text).rstrip(), variables
        self.margin = len(self.text) - len(self.text.lstrip())
        self.masks = set(map(Variable, masks))
        self.calls: set[Call] = set()

    def result(self) -> Expr:
        if not self.text:
            raise SpecError('it is empty; write one, as in "x * sigmoid(x)"')
        # Lines have been joined, so a comment would hide the rest.
        if stray := re.search(r"[^ -~]|[#\\]", self.text):
            self._refuse(stray.start() - self.margin, f"{stray[0]!r} is not allowed; {_GRAMMAR}")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text.lstrip(), mode="eval")
        except SyntaxError as error:
            self._refuse((error.offset or len(self.text) - self.margin) - 1, error.msg)
        except (RecursionError, MemoryError):
            self._too_deep(0)
        return self._read(tree.body, 0)

    def _read(self, node: ast.expr, depth: int) -> Expr:
        if depth > limits.EXPRESSION_DEPTH:
            self._too_deep(node.col_offset)
        expr = self._meaning(node, depth + 1)
        self.calls.update(expr.calls)
        if len(self.calls) > limits.EXPRESSION_OPERATIONS:
            self._refuse(
                node.col_offset,
                f"it passes the limit of {limits.EXPRESSION_OPERATIONS} operations; split it into layers",
            )
        return expr

    def _meaning(self, node: ast.expr, depth: int) -> Expr:
        match node:
            case ast.Constant(int(value) | float(value)) if not isinstance(value, bool):
                return self._number(node, value)
            case ast.Name(name) if name in self.variables:
                return Variable(name)
            case ast.Name(name):
                known = ", ".join(map(repr, list(self.variables)[:20]))
                self._refuse(node.col_offset, f"{name!r:.80} is no variable; there is only {known}")
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._read(operand, depth)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._operation(node, _OPERATORS[type(op)], self._read(operand, depth))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._operation(
                    node, _OPERATORS[type(op)], *(self._read(n, depth) for n in (left, right))
                )
            case ast.Compare(first, ops, rest) if all(type(op) in _OPERATORS for op in ops):
                sides = pairwise(self._read(side, depth) for side in (first, *rest))
                tests = (call(_OPERATORS[type(op)], *pair) for op, pair in zip(ops, sides, strict=True))
                return functools.reduce(functools.partial(call, "and"), tests)
            case ast.Call(ast.Name(name)):
                return self._call(node, name, depth)
        parts = (type(getattr(node, part, node)) for part in ("op", "func", ""))
        remedy = next((_REMEDIES[part] for part in parts if part in _REMEDIES), _GRAMMAR)
        self._refuse(
            node.col_offset, f"{ast.get_source_segment(self.text.lstrip(), node)!r:.80} will not do; {remedy}"
        )

    def _number(self, node: ast.expr, value: float) -> Number:
        if abs(value) > _LARGEST * (1 + 2**-25) and (isinstance(value, int) or isfinite(value)):
            self._refuse(node.col_offset, f"this number passes the largest float32, {_LARGEST:.6g}")
        # An int64 may need all the digits.
        return Number(value if abs(value) <= 2**63 and value != float(value) else float(value))

    def _operation(self, node: ast.expr, function: str, *arguments: Expr) -> Expr:
        if function in CONDITIONS and not all(
            a in self.masks or (isinstance(a, Call) and a.function in CONDITIONS) for a in arguments
        ):
            self._refuse(
                node.col_offset, "& | and ~ take comparisons, each in parentheses, as in (x > 0) & (x < 1)"
            )
        match function, *arguments:
            case "neg", Number(value):
                return Number(-value)
            case _, Number(left), Number(right):
                return self._number(node, _folded(function, left, right))
            case "pow", Expr() as base, Number(exponent):
                return _power(base, exponent)
        return call(function, *arguments)

    def _call(self, node: ast.Call, name: str, depth: int) -> Expr:
        if name not in FUNCTIONS:
            nearest = difflib.get_close_matches(name[:100], FUNCTIONS, n=1)
            remedy = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(FUNCTIONS)}"
            self._refuse(node.col_offset, f"{name!r:.80} is no function; {remedy}")
        keywords = [(keyword.arg, keyword.value) for keyword in node.keywords]
        match name, keywords:
            case "gelu", [("approximate", ast.Constant("none" | "tanh" as kind))]:
                name, keywords = "gelu_tanh" if kind == "tanh" else name, []
        parameters = parameters_of(name)
        defaults: Mapping[str, float] = ACTIVATIONS[name][1] if name in ACTIVATIONS else {}
        given = dict([*zip(parameters, node.args, strict=False), *keywords])
        if len(given) < len(node.args) + len(keywords) or {*given, *defaults} != {*parameters}:
            self._refuse(node.col_offset, f"call it as {name}({', '.join(parameters)})")
        return applied(
            name, *(self._read(given[p], depth) if p in given else defaults[p] for p in parameters)
        )

    def _too_deep(self, column: int) -> NoReturn:
        self._refuse(
            column, f"it nests deeper than the limit of {limits.EXPRESSION_DEPTH}; split it into layers"
        )

    def _refuse(self, column: int, problem: str) -> NoReturn:
        column += self.margin
        start = max(column - 40, 0)
        shown = "".join(c if c.isprintable() else "?" for c in self.text[start : column + 40])
        raise SpecError(f"at character {column + 1}, {problem}\n    {shown}\n    {'^':>{column - start + 1}}")


def _folded(function: str, left: float, right: float) -> float:
    """Whole numbers that an int64 holds stay exact."""
    with np.errstate(all="ignore"):
        value = float(_ON_NUMBERS[function](float(left), float(right)))
    is_long = 2**53 <= max(map(abs, (left, right, value))) <= 2**63 and left % 1 == right % 1 == 0
    if is_long and isfinite(value) and function != "div" and (function != "pow" or 0 <= right < 64):
        return int(_ON_NUMBERS[function](int(left), int(right), dtype=object))
    return value


def _power(base: Expr, exponent: float) -> Expr:
    if abs(exponent) == 0.5:
        return call("sqrt" if exponent > 0 else "rsqrt", base)
    if abs(exponent) not in range(1, _MOST_FACTORS + 1):
        return call("pow", base, exponent)
    if exponent < 0:  # the reciprocal first, so that the product overflows only where the power does
        return _power(call("div", 1, base), -exponent)
    if exponent == 1:
        return base
    half = _power(base, exponent // 2)
    square = call("mul", half, half)
    return call("mul", square, base) if exponent % 2 else square
