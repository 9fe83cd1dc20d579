"""The gradients of a convolution's parameters."""

from math import prod

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.gradients import ConvBiasGrad, ConvWeightGrad
from convgen.oracle.comparison import NAN, Expected
from convgen.oracle.products import input_error
from convgen.oracle.resampling import padded
from convgen.oracle.rounding import EPS, LARGEST_FLOAT32, TINY, summation
from convgen.oracle.rule import Context, Result, rule
from convgen.oracle.specials import overflows


@rule.register
def _conv_weight_grad(op: ConvWeightGrad, context: Context, x: Expected, dy: Expected) -> Result:
    window, (batch, _, *sizes), shape = op.window, dy.value.shape, context.shape

    def by_group(array: Array) -> Array:
        """[groups, channels of one, batch and pixels]."""
        return array.swapaxes(0, 1).reshape(op.groups, -1, batch * prod(sizes))

    def correlate(cells: Array, slopes: Array) -> Array:
        grown = padded(cells, ((0, 0), (0, 0), *window.padding), op.padding_mode)
        is_cell = padded(np.ones(cells.shape[2:], bool), window.padding, op.padding_mode)
        total = np.zeros(shape)
        for tap in np.ndindex(window.kernel):
            axes = zip(tap, window.dilation, window.stride, sizes, strict=True)
            met = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes]
            products = by_group(np.where(is_cell[*met], slopes, 0)) @ by_group(grown[:, :, *met]).swapaxes(
                1, 2
            )
            total[:, :, *tap] = products.reshape(shape[:2])
        return total

    value = correlate(x.value, dy.value)

    def bound() -> Array | Expected:
        a, b = (Expected(each.value, input_error(each, op.dtype)) for each in (x, dy))
        relative = summation(batch * prod(sizes)) + EPS
        total = correlate(a.bound + relative * a.size, b.size) + correlate(np.abs(a.value), b.bound)
        total = np.asarray(total + TINY * (total > 0))
        in_x, in_dy = (_over_each_channel(~np.isfinite(each.value)) > 0 for each in (a, b))
        if not (in_x.any() or in_dy.any() or (total > relative * LARGEST_FLOAT32).any()):
            return total
        positive, negative = (np.maximum(sign * b.value + b.bound, 0) for sign in (1, -1))
        also = overflows(correlate, a, positive, negative, context.limit())
        # At an edge a kernel may multiply such a cell by a zero. That reaches any tap, but no other channel.
        spoilt = in_dy.reshape(op.groups, -1, 1) | in_x.reshape(op.groups, 1, -1)
        also = also | spoilt.reshape(*shape[:2], *[1] * window.rank) * NAN
        return Expected(value, total, also=also * ~np.isnan(value))

    return value, bound


@rule.register
def _conv_bias_grad(op: ConvBiasGrad, context: Context, dy: Expected) -> Result:
    value = _over_each_channel(dy.value)

    def bound() -> Expected:
        total = _over_each_channel(dy.bound + summation(dy.value.size // value.size) * dy.size)
        also = overflows(
            lambda a, by: _over_each_channel(a * by), dy, np.ones(1), np.zeros(1), context.limit()
        )
        return Expected(value, total, also=also * ~np.isnan(value))

    return value, bound


def _over_each_channel(array: Array) -> Array:
    return np.asarray(array.sum((0, *range(2, array.ndim))))
