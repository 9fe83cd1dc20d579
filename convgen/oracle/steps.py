"""Activations and arithmetic, element by element."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from convgen.ir.dtypes import Array
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import EPS, TINY
from convgen.oracle.rule import Result


@dataclass(frozen=True)
class Curve:
    exact: Callable[..., Array]  # of x and the parameters
    error: Callable[..., Array | float]  # in float32, in units of EPS; of |x|, |y| and the parameters
    lowest_at: float | None = None  # where it turns, if it is not monotonic
    waves: bool = False  # between -1 and 1, with a slope of at most 1
    poles_at: float | None = None  # and at every multiple of pi from there


def _gelu(x: Array) -> Array:
    tails = np.fromiter(map(math.erfc, (x.ravel() / -math.sqrt(2)).tolist()), np.float64, x.size)
    return np.asarray(x * tails.reshape(x.shape) / 2)


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


def _logistic_error(x: Array, y: Array) -> Array:
    """The fast exponential errs by 2 + 1.17 |x| units in the last place, and past |x| = 87 gives up."""
    return np.asarray((10 + 2.5 * np.minimum(x, 100)) * y + 100 * TINY / EPS)


def _four_units(x: Array, y: Array) -> Array:
    return np.asarray(8 * y + TINY / EPS)


CURVES = {
    "relu": Curve(lambda x: np.maximum(x, 0), lambda x, y: 0.0),
    "clip": Curve(lambda x, low, high: np.minimum(np.maximum(x, low), high), lambda x, y, *_: y * (x != y)),
    "leaky_relu": Curve(
        lambda x, slope: np.where(x < 0, x * slope, x), lambda x, y, _: 3 * y + TINY / EPS, lowest_at=0.0
    ),
    "sigmoid": Curve(lambda x: 1 / (1 + np.exp(-x)), _logistic_error),
    "tanh": Curve(np.tanh, lambda x, y: 6 * y),
    "silu": Curve(lambda x: x / (1 + np.exp(-x)), _logistic_error, lowest_at=-1.2784645),
    # Both add 1 to a value near -1 where x is negative, so the error goes with x.
    "gelu": Curve(_gelu, lambda x, y: 6 * x + TINY / EPS, lowest_at=-0.7517915),
    "gelu_tanh": Curve(_gelu_tanh, lambda x, y: 8 * x + TINY / EPS, lowest_at=-0.7524614),
    "hardswish": Curve(
        lambda x: x * np.clip(x + 3, 0, 6) / 6, lambda x, y: 5 * y + TINY / EPS, lowest_at=-1.5
    ),
    "hardsigmoid": Curve(
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), lambda x, y, alpha, beta: 3 + 4 * abs(beta)
    ),
    "elu": Curve(
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        lambda x, y, _: 4 * y + TINY / EPS,
        lowest_at=0.0,
    ),
    "celu": Curve(
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x / alpha), x),
        lambda x, y, alpha: (10 + (2 * x / -alpha if alpha < 0 else 0)) * y + (1 + abs(alpha)) * TINY / EPS,
    ),
    "selu": Curve(
        lambda x: 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x),
        lambda x, y: 8 * y + TINY / EPS,
    ),
    "softsign": Curve(lambda x: x / (1 + np.abs(x)), lambda x, y: 3 * y + TINY / EPS),
    "logsigmoid": Curve(lambda x: -np.logaddexp(-x, 0), lambda x, y: 8 * y + TINY / EPS),
    "softplus": Curve(lambda x: np.logaddexp(x, 0), lambda x, y: 8 * y + TINY / EPS),
    "erf": Curve(np.vectorize(math.erf, [float]), lambda x, y: 4 * y + TINY / EPS),
    "exp": Curve(np.exp, lambda x, y: 4 * y + TINY / EPS),
    "sqrt": Curve(np.sqrt, lambda x, y: y),
    # CUDA's guide gives each of these as within one or two units in the last place.
    "expm1": Curve(np.expm1, lambda x, y: 4 * y + TINY / EPS),
    "log": Curve(np.log, lambda x, y: 4 * y),
    "log1p": Curve(np.log1p, lambda x, y: 4 * y + TINY / EPS),
    "rsqrt": Curve(lambda x: 1 / np.sqrt(x), lambda x, y: 4 * y),
    "sin": Curve(np.sin, lambda x, y: 4 * y + TINY / EPS, waves=True),
    "cos": Curve(np.cos, lambda x, y: 4 * y, waves=True),
    "log2": Curve(np.log2, lambda x, y: 4 * y),
    "log10": Curve(np.log10, lambda x, y: 4 * y),
    # And these as within four.
    "tan": Curve(np.tan, _four_units, poles_at=math.pi / 2),
    "cosh": Curve(np.cosh, _four_units, lowest_at=0.0),
    "erfc": Curve(np.vectorize(math.erfc, [float]), _four_units),
    **{name: Curve(getattr(np, name), _four_units) for name in ("asin", "acos", "atan")},
    **{name: Curve(getattr(np, name), _four_units) for name in ("sinh", "asinh", "acosh", "atanh")},
    # These are exact.
    "trunc": Curve(np.trunc, lambda x, y: 0.0),
    "abs": Curve(np.abs, lambda x, y: 0.0, lowest_at=0.0),
    "neg": Curve(np.negative, lambda x, y: 0.0),
    "not": Curve(lambda x: 1 - x, lambda x, y: 0.0),
    "sign": Curve(np.sign, lambda x, y: 0.0),
    "floor": Curve(np.floor, lambda x, y: 0.0),
    "ceil": Curve(np.ceil, lambda x, y: 0.0),
    "round": Curve(np.rint, lambda x, y: 0.0),
}


def activate(name: str, parameters: Sequence[float], x: Expected) -> Result:
    curve = CURVES[name]
    y = curve.exact(x.value, *parameters)

    def bound() -> Array:
        # Over an interval, a curve is farthest from y at an end or where it turns.
        spread = np.zeros_like(y)
        if curve.waves:
            spread = spread + np.minimum(x.bound, 2)
        elif x.bound.any():
            low, high = x.value - x.bound, x.value + x.bound
            turns = [] if curve.lowest_at is None else [np.clip(curve.lowest_at, low, high)]
            for point in (low, high, *turns):
                spread = np.fmax(spread, np.abs(curve.exact(point, *parameters) - y))
            if curve.poles_at is not None:
                first, last = (np.floor((end - curve.poles_at) / math.pi) for end in (low, high))
                spread = np.where(first < last, np.inf, spread)
        return np.asarray(spread + EPS * curve.error(np.abs(x.value), np.abs(y) + spread, *parameters))

    return y, bound


def combine(operator: str, left: Expected, right: Expected) -> Result:
    a, b = left.value, right.value
    match operator:
        case "add":
            y = a + b
        case "sub":
            y = a - b
        case "mul":
            y = a * b
        case "div":
            y = a / b
        case "prelu":
            y = np.where(a < 0, a * b, a)

    def bound() -> Array:
        spread = _spread(operator, left, right, y)
        return np.asarray(spread + EPS * (np.abs(y) + spread) + TINY * ((y != 0) | (spread > 0)))

    return y, bound


def power(base: Expected, exponent: Expected) -> Result:
    y = base.value**exponent.value

    def bound() -> Array:
        # On each side of zero it is monotonic in both. CUDA's is within four units in the last place.
        low, high = base.value - base.bound, base.value + base.bound
        exponents = (exponent.value - exponent.bound, exponent.value, exponent.value + exponent.bound)
        spread = np.zeros_like(y)
        for a, b in product((low, high, np.clip(0, low, high)), exponents):
            spread = np.fmax(spread, np.abs(a**b - y))
        return np.asarray(spread + 8 * EPS * (np.abs(y) + spread) + TINY)

    return y, bound


def divide_whole(name: str, a: Expected, b: Expected) -> Result:
    """A whole quotient, or what it leaves. Both jump where the operands' errors reach another quotient."""
    y = getattr(np, name)(a.value, b.value)

    def bound() -> Array:
        ratio = a.value / b.value
        reach = _spread("div", a, b, ratio)
        # The margin is for this division's own rounding.
        reach = np.where(a.bound + b.bound > 0, reach + 2.0**-50 * np.abs(ratio) + TINY, 0)
        whole = np.trunc if name == "fmod" else np.floor
        jumps = whole(ratio + reach) - whole(ratio - reach)
        if name == "floor_divide":  # float32 finds it exactly while there are bits to spare
            return np.asarray(jumps + np.where(np.abs(y) + jumps < 2**21, 0, 8 * EPS * (np.abs(y) + jumps)))
        spread = np.where(jumps > 0, np.abs(y) + b.size, a.bound + np.abs(whole(ratio)) * b.bound)
        return np.asarray(spread + (name == "remainder") * EPS * (np.abs(y) + spread))

    return y, bound


