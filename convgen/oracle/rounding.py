"""How far each number format can stray from an exact value."""

from math import sqrt
from typing import Any

import ml_dtypes
import numpy as np

from convgen.ir.dtypes import Array, DType

# The relative error of one float32 operation. One unit in the last place is at most twice this.
EPS = 2.0**-24
# The least normal float32. Fast instructions flush what is smaller to zero.
TINY = 2.0**-126
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
TFLOAT32_BITS = 10


def largest(dtype: DType) -> float:
    return float(dtype.limits[1] if dtype.is_integer else _format(dtype).max)


def summation(terms: int) -> float:
    """The error of a float32 sum, in any order, relative to the sum of its terms' sizes.

    Errors of either sign grow with the square root. Truncation, as in tensor cores, grows linearly.
    """
    return (4 * sqrt(terms) + terms / 4) * EPS


def half_step(size: Array, dtype: DType) -> Array:
    """Half the gap between the stored values next to `size`."""
    info = _format(dtype)
    _, exponent = np.frexp(np.maximum(size, float(info.smallest_normal)))
    return np.asarray(np.ldexp(1.0, exponent - info.nmant - 2))


def stored_error(value: Array, dtype: DType) -> Array:
    """What storing an exact value changes."""
    return finite(np.abs(value - dtype.store(value).astype(np.float64)))


def operand_error(value: Array, dtype: DType) -> Array:
    """What packing an exact weight changes."""
    return finite(np.abs(value - dtype.operand(value).astype(np.float64)))


def operand_precision(dtype: DType) -> float:
    """The most that rounding changes a normal operand, relative to its size."""
    return 2.0 ** -(TFLOAT32_BITS + 1) if dtype is DType.TFLOAT32 else float(half_step(np.ones(()), dtype))


def truncation_error(value: Array) -> Array:
    """What a tfloat32 product drops from a float32. Rounding to nearest loses no more."""
    dropped = np.uint32(2 ** (23 - TFLOAT32_BITS) - 1)
    kept = (value.astype(np.float32).view(np.uint32) & ~dropped).view(np.float32)
    return finite(np.abs(value - kept))


def finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0.0)


def _format(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
