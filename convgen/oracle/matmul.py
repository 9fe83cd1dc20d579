"""Products of computed matrices, and attention."""

from collections.abc import Callable
from functools import partial

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.graph import Graph
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Elementwise
from convgen.ir.reductions import Softmax
from convgen.ir.views import Transpose
from convgen.oracle.comparison import MINUS_INFINITY, NAN, PLUS_INFINITY, Expected
from convgen.oracle.expressions import apply
from convgen.oracle.products import input_error
from convgen.oracle.rounding import (
    EPS,
    LARGEST_FLOAT32,
    TINY,
    finite,
    half_step,
    operand_precision,
    summation,
)
from convgen.oracle.rule import Context, Result, rule
from convgen.oracle.specials import overflows, settled, turnouts


@rule.register
def _matmul(op: Matmul, context: Context, *operands: Expected) -> Result:
    def as_read(x: Expected, name: str) -> Expected:
        if not (x.bound.any() and _is_softmax(context.graph, name)):
            return x
        # Attention rounds a multiple of each share, which may lie where steps are twice as long.
        return Expected(x.value, x.bound + x.size * operand_precision(op.dtype) / 2)

    return _product(op.dtype, context, *map(as_read, operands, context.node.inputs))


@rule.register
def _attention(op: Attention, context: Context, *inputs: Expected) -> Result:
    heads = context.shape[-3]
    queries, keys, values = (_for_each_head(x, heads) for x in inputs[:3])
    operands = {str(Attention.at(place).source): x for place, x in enumerate(inputs)}
    stack = context.shape[:-2]
    queries = _moved(queries, lambda a: np.broadcast_to(a, stack + a.shape[-2:]))
    product = partial(_product, op.dtype, context)
    ones = Expected.exactly(
        np.ones((*stack, queries.value.shape[-2], keys.value.shape[-2]) if op.gate else ())
    )
    mix = partial(_mixed, op, context, apply(op.gate, ones, context, operands, True))

    def bound() -> Expected:
        scores = apply(op.scores, settled(product, (queries, _transposed(keys)), ()), context, operands, True)
        y = settled(mix, (scores, values), ((other, values) for other in turnouts(scores, context.limit())))
        return _transposed(y) if op.transposed else y

    products = Expected.exactly(queries.value @ keys.value.swapaxes(-1, -2))
    value, _ = mix(apply(op.scores, products, context, operands, False), values)
    return value.swapaxes(-1, -2) if op.transposed else value, bound


def _product(dtype: DType, context: Context, left: Expected, right: Expected) -> Result:
    return bilinear(np.matmul, left.value.shape[-1], context, left, right, dtype)


def bilinear(
    multiply: Callable[[Array, Array], Array],
    terms: int,
    context: Context,
    left: Expected,
    right: Expected,
    dtype: DType = DType.FLOAT32,
) -> Result:
    """Sums of so many products of two computed tensors, which are read as `dtype`."""
    value = multiply(left.value, right.value)

    def bound() -> Array | Expected:
        a, b = (Expected(x.value, input_error(x, dtype)) for x in (left, right))
        relative = summation(terms) + EPS
        total = multiply(a.bound + relative * a.size, b.size) + multiply(np.abs(a.value), b.bound)
        total = np.asarray(total + TINY * (total > 0))
        if not (np.isinf(value).any() or (total > relative * LARGEST_FLOAT32).any()):
            return total
        positive, negative = (np.maximum(sign * b.value + b.bound, 0) for sign in (1, -1))
        also = overflows(multiply, a, positive, negative, context.limit())
        for x, y, meet in ((a, b, multiply), (b, a, lambda x, y: multiply(y, x))):  # an infinity times a zero
            also |= (meet(np.isinf(x.value) * 1.0, (np.abs(y.value) <= y.bound) * 1.0) > 0) * NAN
        return Expected(value, total, also=also * ~np.isnan(value))

    return value, bound


