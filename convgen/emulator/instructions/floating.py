"""Floating-point arithmetic: computed in float64, then rounded once. `.approx` is as good as exact."""

from collections.abc import Callable

import numpy as np

from convgen.emulator.decoder import Decoder, Run, handles
from convgen.emulator.lanes import Fault
from convgen.emulator.scalars import FLOATS, ROUNDINGS, TYPES, Array, flush, narrow, saturate, split


def _sum(a: Array, b: Array) -> Array:
    """a + b, made odd where it is inexact, so that a second rounding in any direction is right."""
    total = a + b
    recovered = total - a
    error = (a - (total - recovered)) + (b - recovered)
    inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


def _fma32(a: Array, b: Array, c: Array) -> Array:
    """The hottest instruction of float32 kernels. It rounds twice, which shows about once in 2^29 times."""
    total: Array = a.astype(np.float64) * b + c
    return total.astype(np.float32)


def _fma64(a: Array, b: Array, c: Array) -> Array:
    """Dekker's exact product. Where splitting overflows, the plain result stands."""
    a_high, b_high = ((scaled := x * (2**27 + 1)) - (scaled - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    recovered = total - product
    rest = _sum((product - (total - recovered)) + (c - recovered), error)
    result: Array = np.where(np.isfinite(rest) & (rest != 0), total + rest, total)
    return result


def _extreme(largest: bool, keeps_nan: bool) -> Callable[[Array, Array], Array]:
    functions = (np.minimum, np.maximum) if keeps_nan else (np.fmin, np.fmax)

    def function(a: Array, b: Array) -> Array:
        result: Array = functions[largest](a, b)
        if np.count_nonzero(tied := a == b):  # -0 is below +0
            return np.where(tied, np.where(np.signbit(a) == largest, b, a), result)
        return result

    return function


EXACT: dict[str, tuple[int, Callable[..., Array]]] = {
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "copysign": (2, lambda sign, size: np.copysign(size, sign)),
    "add": (2, _sum),
    "sub": (2, lambda a, b: _sum(a, -b)),
    "mul": (2, np.multiply),
    "fma": (3, lambda a, b, c: _sum(a * b, c)),
    "mad": (3, lambda a, b, c: _sum(a * b, c)),
    "div": (2, np.divide),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "ex2": (1, np.exp2),
    "lg2": (1, np.log2),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tanh": (1, np.tanh),
}
# With rounding to nearest, these need no wider type.
NATIVE: dict[str, Callable[..., Array]] = {
    **{name: EXACT[name][1] for name in ("abs", "neg", "copysign", "mul", "div", "rcp", "sqrt")},
    "add": np.add,
    "sub": np.subtract,
}


@handles(*EXACT, "min", "max", types=FLOATS)
def arithmetic(d: Decoder) -> Run:
    name, rounding = d.need(*FLOATS), d.take(*ROUNDINGS) or "rn"
    approximate = d.take("approx", "full")
    if d.name in ("min", "max"):
        count = max(2, len(d.operands(3, 4)) - 1)
        pairwise = _extreme(d.name == "max", bool(d.take("NaN")))
        exact: Callable[..., Array] = pairwise if count == 2 else lambda a, b, c: pairwise(pairwise(a, b), c)
        native: Callable[..., Array] | None = exact
    else:
        (count, exact), native = EXACT[d.name], NATIVE.get(d.name)
    if d.name in ("fma", "mad"):
        native = _fma64 if name == "f64" else _fma32
    if d.name == "div" and approximate == "approx":  # a reciprocal below the normal numbers is lost
        exact, native = lambda a, b: np.where(abs(b) > 2.0**126, a * 0 * np.sign(b), a / b), None
    if name == "f64" and rounding != "rn":
        raise Fault(f"the modifier .{rounding} is not supported for float64")
    flushes, limit = d.take("ftz"), d.take("sat", "relu")
    if (
        native
        and name in ("f32", "f64")
        and rounding == "rn"
        and not limit
        and not (flushes and name == "f32")
    ):
        return d.compute(native, name, *[name] * count)

    dtype, paired = TYPES[name.removesuffix("x2")], name.endswith("x2")

    def function(*inputs: Array) -> Array:
        values = [split(value, dtype) if paired else value for value in inputs]
        result = exact(*[(flush(value) if flushes else value).astype(np.float64) for value in values])
        if limit:
            result = saturate(result) if limit == "sat" else np.maximum(result, 0)
        result = narrow(result, dtype, rounding)
        result = flush(result) if flushes else result
        return np.ascontiguousarray(result).view(np.uint32)[..., 0] if paired else result

    return d.compute(function, name, *[name] * count)


@handles("testp")
def classify(d: Decoder) -> Run:
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & (flush(a) == a),
        "subnormal": lambda a: np.isfinite(a) & (flush(a) != a),
    }
    return d.compute(tests[d.need(*tests)], "pred", d.need("f32", "f64"))
