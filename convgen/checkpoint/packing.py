"""Weights in the form and the order in which a program's kernels read them."""

from collections.abc import Iterable, Iterator

import numpy as np

from convgen.checkpoint.loading import Checkpoint, some_of
from convgen.errors import SpecError
from convgen.ir.dtypes import Array, DType
from convgen.program.records import Program


class WeightOverflow(SpecError):
    """A packed array does not fit its type."""

    keys: frozenset[str]  # of the tensors that all such arrays are made from


def pack_weights(program: Program, checkpoint: Checkpoint) -> Array:
    """The bytes that the program's kernels read their weights from, in one piece."""
    return join_buffers(program, pack_buffers(program, checkpoint))


def join_buffers(program: Program, buffers: Iterable[tuple[str, Array]]) -> Array:
    packed = np.zeros(program.weights_bytes, np.uint8)
    for name, data in buffers:
        packed[int(program.buffers[name].offset) :][: data.size] = data
    return packed


def pack_buffers(program: Program, checkpoint: Checkpoint) -> Iterator[tuple[str, Array]]:
    """The bytes of each of the program's buffers of weights."""
    overflowing = []
    for name, array in program.weights.items():
        exact = array.recipe.evaluate(checkpoint)
        rounded = np.ascontiguousarray(array.dtype.operand(exact))
        if _overflows(exact, rounded):
            overflowing.append(array)
        yield name, rounded.reshape(-1).view(np.uint8)
    if overflowing:
        keys = [list(dict.fromkeys(source.key for source in array.recipe.sources())) for array in overflowing]
        dtype = overflowing[0].dtype
        remedy = "use bfloat16 or float32" if dtype is DType.FLOAT16 else "scale it down"
        error = WeightOverflow(
            f"{some_of(keys[0]) or 'a constant'}: a value is too large for {dtype}; {remedy}"
        )
        error.keys = frozenset().union(*keys)
        raise error


def _overflows(exact: Array, rounded: Array) -> bool:
    if rounded.dtype.kind in "iu":
        return bool((np.trunc(exact) != rounded).any())
    return not np.isfinite(rounded).all() and bool((np.isfinite(exact) != np.isfinite(rounded)).any())
