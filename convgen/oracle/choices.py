"""Steps that choose, and so add no error of their own."""

from collections.abc import Callable

import numpy as np

from convgen.ir.dtypes import Array
from convgen.oracle.comparison import Expected
from convgen.oracle.rule import Result

_TESTS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


def comparison(name: str, a: Expected, b: Expected) -> Result:
    """1 or 0. Where the two sides are within their bounds of each other, either is right."""

    def bound() -> Array:
        reach = a.bound + b.bound
        return np.asarray((reach > 0) & (np.abs(a.value - b.value) <= reach), np.float64)

    return np.asarray(_TESTS[name](a.value, b.value), np.float64), bound


def with_itself(name: str, x: Expected) -> Result:
    """A comparison that tells only whether it is a NaN."""
    return comparison(name, *[Expected.exactly(x.value)] * 2)


def copysign(size: Expected, sign: Expected) -> Result:
    """The sign of a zero or a NaN is not followed, so either is right."""
    is_sure = np.abs(sign.value) > sign.bound
    return np.copysign(size.value, sign.value), lambda: np.where(is_sure, size.bound, 2 * size.size)


def extreme(choose: Callable[[Array, Array], Array], a: Expected, b: Expected) -> Result:
    y = choose(a.value, b.value)

    def bound() -> Array:
        low, high = (choose(a.value + side * a.bound, b.value + side * b.bound) for side in (-1, 1))
        # Bounds too small to move a float64 still count.
        chosen = np.where(y == a.value, a.bound, b.bound)
        return np.asarray(np.fmax(np.fmax(y - low, high - y), np.minimum(chosen, np.spacing(np.abs(y)))))

    return y, bound


def where(condition: Expected, a: Expected, b: Expected) -> Result:
    """A condition that is in doubt is tried both ways, as one of `specials.doubts`."""
    holds = condition.value != 0
    return np.where(holds, a.value, b.value), lambda: np.where(holds, a.bound, b.bound)