def angle(a: Expected, b: Expected) -> Result:
    """Of the point (b, a). It jumps across the negative axis, where the sign of a zero decides."""
    y = np.arctan2(a.value, b.value)

    def bound() -> Array:
        share = np.hypot(a.bound, b.bound) / np.hypot(a.value, b.value)
        jumps = (share >= 1) | ((np.abs(a.value) <= a.bound) & (b.value <= b.bound))
        spread = np.where(jumps, 2 * math.pi, np.arcsin(share))
        return np.asarray(spread + 8 * EPS * (np.abs(y) + spread) + TINY)

    return y, bound


def length(a: Expected, b: Expected) -> Result:
    y, spread = np.hypot(a.value, b.value), np.hypot(a.bound, b.bound)
    return y, lambda: np.asarray(spread + 8 * EPS * (y + spread) + TINY)


def _spread(operator: str, left: Expected, right: Expected, y: Array) -> Array:
    """How far the operands' own errors can move the result."""
    match operator:
        case "add" | "sub":
            spread = left.bound + right.bound
        case "mul":
            spread = left.bound * right.size + np.abs(left.value) * right.bound
        case "div":
            least = np.maximum(np.abs(right.value) - right.bound, 0)
            spread = (left.bound + np.abs(y) * right.bound) / least
        case "prelu":
            spread = left.bound * np.maximum(right.size, 1) + np.abs(left.value) * right.bound
    return np.asarray(spread)
