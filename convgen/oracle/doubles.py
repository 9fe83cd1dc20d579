"""Float64. The oracle has no wider type, so it takes the same steps, and an exact one must match."""

from collections.abc import Callable
from functools import partial

import numpy as np

from convgen.ir.doubles import APPROXIMATE, DoubleMap
from convgen.ir.dtypes import Array, DType
from convgen.ir.expr import Call, Number, Variable
from convgen.oracle.comparison import Expected
from convgen.oracle.rule import Context, Result, exact, rule
from convgen.oracle.steps import CURVES

# CUDA's guide gives each function as within five units in the last place. The rest is for the host's own.
_UNITS = 8
_EPS = 2.0**-53

# Every other primitive is NumPy's function of its name.
_STEPS: dict[str, Callable[..., Array]] = {
    **{name: CURVES[name].exact for name in ("erf", "erfc", "rsqrt", "round", "neg")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
    # NumPy leaves open which of two zeros it gives.
    "minimum": lambda a, b: np.asarray(np.where((a < b) | np.isnan(a), a, b)),
    "maximum": lambda a, b: np.asarray(np.where((a > b) | np.isnan(a), a, b)),
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
}


@rule.register
def _double_map(op: DoubleMap, context: Context, *inputs: Expected) -> Result:
    """It is never fused, so a check knows its inputs as they are stored. Only a constant is yet to round."""
    types, dtype = [context.graph[name].dtype for name in context.node.inputs], context.node.dtype

    def of_leaf(leaf: Number | Variable) -> Array:
        if isinstance(leaf, Number):
            return np.asarray(leaf.value, np.float64)
        x, held = inputs[int(leaf.name)], types[int(leaf.name)]
        return np.where(x.bound > 0, held.operand(x.value), held.store(x.value)).astype(np.float64)

    def of_call(part: Call, arguments: list[Array]) -> Array:
        return np.asarray((_STEPS.get(part.function) or getattr(np, part.function))(*arguments), np.float64)

    value = np.broadcast_to(op.expr.fold(of_leaf, of_call), context.shape)
    if isinstance(op.expr, Call) and op.expr.function in APPROXIMATE:
        return value, lambda: _UNITS * np.spacing(np.abs(value))
    if dtype.is_integer or dtype is DType.FLOAT64:
        return exact(dtype.store(value))
    single = DType.FLOAT32.store(value)
    return exact(np.where(np.isfinite(single), single, value))  # so that an overflow shows


def running_sum(x: Expected, axis: int) -> Result:
    """The kernel adds in one order and NumPy in another. Each may round once for every term."""
    total = partial(np.cumsum, axis=axis)
    return total(x.value), lambda: total(x.bound) + 2 * _EPS * total(np.ones(x.value.shape)) * total(x.size)
