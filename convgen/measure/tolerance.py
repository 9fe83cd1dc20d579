"""How far a right kernel may lie from its plain form, beyond what the order of a sum allows."""

from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from typing import Any

from convgen.compiler.lowering.piece import Piece
from convgen.ir.dtypes import DType
from convgen.ir.expr import JUMPS, PARTIAL, POLES, Call, Number
from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.matmul import Attention, Matmul
from convgen.kernels.core.task import Load, Task

# Of one operand. That of tfloat32 allows for the rounded queries and keys too.
_ROUNDING = {DType.FLOAT16: 2**-11, DType.BFLOAT16: 2**-8, DType.TFLOAT32: 2**-8}
_LAST_PLACE = {DType.FLOAT16: 2**-10, DType.BFLOAT16: 2**-7, DType.TFLOAT32: 2**-10}
# A value that passes between stages may round the other way. The largest are about this many times the usual.
_LARGEST = 8
# Tensor cores truncate each addition, which a sum over a whole batch feels. Splits keep that bounded.
_TRUNCATION, _MOST_TRUNCATION = 2**-26, 1e-2
_ERRATIC_OUTLIERS = 0.25
# The share of an eight-bit product's results that lie so near a tie that they may round the other way.
_NEAR_TIES = {DType.INT8: 1e-3, DType.UINT8: 1e-3, DType.FLOAT8_E4M3FN: 0.02}


@dataclass(frozen=True)
class Tolerance:
    rounding: float = 0  # as a share of the results' root mean square
    outliers: float = 0  # the share of the elements that may differ all the same


def tolerance_of(piece: Piece) -> Tolerance:
    tasks = [part.task for part in piece.parts or [piece]]
    passed = sum(
        max(_LAST_PLACE.get(task.output.dtype, 0), _LAST_PLACE.get(reader.dtype, 0))
        for task, reader in pairwise(tasks)
    )
    ties = sum(_NEAR_TIES[task.dtype] for task in tasks if task.in_eight_bits)
    outliers = _ERRATIC_OUTLIERS if is_erratic(piece) else ties
    return Tolerance(
        sum(map(_of_operands, tasks)) + sum(map(_of_long_sum, tasks)) + _LARGEST * passed, outliers
    )


def is_erratic(piece: Piece) -> bool:
    """Whether, on random data, two right kernels could differ without limit, or both give NaN."""
    tasks = [part.task for part in piece.parts or [piece]]
    calls = [call for task in tasks for call in task.epilogue.calls]
    for op in (task.op for task in tasks):
        if isinstance(op, Attention) and op.zeroed_rows == "none":  # a random mask may then give NaN
            calls += op.scores.calls
    if piece.task.in_eight_bits:
        return any(_magnifies_rounding(call) for call in calls if not _quantizes(call))
    return any(map(_magnifies_rounding, calls)) or any(task.output.dtype.is_integer for task in tasks)


def _of_operands(task: Task[Any]) -> float:
    """What rounded operands may change where the reference rounds none.

    A mean of values shrinks with the root of their number, but a large share's error does not.
    """
    if isinstance(task.op, Attention):
        roundings = 4 + 2 * sqrt(task.typical.inputs[1].shape[-2])
    else:
        roundings = isinstance(task.op, Matmul | ConvWeightGrad) and task.dtype is DType.TFLOAT32
    return roundings * _ROUNDING.get(task.dtype, 0)


def _quantizes(call: Call) -> bool:
    """Whether it may be a part of rounding to eight bits, which moves a result by one step at most."""
    divisor = call.arguments[-1]
    is_scaling = call.function == "div" and isinstance(divisor, Load) and divisor.is_weight
    return is_scaling or call.function in ("round", "eq", "where")


def _of_long_sum(task: Task[Any]) -> float:
    if not isinstance(task.op, ConvWeightGrad):
        return 0
    return min(task.batch * task.typical.inputs[1].pixels * _TRUNCATION, _MOST_TRUNCATION)


def _magnifies_rounding(call: Call) -> bool:
    if call.function == "div":
        return not isinstance(call.arguments[1], Number)
    return call.function in (*JUMPS, *PARTIAL, *POLES, "threshold", "hardshrink")
