"""Index arithmetic for kernels, as sizes: nothing is multiplied by one, or has zero added."""

from collections.abc import Iterable
from math import inf

from convgen.ir.shapes import is_open
from convgen.ir.size import Size

# Text is a C expression in the kernel's scope, such as "row" or "first + i".
Index = Size | int | str


def total(*terms: Index | tuple[Index, Index]) -> Size:
    """A sum, of which a pair is a product."""
    pairs = (term if isinstance(term, tuple) else (term, 1) for term in terms)
    return sum((_size(value) * _size(factor) for value, factor in pairs), Size.of(0))


def digits(index: Index, counts: Iterable[Index]) -> list[Size]:
    """The coordinates of an index that counts through axes of these lengths, innermost first.

    The index is never negative. The outermost coordinate is not wrapped, so its count is not read.
    """
    *inner, _ = (_size(count, least=0) for count in counts)
    whole, passed, coordinates = _size(index, least=0), Size.of(1), []
    for count in inner:
        # A division is quick by a parameter, but not by a product of them.
        if passed.is_open or count.is_open:
            whole, passed = whole // passed, Size.of(1)
        coordinates.append(whole // passed % count)
        passed *= count
    return [*coordinates, whole // passed]


def by_name(name: str, count: Size | int) -> Index:
    """A count that the kernel declares with `constants`, for `digits` to divide by."""
    return Size.of(count).alias(name) if is_open(count) else name


def _size(index: Index, least: float = -inf) -> Size:
    if not isinstance(index, str):
        return Size.of(index)
    return Size.of(int(index)) if index.isdigit() else Size.named(index, least)
