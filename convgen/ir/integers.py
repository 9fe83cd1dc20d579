"""Arithmetic that takes integers to integers. It is done in int64, where float32 would round."""

from collections.abc import Container
from dataclasses import dataclass
from math import copysign, inf, isinf

from convgen.ir.dtypes import DType
from convgen.ir.expr import BITWISE, COMPARISONS, CONDITIONS, DIVISIONS, ROUNDINGS, Call, Expr, Number, call
from convgen.ir.formulas import in_primitives
from convgen.ir.op import Op
from convgen.ir.shapes import Shape, broadcast

_CHOICES = ("minimum", "maximum", *COMPARISONS)
_CLOSED = (
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "sign",
    "where",
    "prelu",
    *_CHOICES,
    *CONDITIONS,
    *DIVISIONS,
    *BITWISE,
)


@dataclass(frozen=True)
class IntegerMap(Op):
    """An expression of its inputs, which broadcast. Its variables are their places: "0", "1" and so on.

    A quotient truncates, and one by zero is what a cast makes of an infinity or a NaN.
    """

    takes_epilogue = False
    expr: Expr
    wraps: bool  # a result that its type cannot hold keeps its low bits, or else saturates

    def output_shape(self, *inputs: Shape) -> Shape:
        return broadcast(*inputs)


def on_integers(expr: Expr, integers: Container[Expr], truncated: bool = False) -> Expr | None:
    """The expression in primitives and whole numbers, if it gives integers from these variables.

    If its result is `truncated` anyway, it may end with a division or a power.
    """
    whole = in_primitives(expr)
    least, most = DType.INT64.limits

    def of_leaf(leaf: Expr) -> Expr | None:
        if not isinstance(leaf, Number):
            return leaf if leaf in integers else None
        if leaf.value < least or leaf.value > most:
            return Number(copysign(inf, leaf.value))
        return Number(int(leaf.value)) if leaf.value % 1 == 0 else None

    def of_call(part: Call, found: list[Expr | None]) -> Expr | None:
        name, arguments = part.function, [each for each in found if each is not None]
        if len(arguments) < len(found):
            return None
        if endless := [each for each in arguments if isinstance(each, Number) and isinf(each.value)]:
            is_no_limit = endless == [Number({"minimum": inf, "maximum": -inf}.get(name, 0))]
            return next(each for each in arguments if each not in endless) if is_no_limit else None
        if name in ROUNDINGS:
            return arguments[0]
        is_closed = name in _CLOSED or (name in ("div", "pow") and truncated and part is whole)
        return call(name, *arguments) if is_closed else None

    result = whole.fold(of_leaf, of_call)
    return None if isinstance(result, Number) else result
