"""Numbers as CUDA text."""

import math

import numpy as np


def float_literal(value: float) -> str:
    """Exactly the nearest float32. NVRTC has no INFINITY or NAN."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isfinite(single):
        return f"{single!s}f"
    return f"__uint_as_float({single.view(np.uint32):#x}u)"


def double_literal(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return f"__longlong_as_double({np.float64(value).view(np.uint64):#x}ull)"


def integer_literal(value: int) -> str:
    """An i64. C reads a minus sign apart from its number, so the least one cannot be written plainly."""
    return f"({value + 1}ll - 1)" if value == -(2**63) else f"{value:d}ll"
