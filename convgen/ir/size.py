"""Integers that are known only at a call: expressions over named sizes, such as the batch.

A `Size` evaluates in Python, knows its bounds, and prints as C. It is kept as a sum of products in lowest
terms, so two ways to one size are equal: `(h - 1) // 2 + 1 == ceil_div(h, 2)`.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil, floor, gcd, inf
from typing import Any

Bounds = tuple[float, float]  # both included; whole numbers, or infinite


class Undecided(Exception):
    """Code asked for the order of two sizes that only a call decides. That is a bug in convgen."""


@dataclass(frozen=True)
class _Name:
    """It counts in `unit`s, so that a multiple of 16 is 16 times something, and halves exactly."""

    text: str
    bounds: Bounds
    unit: int = 1
    typical: int | None = None
    meaning: "Size | None" = None  # of an alias

    def value(self, values: Mapping[str, Any]) -> Any:
        return values[self.text] // self.unit


@dataclass(frozen=True)
class _Operation:
    """What sums and products cannot say: "/", "%", "min" or "max". No kernel divides what is negative."""

    symbol: str
    left: "Size"
    right: "Size"

    def value(self, values: Mapping[str, Any]) -> Any:
        return _FUNCTIONS[self.symbol](self.left._value(values), self.right._value(values))

    @cached_property
    def bounds(self) -> Bounds:
        (a, b), (c, d) = self.left.bounds, self.right.bounds
        if self.symbol == "/":
            least = (0 if d == inf else a // max(d, 1)) if a >= 0 else a if a == -inf else a // max(c, 1)
            return least, (inf if b == inf else max(b, 0) // max(c, 1))
        if self.symbol == "%":
            return 0, min(b, d - 1)
        return (min(a, c), min(b, d)) if self.symbol == "min" else (max(a, c), max(b, d))

    @property
    def tiled(self) -> "Size | None":
        """The count, if this is `ceil_div(count, right)`."""
        count = self.left - self.right + 1
        return count if self.symbol == "/" and min(count._terms.values(), default=0) > 0 else None

    @cached_property
    def text(self) -> str:
        left, right = self.left, self.right
        if self.symbol.isalpha():
            return f"{self.symbol}({left}, {right})"
        if (count := self.tiled) is not None:
            return f"ceil_div({count}, {right})"
        dividend = f"({left})" if len(left._terms) > 1 else left
        return f"{dividend} {self.symbol} {_grouped(str(right))}"


_Factor = _Name | _Operation
_Product = tuple[_Factor, ...]  # sorted; empty for the constant term


class Size:
    """Use it as an int: + - * // and %. An order is given only where it holds at every call."""

    def __init__(self, terms: Iterable[tuple[_Product, int]]) -> None:
        sums: dict[_Product, int] = {}
        for product, times in terms:
            sums[product] = sums.get(product, 0) + times
        self._terms = {product: times for product, times in sums.items() if times}

    @staticmethod
    def of(value: "Size | int") -> "Size":
        return value if isinstance(value, Size) else _constant(operator.index(value))

    @staticmethod
    def named(
        name: str, least: float = 0, most: float = inf, multiple_of: int = 1, typical: int | None = None
    ) -> "Size":
        """The promises simplify what is built on it. They are part of its identity."""
        bounds = _whole(least, most, Fraction(1, multiple_of))
        return Size([((_Name(_grouped(name), bounds, multiple_of, typical),), multiple_of)])

    def alias(self, name: str, least: float = -inf) -> "Size":
        """The same number as one name, which keeps all that is known about it."""
        meaning, unit = self.expanded, self.factor
        bounds = _whole(max(self.least, least), self.most, Fraction(1, unit))
        return Size([((_Name(name, bounds, unit, meaning.typical(batch=1, sm_count=1), meaning),), unit)])

    def __call__(self, **values: int) -> int:
        """Its value, given one for each of its names."""
        value: int = self._value(values)
        return value

    def given(self, **values: "Size | int") -> "Size":
        """With some of its names replaced."""
        return Size.of(self._value(self.names | values)) if values.keys() & self.names.keys() else self

    @cached_property
    def expanded(self) -> "Size":
        """With what each alias stands for."""
        return self.given(**{name.text: name.meaning for name in self._names if name.meaning})

    @cached_property
    def typical(self) -> "Size":
        """With the typical value of each name that has one."""
        return self.given(**{name.text: name.typical for name in self._names if name.typical is not None})

    @cached_property
    def is_open(self) -> bool:
        """Whether it depends on a named size of the net. The batch and a kernel's variables do not count."""
        return any(name.typical is not None for name in self._names)

    @property
    def factor(self) -> int:
        """It is always a multiple of this."""
        return gcd(*self._terms.values())

    def __int__(self) -> int:
        if not self.is_constant:
            raise ValueError(f"{self} is known only at a call")
        return self._terms.get((), 0)

    __index__ = __int__

    @property
    def is_constant(self) -> bool:
        return not any(self._terms)

    @cached_property
    def names(self) -> dict[str, "Size"]:
        return {name.text: Size([((name,), name.unit)]) for name in self._names}

    @property
    def tilings(self) -> list[tuple["Size", "Size"]]:
        """The count and the tile of each `ceil_div` in it: where a last tile can be partial."""
        operations = (factor for factor in self._factors() if isinstance(factor, _Operation))
        return [(count, each.right) for each in operations if (count := each.tiled) is not None]

    @property
    def divisors(self) -> list["Size"]:
        """The inner ones first."""
        operations = (factor for factor in self._factors() if isinstance(factor, _Operation))
        return [each.right for each in operations if each.symbol in "/%"][::-1]

    @cached_property
    def bounds(self) -> Bounds:
        """No value lies outside them. Where a name occurs twice they may be wider than need be."""
        found = [_span(self._terms)]
        if self._names and all(name.typical is not None for name in self._names):
            terms, (low, high) = self.expanded._without_rounding()
            least, most = _span(terms)
            found += [_span(self.expanded._terms), _whole(least + low, most + high)]
        return max(least for least, _ in found), min(most for _, most in found)

    @property
    def least(self) -> float:
        return self.bounds[0]

    @property
    def most(self) -> float:
        return self.bounds[1]

    def never_exceeds(self, limit: "Size | int") -> bool:
        """Slower than `bounds`, but it tries both sides of a `min` or a `max`, as in a crop's length."""
        gap = (self - limit).expanded
        if gap.most <= 0:
            return True
        for product, times in gap._terms.items():
            match product:
                case (_Operation("min" | "max" as symbol, left, right),):
                    rest = gap - Size([(product, times)])
                    sides = ((rest + side * times).never_exceeds(0) for side in (left, right))
                    return any(sides) if (symbol == "min") == (times > 0) else all(sides)
        return False

    def __add__(self, other: "Size | int") -> "Size":
        return Size([*self._terms.items(), *Size.of(other)._terms.items()]) if other else +self

    def __mul__(self, other: "Size | int") -> "Size":
        if not isinstance(other, Size) or other.is_constant:
            by = operator.index(int(other) if isinstance(other, Size) else other)
            return (
                +self if by == 1 else Size([(product, times * by) for product, times in self._terms.items()])
            )
        return Size(
            (tuple(sorted(first + second, key=_constants_last)), a * b)
            for first, a in self._terms.items()
            for second, b in other._terms.items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __pos__(self) -> "Size":
        """The number alone, as all arithmetic gives it. A subclass drops here whatever else it knows."""
        return self

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size | int") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size | int") -> "Size":
        if other == 1:
            return +self
        divisor = Size.of(other)
        if divisor.is_constant and int(divisor) < 0:
            return -self // -divisor
        if divisor.is_constant and (step := int(divisor)):
            exact = Size(
                (product, n // step) for product, n in self._terms.items() if not n % step and product
            )
            rest = self - exact * step
            if max((times for product, times in rest._terms.items() if product), default=1) < 0:
                return exact - (-rest).tiles(step)
        whole, rest = self._divided(divisor)
        if divisor.is_constant:
            common = gcd(int(divisor), *(times for product, times in rest._terms.items() if product))
            rest = Size((product, times // common) for product, times in rest._terms.items())
            divisor = Size.of(int(divisor) // common)
            match [(product, times) for product, times in rest._terms.items() if product]:
                case [((_Operation("/", left, right),), 1)] if right.is_constant:
                    return whole + (left + right * rest._terms.get((), 0)) // (right * divisor)
        return whole + _operation("/", rest, divisor)

    def __mod__(self, other: "Size | int") -> "Size":
        divisor = Size.of(other)
        # So that `h + -h % 16` is seen to be a multiple of 16, and since either may be negative.
        if self._is_for_the_host or divisor._is_for_the_host or (self.is_constant and divisor.is_constant):
            return self - self // divisor * divisor
        _, rest = self._divided(divisor)
        return rest if rest.most < divisor.least else _operation("%", rest, divisor)

    def __rfloordiv__(self, other: int) -> "Size":
        return Size.of(other) // self

    def __rmod__(self, other: int) -> "Size":
        return Size.of(other) % self

    def tiles(self, size: "Size | int") -> "Size":
        """How many tiles of a size cover this many items: `ceil_div`."""
        return (self + size - 1) // size

    def __eq__(self, other: object) -> bool:
        """Whether they are written alike, and so agree at every call. A constant equals its int."""
        return self._terms == Size.of(other)._terms if isinstance(other, Size | int) else NotImplemented

    def __le__(self, other: "Size | int") -> bool:
        least, most = (self - other).bounds
        if least <= 0 < most:
            raise Undecided(f"only a call decides whether {self} <= {other}")
        return most <= 0

    def __lt__(self, other: "Size | int") -> bool:
        return self + 1 <= other

    def __ge__(self, other: "Size | int") -> bool:
        return not self < other

    def __gt__(self, other: "Size | int") -> bool:
        return not self <= other

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (list(self._terms.items()),)  # a hash holds only in its own process

    @cached_property
    def _hash(self) -> int:
        return hash(int(self) if self.is_constant else frozenset(self._terms.items()))

    def __bool__(self) -> bool:
        return bool(self._terms)

    def __str__(self) -> str:
        """C, for a scope that has the names, `ceil_div`, `min` and `max`. Terms keep their order."""
        text = ""
        for product, times in sorted(self._terms.items(), key=lambda term: (term[1] < 0, not term[0])):
            parts = _printed(product, abs(times))
            term = " * ".join([parts[0], *map(_grouped, parts[1:])])
            text += (f" - {term}" if text else f"-{_grouped(term)}") if times < 0 else f" + {term}"
        return text.removeprefix(" + ") or "0"

    def __repr__(self) -> str:
        return f"Size({self})"

    def _value(self, values: Mapping[str, Any]) -> Any:
        total = 0
        for product, term in self._terms.items():
            for factor in product:
                term = term * factor.value(values)
            total = total + term
        return total

    @property
    def _is_for_the_host(self) -> bool:
        """No kernel sees a net's own names. The host divides downwards, and only by what is positive."""
        return any(name.typical is not None and name.meaning is None for name in self._names)

    @cached_property
    def _names(self) -> list[_Name]:
        return list(dict.fromkeys(factor for factor in self._factors() if isinstance(factor, _Name)))

    def _without_rounding(self) -> tuple[dict[_Product, Fraction], tuple[Fraction, Fraction]]:
        """Its terms if quotients were exact, and how far off that can be. So `h - h / 2 * 2` has bounds."""
        terms: dict[_Product, Fraction] = defaultdict(Fraction)
        low = high = Fraction()
        for product, times in self._terms.items():
            match product:
                case (_Operation("/", left, right),) if right.is_constant:
                    inner, (below, above) = left._without_rounding()
                    share = Fraction(times, int(right))
                    for each, count in inner.items():
                        terms[each] += count * share
                    ends = ((below - int(right) + 1) * share, above * share)
                    low, high = low + min(ends), high + max(ends)
                case _:
                    terms[product] += times
        return terms, (low, high)

    def _factors(self) -> Iterator[_Factor]:
        for product in self._terms:
            for factor in product:
                yield factor
                if isinstance(factor, _Operation):
                    yield from (*factor.left._factors(), *factor.right._factors())

    def _divided(self, divisor: "Size") -> tuple["Size", "Size"]:
        """`whole` and `rest`, so that this is `whole * divisor + rest`.

        C rounds a quotient towards zero and Python downwards, so the rest is never negative.
        """
        if not divisor:
            raise ZeroDivisionError(f"{self} is divided by zero")
        (below, step), *others = divisor._terms.items()
        whole = Size(
            (above, times // step)
            for product, times in self._terms.items()
            if not others and (above := _without(product, below)) is not None
            if times % step == 0 or times < 0 or not product
        )
        rest = self - whole * divisor
        if (rest.least < 0 or divisor.least < 0) and not (self._is_for_the_host or divisor._is_for_the_host):
            raise ValueError(f"cannot divide {self} by {divisor}: one of them may be negative")
        return whole, rest


def minimum(first: Size | int, second: Size | int) -> Size:
    gap = Size.of(first) - second
    if gap.most <= 0 or gap.least >= 0:
        return Size.of(first if gap.most <= 0 else second)
    return _operation("min", *sorted(map(Size.of, (first, second)), key=_operand_order))


def maximum(first: Size | int, second: Size | int) -> Size:
    gap = Size.of(first) - second
    if gap.most <= 0 or gap.least >= 0:
        return Size.of(second if gap.most <= 0 else first)
    return _operation("max", *sorted(map(Size.of, (first, second)), key=_operand_order))


def _span(terms: Mapping[_Product, Any]) -> Bounds:
    least: float = 0
    most: float = 0
    for product, times in terms.items():
        ends: list[float] = [times]
        for factor in product:
            ends = [end * other if end and other else 0 for end in ends for other in factor.bounds]
        least, most = least + min(ends), most + max(ends)
    return least, most


def _whole(least: Any, most: Any, scale: Fraction | int = 1) -> Bounds:
    """The whole numbers within scaled bounds."""
    return least if least == -inf else ceil(least * scale), most if most == inf else floor(most * scale)


def _printed(product: _Product, times: int) -> list[str]:
    parts = []
    for factor in product:
        unit = factor.unit if isinstance(factor, _Name) else 1
        common = gcd(unit, times)
        times //= common
        parts.append(factor.text if common == unit else f"{factor.text} / {unit // common}")
    return parts + [str(times)] * (times > 1 or not product)


@lru_cache(1024)
def _constant(value: int) -> Size:
    return Size([((), value)])


def _operation(symbol: str, left: Size, right: Size) -> Size:
    operation = _Operation(symbol, left, right)
    least, most = operation.bounds
    return Size.of(int(least)) if least == most else Size([((operation,), 1)])


def _without(product: _Product, factors: _Product) -> _Product | None:
    left = list(product)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _constants_last(factor: _Factor) -> tuple[bool, str]:
    return factor.text.isupper(), factor.text


def _operand_order(size: Size) -> tuple[bool, list[tuple[list[str], int]]]:
    return size.is_constant, sorted(
        ([each.text for each in product], n) for product, n in size._terms.items()
    )


def _grouped(text: str) -> str:
    """In parentheses, if it has an operator outside all of its own."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character in " +-*/%<>&|^?" and not depth:
            return f"({text})"
    return text


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "/": operator.floordiv,
    "%": operator.mod,
    "min": lambda a, b: minimum(a, b) if Size in (type(a), type(b)) else min(a, b),
    "max": lambda a, b: maximum(a, b) if Size in (type(a), type(b)) else max(a, b),
}

BATCH = Size.named("batch")
