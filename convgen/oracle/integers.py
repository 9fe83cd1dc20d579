"""Integers, which are exact, and what the way to and from floats does to them."""

from collections.abc import Callable

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.expr import BITWISE, Call, Number, Variable
from convgen.ir.integers import IntegerMap
from convgen.oracle.comparison import MINUS_INFINITY, NAN, PLUS_INFINITY, Expected, distance
from convgen.oracle.rounding import stored_error
from convgen.oracle.rule import Context, Result, rule


def _quotient(a: Array, b: Array) -> Array:
    floor, rest = np.divmod(a, np.where(b == 0, 1, b))
    return np.where(b == 0, DType.INT64.store(a / 0.0), floor + ((rest != 0) & (floor < 0)))


def _power(base: Array, exponent: Array) -> Array:
    return np.where(
        exponent < 0, (np.abs(base) == 1) * base ** (exponent % 2), base ** np.maximum(exponent, 0)
    )


_ON_BITS: dict[str, Callable[..., Array]] = {name: getattr(np, name) for name in BITWISE}
_ON_INTEGERS: dict[str, Callable[..., Array]] = {
    **{"remainder": np.remainder, "fmod": np.fmod, "pow": _power, **_ON_BITS},
    "floor_divide": lambda a, b: np.where(b == 0, _quotient(a, b), a // b),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _quotient, "neg": np.negative},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
    **{"abs": np.abs, "sign": np.sign, "minimum": np.minimum, "maximum": np.maximum, "where": np.where},
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
}


@rule.register
def _integer_map(op: IntegerMap, context: Context, *inputs: Expected) -> Result:
    def of_leaf(leaf: Number | Variable) -> Array:
        return np.asarray(leaf.value if isinstance(leaf, Number) else inputs[int(leaf.name)].value, np.int64)

    def of_call(part: Call, arguments: list[Array]) -> Array:
        return np.asarray(_ON_INTEGERS[part.function](*arguments), np.int64)

    value = np.broadcast_to(op.expr.fold(of_leaf, of_call), context.shape)
    # It is never fused, so a check knows its inputs exactly.
    return value.astype(context.node.dtype.numpy) if op.wraps else value, lambda: np.zeros(context.shape)


def on_bits(name: str, a: Expected, b: Expected) -> Result:
    """Of floats. An operand that may truncate to another integer may change any bit."""
    left, right = (as_integer(x, DType.INT64) for x in (a, b))
    y = as_float(Expected.exactly(np.asarray(_ON_BITS[name](left.value, right.value))))
    return y.value, lambda: np.where(left.bound + right.bound > 0, 2.0**64, y.bound)


def as_float(x: Expected) -> Expected:
    """As a kernel reads it into a float32."""
    if x.value.dtype.kind not in "biu":
        return x
    value = x.value.astype(np.float64)
    return Expected(value, x.bound + stored_error(value, DType.FLOAT32))


def as_computed(context: Context, *inputs: Expected) -> list[Expected]:
    """In int64 where integers give integers, or else as floats."""
    if context.node.dtype.is_integer and all(x.value.dtype.kind in "biu" for x in inputs):
        return [Expected(x.value.astype(np.int64), x.bound) for x in inputs]
    return list(map(as_float, inputs))


def as_integer(x: Expected, dtype: DType) -> Expected:
    """A float that is not known exactly may land on any integer that its bound reaches."""
    value = dtype.store(x.value)
    if x.value.dtype.kind in "biu":
        return Expected(value, x.bound)
    slack = x.bound + stored_error(x.value, DType.FLOAT32)
    turnouts = [x.value - slack, x.value + slack, np.where(np.abs(x.value) <= slack, 0.0, x.value)]
    for bit, special in ((NAN, np.nan), (PLUS_INFINITY, np.inf), (MINUS_INFINITY, -np.inf)):
        turnouts.append(np.where(x.also & bit, special, x.value))
    return Expected(value, np.max([distance(dtype.store(each), value) for each in turnouts], axis=0))
