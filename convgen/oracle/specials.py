"""Where rounding decides whether a result is a NaN or an infinity.

A bound cannot say "this number, or else NaN". So a step is also run on each thing that its operands may turn
out to be, and what any of those runs gives is right.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from math import log

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.expr import DIVISIONS
from convgen.oracle.comparison import MINUS_INFINITY, NAN, PLUS_INFINITY, Expected, special
from convgen.oracle.rounding import LARGEST_FLOAT32, TINY
from convgen.oracle.rule import Result

# These stand for infinities in a sum of sizes, where a product with zero must stay zero.
_INFINITE, _INFINITE_SUM = 1e200, 1e100
# Where a function turns from numbers to specials, or from one special to another.
_EDGES: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "div", *DIVISIONS), (0.0,)),
    **dict.fromkeys(("exp", "expm1"), (log(LARGEST_FLOAT32),)),
    **dict.fromkeys(("sinh", "cosh"), (-log(2 * LARGEST_FLOAT32), log(2 * LARGEST_FLOAT32))),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1.0, 1.0)),
    "log1p": (-1.0,),
    "acosh": (1.0,),
}


def either(first: Expected, others: Iterable[Expected]) -> Expected:
    """What is right for any one of them."""
    return reduce(_either, others, first)


def settled(
    rule: Callable[..., Result], operands: Sequence[Expected], others: Iterable[Sequence[Expected]]
) -> Expected:
    """What a rule gives for its operands, or for any of the `others` that they may turn out to be."""
    return either(_with_bound(rule(*operands)), (_with_bound(rule(*other)) for other in others))


def turnouts(x: Expected, largest: float) -> list[Expected]:
    """`x` with the specials that a kernel may hold in its place. Past `largest`, a number overflows."""
    also = x.also
    if (x.bound.any() or largest < LARGEST_FLOAT32) and (x.size > largest).any():
        rises, falls = x.value + x.bound > largest, x.value - x.bound < -largest
        also = (also | rises * PLUS_INFINITY | falls * MINUS_INFINITY) & ~special(x.value)
    if not also.any():
        return []
    plus, minus = also & PLUS_INFINITY > 0, also & MINUS_INFINITY > 0
    surely = np.abs(x.value) - x.bound > largest
    signed = np.copysign(np.inf, x.value)
    # Of doubtful cells with both signs, only those of one may overflow.
    sides = ((plus, np.inf), (minus, -np.inf)) if plus.any() and minus.any() else ()
    return [
        _planted(x, also & NAN > 0, np.nan),
        _planted(x, plus | minus, np.where(plus, np.inf, -np.inf)),
        _planted(x, plus | minus, np.where(minus, -np.inf, np.inf)),
        _planted(x, surely, signed),
        *(_planted(x, surely | side, np.where(surely, signed, infinity)) for side, infinity in sides),
    ]


def sides_of(edge: float, x: Expected) -> list[Expected]:
    """`x` with each cell that is within its bound of the edge taken below the edge, on it, and above it."""
    near = (x.bound > 0) & (np.abs(x.value - edge) <= x.bound)
    if not near.any():
        return []
    reach = np.minimum(x.bound, LARGEST_FLOAT32)
    halves = (
        np.minimum(x.value - edge - reach, 0) / 2,
        np.zeros(()),
        np.maximum(x.value - edge + reach, 0) / 2,
    )
    return [_planted(x, near, edge + half, np.abs(half)) for half in halves]


def doubts(function: str, operands: Sequence[Expected]) -> list[list[Expected]]:
    """For each operand, the values within its bound at which the result turns into one of another kind."""
    if function == "where":
        condition = operands[0]
        unsure = (condition.bound > 0) & (np.abs(condition.value) <= condition.bound)
        return [[_planted(condition, unsure, truth) for truth in (0, 1) if unsure.any()], [], []]
    if function == "pow":
        return _doubts_of_power(*operands)
    edges = _EDGES.get(function, ())
    if function in ("mul", "prelu", "copysign") and any(map(_may_be_infinite, operands)):
        edges = (0.0,)
    return [[side for edge in edges for side in sides_of(edge, x)] for x in operands]


def all_together(inputs: Sequence[Expected], options: Sequence[list[Expected]]) -> Iterator[list[Expected]]:
    """The inputs of an op in each of their `turnouts`. They can be too many for every combination."""
    for index in range(max(map(len, options), default=0)):
        yield [turned[index] if turned else x for x, turned in zip(inputs, options, strict=True)]


def each_with_each(
    operands: Sequence[Expected], options: Sequence[list[Expected]]
) -> list[tuple[Expected, ...]]:
    """Every combination but the operands as they are."""
    return list(product(*([x, *turned] for x, turned in zip(operands, options, strict=True))))[1:]


def overflows(
    apply: Callable[[Array, Array], Array], x: Expected, positive: Array, negative: Array, largest: float
) -> Array:
    """The specials that a sum can reach in some order: an infinity by its terms of one sign, and NaN by both.

    `apply` sums cells times weights. `positive` and `negative` are each weight's reach on that side of zero.
    """
    above, below = (np.clip(sign * x.value + x.bound, 0, _INFINITE) for sign in (1, -1))
    positive, negative = np.minimum(positive, _INFINITE), np.minimum(negative, _INFINITE)
    limit = min(largest, _INFINITE_SUM)
    rises = apply(above, positive) + apply(below, negative) > limit
    falls = apply(above, negative) + apply(below, positive) > limit
    return np.asarray(rises * PLUS_INFINITY | falls * MINUS_INFINITY | (rises & falls) * NAN)


def of_mean(
    mean: Callable[[Array], Array], terms: int, x: Expected, relative: float, largest: float
) -> Result:
    """Kernels divide last, so the sum of the terms may overflow where their mean would not."""
    value = mean(x.value)

    def bound() -> Array | Expected:
        total = mean(x.bound + relative * x.size) + TINY
        if not (total * terms > relative * largest).any():
            return total
        also = overflows(lambda cells, weight: mean(cells) * weight, x, np.array(terms), np.array(0), largest)
        return Expected(value, total, also=also * ~np.isnan(value))

    return value, bound


def _doubts_of_power(base: Expected, exponent: Expected) -> list[list[Expected]]:
    """A negative base gives a number only under a whole exponent, and zero gives 1 only under zero.

    Rounding may decide an infinity too.
    """
    bases, exponents = sides_of(0.0, base), []
    whole = np.round(exponent.value)
    near = (exponent.bound > 0) & (np.abs(exponent.value - whole) <= exponent.bound)
    if near.any() and (base.value - base.bound <= 0).any():
        other = near & (exponent.bound >= 0.5)
        exponents += [_planted(exponent, near, whole + step) for step in (0, 2.0**-30)]
        exponents.append(_planted(exponent, other, whole + 1))
    if np.isinf(base.value**exponent.value).any() or np.isinf(exponent.value).any():
        for x, found in ((base, bases), (exponent, exponents)):
            found += [Expected.exactly(x.value + side * x.bound) for side in (-1, 1) if x.bound.any()]
    return [bases, exponents]


def _with_bound(result: Result) -> Expected:
    value, bound = result[0], result[1]()
    x = bound if isinstance(bound, Expected) else Expected(value, bound)
    # An infinity must match, and one that leaves a finite result, as in 1 / inf, leaves an exact one.
    return replace(x, bound=np.where(np.isfinite(value) & ~np.isnan(x.bound), x.bound, 0.0))


def _may_be_infinite(x: Expected) -> bool:
    return bool((x.also & ~NAN).any() or (x.size > LARGEST_FLOAT32).any())


def _planted(x: Expected, where: Array, value: Array | float, bound: Array | float = 0.0) -> Expected:
    return Expected(np.where(where, value, x.value), np.where(where, bound, x.bound))


def _either(a: Expected, b: Expected) -> Expected:
    """The value is a number wherever a number is right."""
    keeps = np.isfinite(a.value) | ~np.isfinite(b.value)
    value = np.where(keeps, a.value, b.value)
    reach = np.where(np.isfinite(b.value), np.abs(b.value - value) + b.bound, 0.0)
    also = (a.also | b.also | special(a.value) | special(b.value)) & ~special(value)
    return replace(a, value=value, bound=np.maximum(a.bound, reach), also=also)
