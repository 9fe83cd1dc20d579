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


def integer_literal(value: int) -> str:
    """An i64. C reads a minus sign apart from its number, so the least one cannot be written plainly."""
    return f"({value + 1}ll - 1)" if value == -(2**63) else f"{value:d}ll"
