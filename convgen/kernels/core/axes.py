"""Other ways to number the cells of a task whose tensors all have one shape."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from convgen.base import limits
from convgen.ir.open_extents import typical
from convgen.kernels.core.task import OpT, Task
from convgen.kernels.core.tensor import Tensor


def outermost_first(tensor: Tensor, axes: Iterable[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(typical(tensor.strides[axis])))


def split_axis(tensor: Tensor, axis: int, inner: int) -> Tensor:
    """One axis as two, of which the second has `inner` cells."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    strides[axis : axis + 1] = strides[axis] * inner, strides[axis]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def lengthened(task: Task[OpT], axis: int, candidates: Iterable[int]) -> Task[OpT]:
    """`axis` takes in each candidate that continues it in every tensor, and leaves it with one cell.

    A longer axis allows wider accesses, and needs fewer divisions to address.
    """
    for outer in reversed(outermost_first(task.input, candidates)):
        tensors = (*task.inputs, task.output, *task.operands.values())
        is_short = typical(task.output.shape[axis] * task.output.shape[outer]) <= limits.LAUNCH_ELEMENTS
        if (
            outer != axis
            and is_short
            and all(t.strides[outer] == t.strides[axis] * t.shape[axis] for t in tensors)
        ):
            task = task.mapped(partial(_joined, axis=axis, outer=outer))
    return task


def arranged(task: Task[OpT], channel_axis: int, row_axes: Iterable[int]) -> Task[OpT]:
    """The task as a matrix. Its rows count over the batch and then the other `row_axes`, in their order."""
    order = [0, channel_axis, *(axis for axis in row_axes if axis != channel_axis)]
    return task.mapped(lambda tensor: tensor.transposed(order))


def _joined(tensor: Tensor, axis: int, outer: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis], shape[outer] = shape[axis] * shape[outer], 1
    return replace(tensor, shape=tuple(shape))
