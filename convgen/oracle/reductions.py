"""Reductions and norms."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.reductions import (
    AllTrue,
    AnyTrue,
    Argmax,
    Argmin,
    Cumsum,
    GroupNorm,
    LayerNorm,
    LogSoftmax,
    LogSumExp,
    Maximum,
    Mean,
    Minimum,
    Moments,
    Product,
    RmsNorm,
    Softmax,
    Sum,
    Variance,
)
from convgen.oracle.comparison import Expected
from convgen.oracle.doubles import running_sum
from convgen.oracle.integers import as_computed
from convgen.oracle.rounding import EPS, TINY, summation
from convgen.oracle.rule import Context, Result, exact, rule
from convgen.oracle.specials import of_mean

# Kernels sum a large set as a tree, so no term passes through more additions than this.
DEEPEST_SUM = 1024


@rule.register
def _mean(op: Mean, context: Context, x: Expected) -> Result:
    def mean(array: Array) -> Array:
        return np.asarray(array.mean(op.axes, keepdims=op.keepdim))

    return of_mean(mean, _cells(x, op.axes), x, _summation(x, op.axes), context.limit())


@rule.register
def _sum(op: Sum, context: Context, x: Expected) -> Result:
    (x,), total = as_computed(context, x), partial(np.sum, axis=op.axes, keepdims=op.keepdim)
    terms = {"cell": x, "magnitude": Expected(np.abs(x.value), x.bound), "square": _squared(x)}[op.term]
    if x.value.dtype == np.int64:
        return exact(total(terms.value))
    return of_mean(total, 1, terms, _summation(x, op.axes), context.limit())


@rule.register
def _cumsum(op: Cumsum, context: Context, x: Expected) -> Result:
    (x,), (axis,) = as_computed(context, x), op.axes
    if x.value.dtype == np.int64:
        return exact(x.value.cumsum(axis))
    if context.node.dtype is DType.FLOAT64:
        return running_sum(x, axis)
    return of_mean(partial(np.cumsum, axis=axis), 1, x, summation(x.value.shape[axis]), context.limit())


@rule.register
def _product(op: Product, context: Context, x: Expected) -> Result:
    (x,) = as_computed(context, x)
    if x.value.dtype == np.int64:
        return exact(x.value.prod(op.axes, keepdims=op.keepdim))

    def magnitude(cells: Array) -> Array:
        """By logarithms, since even float64 could overflow on the way."""
        return np.asarray(np.exp2(np.log2(np.abs(cells)).sum(op.axes, keepdims=op.keepdim)))

    value = magnitude(x.value) * np.copysign(1, x.value).prod(op.axes, keepdims=op.keepdim)
    return value, lambda: magnitude(x.size) * (1 + EPS) ** _cells(x, op.axes) - np.abs(value) + TINY


@rule.register
def _extreme(op: Maximum | Minimum, context: Context, x: Expected) -> Result:
    (x,), choose = as_computed(context, x), np.max if isinstance(op, Maximum) else np.min
    return choose(x.value, op.axes, keepdims=op.keepdim), lambda: x.bound.max(op.axes, keepdims=op.keepdim)


@rule.register
def _truth(op: AnyTrue | AllTrue, context: Context, x: Expected) -> Result:
    holds = np.any if isinstance(op, AnyTrue) else np.all
    return exact(np.asarray(holds(x.value != 0, op.axes, keepdims=op.keepdim)))


@rule.register
def _arg_extreme(op: Argmax | Argmin, context: Context, x: Expected) -> Result:
    find = np.argmax if isinstance(op, Argmax) else np.argmin
    return exact(find(x.value, op.axes[0], keepdims=op.keepdim).astype(np.int32))


@rule.register
def _variance(op: Variance, context: Context, x: Expected) -> Result:
    total, relative = partial(np.sum, axis=op.axes, keepdims=op.keepdim), _summation(x, op.axes)
    squares = total((x.value - x.value.mean(op.axes, keepdims=True)) ** 2)
    divisor = max(_cells(x, op.axes) - op.correction, 0)

    def bound() -> Array:
        # As in `_standardised`: the root of the squares moves no further than the cells do.
        moved = np.sqrt(total((x.bound + relative * x.size) ** 2))
        most = (np.sqrt(squares) + moved) ** 2 * (1 + relative + 4 * EPS)
        return np.asarray((most - squares + TINY * _cells(x, op.axes)) / divisor)

    return squares / divisor, bound


@rule.register
def _softmax(op: Softmax, context: Context, x: Expected) -> Result:
    exponents = x.value - x.value.max(op.axes, keepdims=True)
    powers = np.exp(exponents)
    value = powers / powers.sum(op.axes, keepdims=True)

    def bound() -> Array:
        relative, of_total = _errors_of_powers(x, exponents, op.axes)
        return np.asarray(value * (relative + of_total) / np.maximum(1 - of_total, 0) + TINY)

    return value, bound


@rule.register
def _log_softmax(op: LogSoftmax, context: Context, x: Expected) -> Result:
    exponents = x.value - x.value.max(op.axes, keepdims=True)
    logarithm, error = _log_of_powers(x, exponents, op.axes)
    value = exponents - logarithm
    return value, lambda: x.bound + error() + 2 * EPS * np.abs(value)


@rule.register
def _log_sum_exp(op: LogSumExp, context: Context, x: Expected) -> Result:
    largest = x.value.max(op.axes, keepdims=True)
    logarithm, error = _log_of_powers(x, x.value - largest, op.axes)
    value = np.where(np.isinf(largest), largest, largest + logarithm)
    return value.reshape(context.shape), lambda: (error() + EPS * np.abs(value)).reshape(context.shape)


@rule.register
def _rms_norm(op: RmsNorm, context: Context, x: Expected) -> Result:
    squares = _squared(x)
    padded = squares.value.mean(op.axes, keepdims=True) + op.eps
    value = x.value / np.sqrt(padded)

    def bound() -> Array:
        slack = squares.bound.mean(op.axes, keepdims=True) + (_summation(x, op.axes) + 8 * EPS) * padded
        error = x.size / np.sqrt(np.maximum(padded - slack, 0)) * (1 + 6 * EPS) - np.abs(value) + TINY
        # As in the frameworks, squares that overflow float32 leave zeros.
        return np.asarray(error + np.abs(value) * ((padded + slack) * _cells(x, op.axes) > context.limit()))

    return value, bound


@rule.register
def _layer_norm(op: LayerNorm, context: Context, x: Expected) -> Result:
    return _standardised(x, op.axes, op.eps)


@rule.register
def _group_norm(op: GroupNorm, context: Context, x: Expected) -> Result:
    sets = (context.shape[0], op.groups, prod(context.shape[1:]) // op.groups)
    value, bound = _standardised(Expected(x.value.reshape(sets), x.bound.reshape(sets)), (2,), op.eps)
    return value.reshape(context.shape), lambda: bound().reshape(context.shape)


def scales_and_shifts(op: Moments, x: Array, checkpoint: Mapping[str, Array]) -> Array:
    """In float64, to feed a kernel with. A kernel's own are judged by the norm that they give."""
    sets, shape = x.reshape(len(x), op.groups, -1), (*x.shape[:2], *[1] * (x.ndim - 2))

    def by_channel(of_set: Array) -> Array:
        return np.repeat(of_set, x.shape[1] // op.groups, axis=1).reshape(shape)

    with np.errstate(all="ignore"):
        scale = by_channel((np.ptp(sets, 2) != 0) / np.sqrt(sets.var(2) + op.eps))
        scale = scale * (op.weight.evaluate(checkpoint) if op.weight else 1)
        shift = (op.bias.evaluate(checkpoint) if op.bias else 0) - by_channel(sets.mean(2)) * scale
    return np.concatenate([scale, shift], axis=1)


def _standardised(x: Expected, axes: tuple[int, ...], eps: float) -> tuple[Array, Callable[[], Array]]:
    def mean(array: Array) -> Array:
        return np.asarray(array.mean(axes, keepdims=True))

    centred = x.value - mean(x.value)
    deviation = np.sqrt(mean(centred**2) + eps)
    value = centred / deviation

    def bound() -> Array:
        # A sound sum is exact for cells that are each slightly off. Neither the mean nor the deviation
        # moves by more than the root mean square of how far they are off.
        relative = _summation(x, axes)
        shift = np.sqrt(mean((x.bound + relative * x.size) ** 2))
        stretch = shift + (relative + 8 * EPS) * deviation
        return np.asarray((x.bound + shift + np.abs(value) * stretch) / np.maximum(deviation - stretch, 0))

    return value, bound


def _errors_of_powers(x: Expected, exponents: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The relative error of each cell's exponential, and that of their total."""
    powers = np.exp(exponents)
    # An absolute error in an exponent is a relative error in its power.
    relative = np.expm1(x.bound + (6 + 2 * np.minimum(-exponents, 200)) * EPS)
    of_terms = (powers * relative).sum(axes, keepdims=True) / powers.sum(axes, keepdims=True)
    # The total is rescaled whenever a larger cell turns up, which can double its error.
    return relative, of_terms + 2 * _summation(x, axes)


def _log_of_powers(x: Expected, exponents: Array, axes: tuple[int, ...]) -> tuple[Array, Callable[[], Array]]:
    value = np.log(np.exp(exponents).sum(axes, keepdims=True))

    def bound() -> Array:
        of_total = _errors_of_powers(x, exponents, axes)[1]
        return np.asarray(-np.log1p(-np.minimum(of_total, 1)) + 4 * EPS * value)

    return value, bound


def _squared(x: Expected) -> Expected:
    return Expected(x.value**2, x.bound * (np.abs(x.value) + x.size) + EPS * x.size**2 + TINY)


def _cells(x: Expected, axes: tuple[int, ...]) -> int:
    return prod(x.value.shape[axis] for axis in axes)


def _summation(x: Expected, axes: tuple[int, ...]) -> float:
    return summation(min(_cells(x, axes), DEEPEST_SUM))
