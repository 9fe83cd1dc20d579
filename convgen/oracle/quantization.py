"""Float8, and the scales of eight-bit numbers."""

from dataclasses import replace

import numpy as np

from convgen.ir.dtypes import LARGEST_FLOAT8, Array, DType
from convgen.ir.quantization import decoded_by
from convgen.oracle.comparison import MINUS_INFINITY, NAN, PLUS_INFINITY, Expected
from convgen.oracle.rounding import EPS, finite, summation
from convgen.oracle.rule import Context, Result
from convgen.oracle.steps import combine

_SATURATED = ((PLUS_INFINITY, LARGEST_FLOAT8), (MINUS_INFINITY, -LARGEST_FLOAT8))


def as_float8(x: Expected) -> Expected:
    """The nearest, or another that the bound reaches."""

    def rounded(values: Array) -> Array:
        return DType.FLOAT8_E4M3FN.store(values).astype(np.float64)

    value = rounded(x.value)
    ends = [x.value - x.bound, x.value + x.bound]
    ends += [np.where(x.also & bit, end, x.value) for bit, end in _SATURATED]
    bound = np.max([finite(np.abs(rounded(end) - value)) for end in ends], axis=0)
    return Expected(value, bound, also=x.also & NAN)


def off_center_error(context: Context) -> float:
    """A dequantized tensor's mean may be taken of the stored numbers, and lose its zero point only then."""
    graph = context.graph
    real = graph[context.node.inputs[0]]
    coding = decoded_by(real, graph[real.inputs[0]]) if real.inputs else None
    if not coding or not coding.zero_point:
        return 0
    return summation(2**10) * float(np.abs(context.weight(coding.zero_point * coding.scale)).max())


def rescale(operator: str, x: Expected, scale: Expected) -> Result:
    """Kernels may round a scale's reciprocal, or its quotient with another."""
    return combine(operator, x, replace(scale, bound=scale.bound + 2 * EPS * scale.value))
