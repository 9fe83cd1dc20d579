"""An expression, call by call.

An activation that has a curve here is checked against that, and not against the formula that kernels get.
Any other is as close as the rules for the parts of its formula allow.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.expr import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    DIVISIONS,
    Call,
    Expr,
    Number,
    Operand,
    Variable,
    call,
)
from convgen.ir.formulas import defined, parameters_of
from convgen.ir.quantization import is_scale
from convgen.oracle import choices
from convgen.oracle.comparison import Expected
from convgen.oracle.integers import on_bits
from convgen.oracle.quantization import rescale
from convgen.oracle.rule import Context, Result
from convgen.oracle.specials import doubts, each_with_each, settled, turnouts
from convgen.oracle.steps import CURVES, activate, angle, combine, divide_whole, length, power

_RULES: dict[str, Callable[..., Result]] = {
    **{name: partial(combine, name) for name in (*ARITHMETIC, "prelu")},
    **{name: partial(choices.comparison, name) for name in COMPARISONS},
    "minimum": partial(choices.extreme, np.minimum),
    "maximum": partial(choices.extreme, np.maximum),
    # Conditions are 0 or 1.
    "and": partial(choices.extreme, np.minimum),
    "or": partial(choices.extreme, np.maximum),
    "where": choices.where,
    "copysign": choices.copysign,
    "pow": power,
    "atan2": angle,
    "hypot": length,
    **{name: partial(divide_whole, name) for name in DIVISIONS},
    **{name: partial(on_bits, name) for name in BITWISE},
}


def apply(
    expr: Expr, x: Expected, context: Context, values: Mapping[str, Expected], bounded: bool
) -> Expected:
    """`values` has the nodes that it reads."""

    def of_leaf(leaf: Number | Operand | Variable) -> Expected:
        if isinstance(leaf, Variable):
            return x
        source = leaf.value if isinstance(leaf, Number) else leaf.source
        return values[source] if isinstance(source, str) else context.parameter(source)

    def of_call(part: Call, arguments: list[Expected]) -> Expected:
        name = part.function
        numbers = [each.value for each in part.arguments[1:] if isinstance(each, Number)]
        if name in CURVES and len(numbers) == len(arguments) - 1:
            rule, arguments = partial(activate, name, numbers), arguments[:1]
        elif name in COMPARISONS and part.arguments[0] == part.arguments[1]:
            rule, arguments = partial(choices.with_itself, name), arguments[:1]
        elif name in ("mul", "div") and is_scale(part.arguments[1]):
            rule = partial(rescale, name)
        elif name in _RULES:
            rule = partial(_RULES[name])
        else:
            return by_formula(part, arguments)
        if not bounded:
            return Expected.exactly(np.asarray(rule(*arguments)[0]))
        pairs = zip(arguments, doubts(name, arguments), strict=True)
        return settled(
            rule, arguments, each_with_each(arguments, [turnouts(a, context.limit()) + d for a, d in pairs])
        )

    def by_formula(part: Call, arguments: list[Expected]) -> Expected:
        given = dict[Expr, Expected](zip(map(Variable, parameters_of(part.function)), arguments, strict=True))
        formula = defined(call(part.function, *given))
        return formula.fold(lambda leaf: given[leaf] if leaf in given else of_leaf(leaf), of_call)

    if not expr:
        return x
    y = expr.fold(of_leaf, of_call)
    spread: Callable[[Array], Array] = partial(np.broadcast_to, shape=x.value.shape)
    return (
        y
        if y.value.shape == x.value.shape
        else Expected(spread(y.value), spread(y.bound), also=spread(y.also))
    )
