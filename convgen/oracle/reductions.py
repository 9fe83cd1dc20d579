"""Means, softmax, argmax and norms."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.reductions import Argmax, GroupNorm, LayerNorm, Mean, Moments, Softmax
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import EPS, TINY, summation
from convgen.oracle.rule import Context, Result, exact, rule
from convgen.oracle.specials import of_mean

# Kernels sum a large set as a tree, so no term passes through more additions than this.
DEEPEST_SUM = 1024


@rule.register
def _mean(op: Mean, context: Context, x: Expected) -> Result:
    def mean(array: Array) -> Array:
        return np.asarray(array.mean(op.axes, keepdims=op.keepdim))

    terms = prod(x.value.shape[axis] for axis in op.axes)
    return of_mean(mean, terms, x, _summation(x, op.axes), context.limit())


@rule.register
def _argmax(op: Argmax, context: Context, x: Expected) -> Result:
    return exact(x.value.argmax(op.axes[0], keepdims=op.keepdim).astype(np.int32))


@rule.register
def _softmax(op: Softmax, context: Context, x: Expected) -> Result:
    exponents = x.value - x.value.max(op.axes, keepdims=True)
    powers = np.exp(exponents)
    value = powers / powers.sum(op.axes, keepdims=True)

    def bound() -> Array:
        # An absolute error in an exponent is a relative error in its power.
        relative = np.expm1(x.bound + (6 + 2 * np.minimum(-exponents, 200)) * EPS)
        # The total is rescaled whenever a larger cell turns up, which can double its error.
        of_total = (value * relative).sum(op.axes, keepdims=True) + 2 * _summation(x, op.axes)
        return np.asarray(value * (relative + of_total) / np.maximum(1 - of_total, 0) + TINY)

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


def _summation(x: Expected, axes: tuple[int, ...]) -> float:
    return summation(min(prod(x.value.shape[axis] for axis in axes), DEEPEST_SUM))
