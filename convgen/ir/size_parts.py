"""A size taken apart as a person would write it: `(h - 2) * (w - 2)`, and not its four terms."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import permutations
from math import gcd, prod

from convgen.ir.size import Size, _constants_last, _Factor, _Name, _Operation, _Product


@dataclass(frozen=True)
class Parts:
    symbol: str  # "+", "*", "/", "%", "min", "max" or "ceil_div"; empty for a name or a number
    operands: tuple[Size, ...] = ()


def is_of_named_sizes(size: Size) -> bool:
    """Whether they alone decide it, with neither the batch nor the GPU."""
    return all(name.is_open for name in size.names.values())


def leads_with_minus(size: Size) -> bool:
    return all(times < 0 for times in size._terms.values()) and bool(size)


def divides_by_a_size(size: Size) -> bool:
    operations = (each for each in size._factors() if isinstance(each, _Operation) and each.symbol in "/%")
    return not all(each.right.is_constant for each in operations)


def never_passes(size: Size, other: Size) -> bool:
    """Whether `size <= other` is proved. Bounds cannot order two products, but can order their factors."""
    (times, factors), (other_times, others) = _factored(size), _factored(other)
    if len(factors) == len(others) > 1 and 0 <= times <= other_times and all(f.least >= 0 for f in factors):
        return any(all(map(_is_at_most, factors, order)) for order in permutations(others))
    return _is_at_most(size, other)


@lru_cache(4096)
def _is_at_most(size: Size, other: Size) -> bool:
    return (size - other).most <= 0


def parts_of(size: Size, multiples: Mapping[Size, int]) -> Parts:
    """One level. What the named sizes alone decide is kept together, so that it can be given a name.

    A sum is better known by one of its `multiples`: an extent may be `2 * h - 2`, where `h - 1` is none.
    """
    if size.is_constant or size in size.names.values():
        return Parts("")
    times, found = _factored(size)
    factors = []
    for factor in found:
        whole = gcd(multiples.get(factor, 1) if len(factor._terms) > 1 else 1, times)
        factors.append(factor * whole)
        times //= whole
    early = [factor for factor in factors if is_of_named_sizes(factor)]
    late = [factor for factor in factors if factor not in early]
    if early and late:
        return Parts("*", (*late, Size.of(prod(early, start=times))))
    if times != 1:
        return Parts("*", (Size.of(prod(factors)), Size.of(times)))
    if len(factors) > 1:
        return Parts("*", tuple(factors))
    match list(size._terms.items()):
        case [((_Name() as name,), count)]:
            return Parts("/", (size.names[name.text], Size.of(name.unit // count)))
        case [((_Operation() as operation,), _)]:
            if (tiled := operation.tiled) is not None:
                return Parts("ceil_div", (tiled, operation.right))
            return Parts(operation.symbol, (operation.left, operation.right))
    return _as_tiles(size) or Parts("+", _summands(size))


@lru_cache(4096)
def _factored(size: Size) -> tuple[int, tuple[Size, ...]]:
    """A number, and the factors that it multiplies."""
    if size.is_constant:
        return int(size), ()
    times = -size.factor if leads_with_minus(size) else size.factor
    rest, factors = Size((product, n // times) for product, n in size._terms.items()), []
    for each in sorted({each for product in rest._terms for each in product}, key=_constants_last):
        while split := _without_a_line_in(rest, each):
            line, rest = split
            if isinstance(each, _Name) and len(line._terms) == 1:  # it counts in units
                whole = gcd(each.unit, times)
                line, times = line * whole, times // whole
            factors.append(line)
    return (times * int(rest), tuple(factors)) if rest.is_constant else (times, (*factors, rest))


def _without_a_line_in(size: Size, x: _Factor) -> tuple[Size, Size] | None:
    """`a * x + b`, and what that multiplies, if the size is such a product."""
    slope = {_once_without(product, x): n for product, n in size._terms.items() if x in product}
    level = {product: n for product, n in size._terms.items() if x not in product}
    if not slope or (level and (level.keys() != slope.keys() or not any(slope))):
        return None
    ratio, *others = {Fraction(level.get(product, 0), n) for product, n in slope.items()}
    if others:
        return None
    line = Size([((x,), ratio.denominator), ((), ratio.numerator)])
    return line, Size((product, n // ratio.denominator) for product, n in slope.items())


def _once_without(product: _Product, x: _Factor) -> _Product:
    at = product.index(x)
    return product[:at] + product[at + 1 :]


def _as_tiles(size: Size) -> Parts | None:
    """Lowest terms move whole tiles out of a quotient. They go back into a product of sums."""
    for product, times in size._terms.items():
        match product:
            case (_Operation("/", left, right),) if times == 1 and right.is_constant:
                count = left + (size - Size([(product, 1)]) - 1) * right + 1
                _, factors = _factored(count)
                if len(factors) > 1 and any(len(factor._terms) > 1 for factor in factors):
                    return Parts("ceil_div", (count, right))
    return None


def _summands(size: Size) -> tuple[Size, ...]:
    by_late_factors = defaultdict(list)
    for product, times in size._terms.items():
        late = tuple(each for each in product if not is_of_named_sizes(Size([((each,), 1)])))
        by_late_factors[late].append((product, times))
    groups = list(by_late_factors.values())
    summands = map(Size, groups if len(groups) > 1 else ([term] for term in size._terms.items()))
    return tuple(sorted(summands, key=lambda each: (leads_with_minus(each), each.is_constant)))
