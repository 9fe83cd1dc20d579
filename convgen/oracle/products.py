"""Convolutions, linear layers and batch norm."""

from collections.abc import Callable
from itertools import product
from math import prod

import numpy as np

from convgen.ir.conv import BatchNorm, Conv, ConvTranspose, Linear
from convgen.ir.dtypes import Array, DType
from convgen.ir.quantization import stored_parts
from convgen.ir.resampling import Upsample
from convgen.ir.weight import Weight
from convgen.oracle.comparison import NAN, Expected
from convgen.oracle.resampling import padded
from convgen.oracle.rounding import (
    EPS,
    LARGEST_FLOAT32,
    TFLOAT32_BITS,
    TINY,
    half_step,
    operand_error,
    operand_precision,
    summation,
    truncation_error,
)
from convgen.oracle.rule import Context, Result, rule
from convgen.oracle.specials import overflows

# Hopper's tensor cores keep about 14 bits of a float8 sum, for as long as it stays in them.
SHORT_SUMS = 2.0**-12


@rule.register
def _conv(op: Conv, context: Context, x: Expected) -> Result:
    batch, _, *sizes = context.shape
    window = op.window

    def convolve(array: Array, weight: Array) -> Array:
        grown = padded(array, ((0, 0), (0, 0), *window.padding), op.padding_mode)
        total = np.zeros((batch, *weight.shape[1:3], prod(sizes)))
        is_cell = padded(np.ones(array.shape[2:], bool), window.padding, op.padding_mode)
        for matrix, tap in zip(weight, np.ndindex(window.kernel), strict=True):
            axes = zip(tap, window.dilation, window.stride, sizes, strict=True)
            met = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes]
            products = _multiply(matrix, grown[:, :, *met])
            total += products if np.isfinite(matrix).all() else np.where(is_cell[*met].ravel(), products, 0)
        return total.reshape(context.shape)

    weight = context.weight(op.weight).reshape(op.groups, -1, op.weight.shape[1], window.taps)
    return _weighted_sum(context, convolve, x, weight.transpose(3, 0, 1, 2), op.bias, channel_axis=1)


@rule.register
def _conv_transpose(op: ConvTranspose, context: Context, x: Expected) -> Result:
    window = op.window
    landings = [
        [_landing(before - tap * dilation, stride, cells, size) for tap in range(kernel)]
        for kernel, stride, dilation, (before, _), cells, size in zip(
            window.kernel,
            window.stride,
            window.dilation,
            window.padding,
            x.value.shape[2:],
            context.shape[2:],
            strict=True,
        )
    ]

    def spread(array: Array, weight: Array) -> Array:
        total = np.zeros(context.shape)
        for matrix, landing in zip(weight, product(*landings), strict=True):
            sources, targets = zip(*landing, strict=True)
            cells = array[:, :, *sources]
            if cells.size:
                total[:, :, *targets] += _multiply(matrix, cells).reshape(len(array), -1, *cells.shape[2:])
        return total

    weight = context.weight(op.weight).reshape(op.groups, -1, op.weight.shape[1], window.taps)
    return _weighted_sum(context, spread, x, weight.transpose(3, 0, 2, 1), op.bias, channel_axis=1)


@rule.register
def _linear(op: Linear, context: Context, x: Expected) -> Result:
    def multiply(array: Array, weight: Array) -> Array:
        return np.asarray(array @ weight[0, 0].T)

    weight = context.weight(op.weight)[None, None]
    return _weighted_sum(context, multiply, x, weight, op.bias, channel_axis=len(context.shape) - 1)


@rule.register
def _batch_norm(op: BatchNorm, context: Context, x: Expected) -> Result:
    per_channel = (-1, *[1] * (x.value.ndim - 2))
    scale = _scale(op, context).reshape(per_channel)
    mean, bias = (context.weight(weight).reshape(per_channel) for weight in (op.mean, op.bias))
    value = (x.value - mean) * scale + bias

    def bound() -> Array:
        # Kernels compute x * scale + shift. Rounding these two, the product and the sum each cost EPS.
        return np.asarray(
            np.abs(scale) * (x.bound + 3 * EPS * x.size) + 2 * EPS * np.abs(bias - mean * scale)
        )

    return value, bound


def _scale(op: BatchNorm, context: Context) -> Array:
    return np.asarray(context.weight(op.weight) / np.sqrt(context.weight(op.variance) + op.eps))