def _mixed(op: Attention, context: Context, gate: Expected, scores: Expected, values: Expected) -> Result:
    """softmax(scores) @ values. A kernel rounds each power to the operands' type, and divides last."""
    queries, keys = scores.value.shape[-2:]
    seen = np.tri(queries, keys, dtype=bool) if op.causal else np.ones((queries, keys), bool)
    exponents = np.where(seen, scores.value, -np.inf)
    exponents = exponents - _largest(exponents)
    shares = np.exp(exponents - _log_total(exponents))
    if op.zeroed_rows != "none":
        shares[np.isnan(shares) if op.zeroed_rows == "all" else (exponents == -np.inf).all(-1)] = 0
    if op.gate:
        shares = np.where(gate.value, shares, 0)

    def meet(pairs: Array, cells: Array) -> Array:
        return np.asarray(pairs.astype(np.float32) @ cells.astype(np.float32) > 0)

    holes = ~np.isfinite(values.value)
    value = shares @ finite(values.value)
    if holes.any():
        value = np.where(meet(seen, holes), shares @ values.value, value)

    def bound() -> Expected:
        # Each exponent is off by its score's error, by its own rounding, and by that of every rescaling.
        drift = scores.bound + (6 - 4 * exponents) * EPS + 2 * summation(keys)
        high, low = (np.where(np.isfinite(exponents), exponents + side * drift, -np.inf) for side in (1, -1))
        most = np.where(high > -np.inf, np.exp(np.minimum(high - _log_total(low), 0)), 0)
        fewest = np.where(low > -np.inf, np.exp(low - _log_total(high)), 0)
        # A power too small for the type is lost. It counts against the largest, which is 1.
        floor = max(float(half_step(np.zeros(()), op.dtype)), TINY)
        lost = floor * most.max(-1, keepdims=True) * (high > -np.inf)
        if op.gate:
            most, fewest = most * (gate.value + gate.bound > 0), fewest * (gate.value > gate.bound)
        relative = operand_precision(op.dtype) + 3 * summation(keys) + 8 * EPS
        cells = Expected(finite(values.value), finite(input_error(values, op.dtype)))
        error = np.maximum(most - shares, shares - fewest) + relative * most + lost
        total = error @ cells.size + most @ cells.bound + TINY

        # The sum is not yet divided where it may overflow, and a key that is hidden may still be multiplied.
        reach = [np.maximum(sign * cells.value, 0) for sign in (1, -1)]
        powers = Expected.exactly(np.minimum(most * keys, 1))
        also = overflows(np.matmul, powers, reach[0], reach[1], context.limit())
        if holes.any():
            for infinity, bit in ((np.inf, PLUS_INFINITY), (-np.inf, MINUS_INFINITY)):
                also |= meet(most > 0, values.value == infinity) * bit
            also *= ~(meet(seen, np.isnan(values.value)) | np.isnan(shares).any(-1, keepdims=True))
            also |= meet(fewest <= floor, holes) * NAN
        return Expected(value, total, also=also)

    return value, bound


def _largest(exponents: Array) -> Array:
    """Of each row, or 0 where all are minus infinity."""
    largest = exponents.max(-1, keepdims=True)
    return np.where(largest == -np.inf, 0, largest)


def _log_total(exponents: Array) -> Array:
    largest = _largest(exponents)
    return np.asarray(largest + np.log(np.exp(exponents - largest).sum(-1, keepdims=True)))


def _for_each_head(x: Expected, heads: int) -> Expected:
    if x.value.shape[-3] in (1, heads):
        return x
    return _moved(x, lambda a: np.repeat(a, heads // a.shape[-3], -3))


def _transposed(x: Expected) -> Expected:
    return _moved(x, lambda a: a.swapaxes(-1, -2))


def _moved(x: Expected, move: Callable[[Array], Array]) -> Expected:
    value, bound, also = (move(np.broadcast_to(a, x.value.shape)) for a in (x.value, x.bound, x.also))
    return Expected(value, bound, also=also)


def _is_softmax(graph: Graph, name: str) -> bool:
    node = graph[name]
    while isinstance(node.op, Transpose | Elementwise):
        node = graph[node.inputs[0]]
    return isinstance(node.op, Softmax)
