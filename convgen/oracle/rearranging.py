"""Ops that only move elements."""

import numpy as np

from convgen.ir.op import Arange, Constant, Elementwise
from convgen.ir.views import Concat, Reshape, Slice, Transpose
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import operand_error
from convgen.oracle.rule import Context, Result, moved, rule


@rule.register
def _constant(op: Constant, context: Context) -> Result:
    value = context.weight(op.value)
    dtype = context.node.dtype
    held = (
        Expected.exactly(dtype.store(value))
        if dtype.is_integer
        else Expected(value, operand_error(value, dtype))
    )
    return moved(lambda array: np.broadcast_to(array, context.shape), held)


@rule.register
def _arange(op: Arange, context: Context, samples: Expected) -> Result:
    numbers = Expected.exactly(np.arange(op.start, op.start + op.count, dtype=np.int32))
    return moved(lambda array: np.broadcast_to(array, context.shape), numbers)


@rule.register
def _elementwise(op: Elementwise, context: Context, x: Expected) -> Result:
    return moved(lambda array: np.broadcast_to(array, context.shape), x)


@rule.register
def _reshape(op: Reshape, context: Context, x: Expected) -> Result:
    return moved(lambda array: array.reshape(context.shape), x)


@rule.register
def _transpose(op: Transpose, context: Context, x: Expected) -> Result:
    return moved(lambda array: array.transpose(op.axes), x)


@rule.register
def _slice(op: Slice, context: Context, x: Expected) -> Result:
    return moved(lambda array: array.take(np.arange(op.start, op.stop, op.step), op.axis), x)


@rule.register
def _concat(op: Concat, context: Context, *parts: Expected) -> Result:
    return moved(lambda *arrays: np.concatenate(arrays, op.axis), *parts)