def _landing(crop: int, stride: int, cells: int, size: int) -> tuple[slice, slice]:
    """The input cells i for which i * stride - crop lies in the output, and where they lie."""
    first, last = max(-(-crop // stride), 0), min((size - 1 + crop) // stride, cells - 1)
    if first > last:
        return slice(0), slice(0)
    return slice(first, last + 1), slice(first * stride - crop, last * stride - crop + 1, stride)


def _multiply(matrix: Array, cells: Array) -> Array:
    """[groups, outputs, inputs] by [batch, channels, ...], giving [batch, groups, outputs, pixels]."""
    groups, _, inputs = matrix.shape
    columns = cells.reshape(len(cells), groups, inputs, prod(cells.shape[2:]))
    return np.asarray(matrix * columns if inputs == 1 else matrix @ np.ascontiguousarray(columns))


def _weighted_sum(
    context: Context,
    apply: Callable[[Array, Array], Array],
    x: Expected,
    weight: Array,
    bias: Weight | None,
    channel_axis: int,
) -> Result:
    """`apply` is linear in the input and in the weight, which is [taps, groups, outputs, inputs]."""
    weight = np.ascontiguousarray(weight)
    per_channel = (-1, *[1] * (len(context.shape) - channel_axis - 1))
    shift = np.zeros(1) if bias is None else context.weight(bias).reshape(per_channel)
    value = apply(x.value, weight) + shift

    def sum_of_integers(relative: float) -> Array:
        """Exact, until it becomes a float32 and meets scales that were folded. In floats, up to 2^24."""
        total = 3 * EPS * np.abs(value)
        if x.bound.any():
            total += (1 + relative) * apply(x.bound, np.abs(weight))
        if context.rewrites_weights:
            sizes = apply(x.size, np.abs(weight))
            total += relative * sizes * (sizes > 2**24)
        return np.asarray(total)

    def bound() -> Array | Expected:
        relative = summation(weight.shape[0] * weight.shape[3]) + 2 * EPS
        stored = _stored_type(context)
        if stored is DType.FLOAT8_E4M3FN:
            relative += SHORT_SUMS
        elif stored and np.array_equal(x.value, np.clip(np.rint(x.value), -255, 255)):
            return sum_of_integers(relative)
        packing = np.zeros(()) if stored else _packing_error(context, weight, channel_axis)
        held, drift = np.abs(weight) + packing, input_error(x, context.node.dtype)
        total = apply(np.abs(x.value), packing + relative * held) + relative * np.abs(shift)
        if drift.any():
            total += apply(drift, (1 + relative) * held)
        total = np.asarray(total + TINY * (total > 0))
        holes = ~np.isfinite(weight)
        if not (holes.any() or np.isinf(x.value).any() or (total > relative * LARGEST_FLOAT32).any()):
            return total
        also = overflows(apply, x, held * (weight > 0), held * (weight < 0), context.limit())
        if holes.any():  # a kernel may multiply such a weight by a zero, where the formula has no term
            met = apply(np.ones(x.value.shape), holes * 1.0)
            also |= (met < holes.sum((0, 3)).reshape(per_channel)) * NAN
        if (vanishing := held * (np.abs(weight) <= packing)).any():  # an infinity times a packed zero
            also |= overflows(apply, x, vanishing, vanishing, context.limit()) & NAN
        return Expected(value, total, also=also if _sums_weights(context) else also * ~np.isnan(value))

    return value, bound


def _stored_type(context: Context) -> DType | None:
    """If it multiplies eight-bit numbers, before any scale."""
    parts = stored_parts(next(context.node.op.weights()))
    return DType(parts[0].holds) if parts else None


def _sums_weights(context: Context) -> bool:
    """Whether an upsampled cell's copies may meet one summed weight, so an infinity cannot cancel itself."""
    return context.rewrites_weights and isinstance(context.graph[context.node.inputs[0]].op, Upsample)


def input_error(x: Expected, dtype: DType) -> Array:
    if dtype is not DType.TFLOAT32:
        return x.bound
    return np.where(x.bound > 0, x.bound + x.size * 2.0**-TFLOAT32_BITS, truncation_error(x.value))


def _packing_error(context: Context, weight: Array, channel_axis: int) -> Array:
    dtype = context.node.dtype
    if not context.rewrites_weights:
        return operand_error(weight, dtype)
    # What is rounded is a multiple of the weight, or a sum of several, so only the precision is known.
    # A subnormal result has an absolute error instead, which a small scale makes large by comparison.
    unit = operand_precision(dtype)
    scale = _later_scale(context, weight.shape[1] * weight.shape[2]) if channel_axis == 1 else np.ones(1)
    floor = half_step(np.zeros(()), dtype) / np.abs(scale).reshape(-1, min(scale.size, weight.shape[2]), 1)
    return np.asarray(np.clip(floor, (unit + EPS) * np.abs(weight), np.abs(weight)))


def _later_scale(context: Context, channels: int) -> Array:
    """Of the batch norms that directly follow the node, and so may be folded into it."""
    graph, name, scale = context.graph, context.node.name, np.ones(channels)
    while len(readers := list(graph.flow.successors(name))) == 1:
        name, op = readers[0], graph[readers[0]].op
        if not isinstance(op, BatchNorm):
            break
        scale = scale * _scale(op, context)
    return scale
