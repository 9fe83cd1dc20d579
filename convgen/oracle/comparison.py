"""An exact result with its error bound, and how a kernel's result measures up to it."""

import math
from dataclasses import dataclass, field

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.shapes import show

# The *specials*, as bits.
NAN, PLUS_INFINITY, MINUS_INFINITY = np.uint8(1), np.uint8(2), np.uint8(4)


def special(values: Array) -> Array:
    """The bit of each element, or 0 for a number."""
    return np.asarray(
        np.isnan(values) * NAN | (values == np.inf) * PLUS_INFINITY | (values == -np.inf) * MINUS_INFINITY
    )


@dataclass(frozen=True)
class Expected:
    value: Array
    bound: Array  # for each element, how far a right kernel may be from the value
    largest: float = math.inf  # past this, the result's type holds an infinity
    also: Array = field(default_factory=lambda: np.zeros((), np.uint8))  # the specials that are right as well

    @classmethod
    def exactly(cls, value: Array) -> "Expected":
        return cls(value, np.broadcast_to(0.0, value.shape))

    @property
    def size(self) -> Array:
        """The largest magnitude that a right kernel may hold."""
        return np.asarray(np.abs(self.value) + self.bound)

    def excuses(self, actual: Array) -> Array:
        """The elements that are a special which is right in place of the value."""
        return np.asarray(special(actual) & self.also > 0 if self.also.any() else False)


@dataclass(frozen=True)
class Comparison:
    worst: float  # the largest error over its bound
    wrong: int  # elements past their bound
    detail: str

    @property
    def ok(self) -> bool:
        return self.wrong == 0

    def __str__(self) -> str:
        return self.detail


def distance(a: Array, b: Array) -> Array:
    """In float64. Integers are subtracted first, since float64 cannot tell all of them apart."""
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        low, high = (extreme(a, b).astype(np.int64).view(np.uint64) for extreme in (np.minimum, np.maximum))
        return np.asarray(high - low, np.float64)
    return np.asarray(np.abs(np.subtract(a, b, dtype=np.float64)))


def compare(actual: Array, expected: Expected) -> Comparison:
    """Every element against its own bound. A NaN or an infinity is right only where it is allowed."""
    value, bound = expected.value, np.broadcast_to(expected.bound, expected.value.shape)
    if actual.shape != value.shape:
        shapes = f"the result is {show(actual.shape)}, but should be {show(value.shape)}"
        return Comparison(math.inf, max(value.size, 1), shapes)
    if not value.size:
        return Comparison(0.0, 0, "no elements")

    with np.errstate(all="ignore"):
        got = actual.astype(np.float64)
        error = distance(actual if actual.dtype.kind in "biu" else got, value)
        same = (
            (error == 0)
            | (np.isinf(got) & (got == value))
            | (np.isnan(got) & np.isnan(value))
            | expected.excuses(got)
        )
        overflowed = np.isinf(got) & (np.sign(got) * value + bound > expected.largest)
        ratio = np.where(same | overflowed, 0.0, error / bound)
    ratio[np.isnan(ratio)] = math.inf

    index = tuple(map(int, np.unravel_index(ratio.argmax(), ratio.shape)))
    worst, wrong = float(ratio[index]), int(np.count_nonzero(ratio > 1))
    if worst == 0:
        return Comparison(0.0, 0, f"all {value.size:,} elements are exact")
    verdict = (
        f"{wrong:,} of {value.size:,} elements are wrong" if wrong else f"all {value.size:,} elements agree"
    )
    return Comparison(
        worst,
        wrong,
        f"{verdict}; the worst, at {index}, is {got[index]:.9g} for {value[index]:.9g}, "
        f"{worst:.3g} of its bound of {bound[index]:.3g}",
    )
