"""Integers, which are exact, and what the way to and from floats does to them."""

import numpy as np

from convgen.ir.dtypes import DType
from convgen.oracle.comparison import MINUS_INFINITY, NAN, PLUS_INFINITY, Expected, distance
from convgen.oracle.rounding import stored_error


def as_float(x: Expected) -> Expected:
    """As a kernel reads it into a float32."""
    if x.value.dtype.kind not in "biu":
        return x
    value = x.value.astype(np.float64)
    return Expected(value, x.bound + stored_error(value, DType.FLOAT32))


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
