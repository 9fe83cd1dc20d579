"""Floats that a graph works out from a named size, such as `height / 32`, and rounds to a size again."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import Any, Literal

import numpy as np

from convgen.frontends.importing.symbols import Symbols, is_below, magnitude
from convgen.frontends.spec.positions import FINEST_SCALE
from convgen.ir.size import Size, maximum, minimum

Operation = Callable[[Any, Any], Any]  # one of `operator`'s add, sub, mul and truediv
Rounding = Literal["floor", "ceil", "trunc", "round"]

_COMPARED = 2**22  # where floats may round, sizes up to this are tried one by one


class NoSize(ArithmeticError):
    def __str__(self) -> str:
        return "no arithmetic on whole numbers gives this size at every call"


@dataclass(frozen=True)
class Real:
    """`slope * source + offset`, but for the roundings in `steps`, which give what the graph gives."""

    source: Size
    dtype: np.dtype[Any]
    slope: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)
    steps: tuple[tuple[Operation, float, bool], ...] = ()  # with a number, and whether that comes first
    is_exact: bool = True  # for as long as it fits the mantissa

    def rounded(self, symbols: Symbols, how: Rounding) -> Size:
        """The sizes are held to where floats and whole numbers give the same."""
        per = lcm(self.slope.denominator, self.offset.denominator)
        times, more = int(self.slope * per), int(self.offset * per)
        if self.is_exact:
            room = (2 ** (np.finfo(self.dtype).nmant + 1) - abs(more)) // max(abs(times), 1)
            holds = symbols.less(magnitude(self.source), room + 1)
        else:
            holds = self._held_to_agreement(symbols, how, times, more, per)
        if not holds:
            raise NoSize
        return Size.of(quotient(self.source * times + more, per, how))

    def whole(self, symbols: Symbols) -> Size:
        if not self.is_exact or self.slope.denominator > 1 or self.offset.denominator > 1:
            raise NoSize
        return self.rounded(symbols, "floor")

    def _held_to_agreement(self, symbols: Symbols, how: Rounding, times: int, more: int, per: int) -> bool:
        below, end = _agreement(self, symbols.typical(self.source), how, times, more, per)
        return symbols.less(below, self.source) and symbols.less(self.source, end)


@lru_cache(256)  # a graph asks at each node that has the size
def _agreement(real: Real, typical: int, how: Rounding, times: int, more: int, per: int) -> tuple[int, int]:
    """The nearest sources to either side of the typical one at which floats may give another size."""
    least = int(max(real.source.least, -FINEST_SCALE))
    sources = np.arange(least, int(min(real.source.most, _COMPARED)) + 1)
    floats = sources.astype(real.dtype)
    for operation, number, is_first in real.steps:
        floats = operation(*(real.dtype.type(number), floats)[:: 1 if is_first else -1])
    wrong = sources[getattr(np, how)(floats) != quotient(sources * times + more, per, how)]
    below, above = wrong[wrong < typical], wrong[wrong >= typical]
    return int(below.max(initial=least - 1)), int(above.min(initial=least + len(sources)))


def combined(symbols: Symbols, operation: Operation, left: Real | float, right: Real | float) -> Real:
    if isinstance(left, Real) and isinstance(right, Real) and operation is not operator.truediv:
        return Real(operation(left.whole(symbols), right.whole(symbols)), left.dtype)
    is_first = not isinstance(left, Real)
    real, number = (right, left) if is_first else (left, right)
    if not isinstance(real, Real) or isinstance(number, Real) or not np.isfinite(number):
        raise NoSize
    ratio = Fraction(number).limit_denominator(FINEST_SCALE)
    if operation is operator.truediv and (is_first or not ratio):
        raise NoSize
    offset = operation(ratio, real.offset) if is_first else operation(real.offset, ratio)
    if operation in (operator.mul, operator.truediv):
        slope = operation(real.slope, ratio)
    else:
        slope = -real.slope if is_first and operation is operator.sub else real.slope
    halvings = lcm(slope.denominator, offset.denominator).bit_count() == 1
    steps, is_exact = (*real.steps, (operation, number, is_first)), real.is_exact and ratio == number
    return replace(real, slope=slope, offset=offset, steps=steps, is_exact=is_exact and halvings)


def quotient(dividend: Any, divisor: Any, how: Rounding) -> Any:
    """Of sizes or of arrays of integers, by a divisor that is positive. Halves round to the even side."""
    is_size = isinstance(dividend, Size)
    if how in ("floor", "ceil"):
        return (dividend + (divisor - 1) * (how == "ceil")) // divisor
    if how == "trunc":
        larger: Any = maximum if is_size else np.maximum
        return larger(dividend, 0) // divisor - larger(-dividend, 0) // divisor
    upwards, rest = (2 * dividend + divisor) // (2 * divisor), (2 * dividend + divisor) % (2 * divisor)
    return upwards - (minimum(is_below(rest, 1), upwards % 2) if is_size else (rest == 0) * (upwards % 2))
