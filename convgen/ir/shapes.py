"""Shapes, and the order in which their axes lie in memory.

A shape is always (batch, channels, spatial...). An order lists the axes from outermost to innermost.

In a net with named sizes, an *open* extent or stride is a `Size`. That does an int's arithmetic, so it is
annotated as one. `==` then means "at every call", and `<` raises unless every call gives one answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import reduce
from math import gcd
from typing import cast

from convgen.ir.size import Size, maximum, minimum

Shape = tuple[int, ...]
Order = tuple[int, ...]

# With this few channels a pixel is less than one access, and a kernel does as well in either layout.
FEW_CHANNELS = 4


@dataclass(frozen=True)
class Range:
    """The values that a size may have. Both ends are included."""

    least: int = 1
    most: int | None = None

    def __contains__(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)

    def of(self, name: str) -> str:
        """In words, as in "a batch from 1 to 3"."""
        if self.most is None:
            return f"any {name}" if self.least == 1 else f"a {name} from {self.least} up"
        return (
            f"a {name} of {self.most}"
            if self.least == self.most
            else f"a {name} from {self.least} to {self.most}"
        )


UNBOUNDED = Range()


class Layout(StrEnum):
    CHANNELS_FIRST = "channels_first"
    CHANNELS_LAST = "channels_last"

    def order(self, rank: int) -> Order:
        if self is Layout.CHANNELS_FIRST or rank < 3:
            return tuple(range(rank))
        return (0, *range(2, rank), 1)


def same_memory(shape: Shape, first: Order, second: Order) -> bool:
    """Whether two orders put every element in the same place. An axis of size 1 can lie anywhere."""
    return [a for a in first[1:] if shape[a] != 1] == [a for a in second[1:] if shape[a] != 1]


def strides_of(shape: Shape, order: Order, multiple: int = 1) -> Shape:
    """Strides in elements, with the innermost axis padded to a multiple."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step = round_up(step * shape[axis], multiple)
    return tuple(strides)


def lie_alike(shape: Shape, strides: Shape, others: Shape) -> bool:
    """The stride of an axis of one element moves nothing."""
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def broadcast(*shapes: Shape) -> Shape:
    """Of shapes of one rank, which are known to broadcast."""
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def ceil_div(count: int, divisor: int) -> int:
    if is_open(divisor):
        return extent(Size.of(count).tiles(divisor))
    return extent(-(-count // divisor)) if is_open(count) else -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def show(shape: Sequence[int | str]) -> str:
    if not any(isinstance(size, str) or is_open(size) for size in shape):
        return "x".join(map(str, shape))
    return " x ".join(
        text if (text := str(size)).isidentifier() or text.isdigit() else f"({text})" for size in shape
    )


def extent(value: Size | int) -> int:
    """As shapes hold it: a plain int unless a call decides it."""
    if isinstance(value, Size) and value.expanded.is_constant:
        return int(value.expanded)
    return cast(int, value)


def is_open(value: Size | int) -> bool:
    return isinstance(value, Size) and value.is_open


def least(value: Size | int) -> float:
    """No call gives less."""
    return value.least if isinstance(value, Size) else value


def most(value: Size | int) -> float:
    """No call gives more."""
    return value.most if isinstance(value, Size) else value


def smaller(*values: int) -> int:
    return extent(reduce(minimum, map(Size.of, values))) if any(map(is_open, values)) else min(values)


def larger(*values: int) -> int:
    return extent(reduce(maximum, map(Size.of, values))) if any(map(is_open, values)) else max(values)


def common_factor(*values: int) -> int:
    """`gcd`, for every call."""
    return gcd(*(value.factor if isinstance(value, Size) else value for value in values))
