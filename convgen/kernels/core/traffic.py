"""Counts of the bytes that tasks and launches move, at the spec's batch."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

from convgen.ir.conv import Conv
from convgen.ir.indexing import Gather
from convgen.ir.shapes import Shape, ceil_div
from convgen.ir.window import Window
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.program.records import Packed, TensorMap

if TYPE_CHECKING:
    from convgen.kernels.core.family import Plan

# Only an output that came out NaN reads these. See plain.py.
_FOR_MENDING = ("plain_weights", "plain_input")


def bytes_of(tensor: Tensor) -> int:
    """Each cell once, however often it is broadcast."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    return prod(sizes) * tensor.dtype.bytes


def least_bytes(task: Task[Any]) -> int:
    """Each input, weight and output once."""
    ends = (*task.inputs, *task.writes.values())
    return _weight_bytes(task) + sum(bytes_of(_read_part(task, tensor)) for tensor in ends)


def task_bytes(task: Task[Any]) -> int:
    """The same with the epilogue's operands, as `tensor_bytes` would be if packing padded nothing."""
    return _weight_bytes(task) + _once(task, task.tensors)


def tensor_bytes(plan: "Plan") -> int:
    """Every input, operand, weight, partial result and output of a launch, once."""
    return _once(plan.task, memory_of(plan))


def memory_of(plan: "Plan") -> list[Tensor]:
    """All that a launch reads and writes."""
    tensors, samples = [], plan.task.samples(batch=plan.task.batch)
    for name, parameter in (*plan.reads.items(), *plan.writes.items()):
        memory = parameter.base if isinstance(parameter, TensorMap) else parameter
        if isinstance(memory, Packed | Scratch):
            cells = memory.recipe.size if isinstance(memory, Packed) else memory.elements(samples)
            if isinstance(memory, Scratch) and memory.used is not None:
                cells = memory.used
            memory = Tensor(memory, (cells,), memory.dtype, (1,))
        if isinstance(memory, Tensor) and name not in _FOR_MENDING:
            tensors.append(memory)
    return tensors


def cells_under(window: Window, sizes: Shape, outputs: Shape, tile: Shape) -> int:
    """The input cells under each tile of one sample's outputs, with its halo, summed. Padding is not read."""
    axes = zip(sizes, outputs, tile, window.stride, window.reach, window.before, strict=True)
    return prod(_cells_along(*axis) for axis in axes)


def taps_inside(window: Window, sizes: Shape, positions: Shape) -> int:
    """The taps that fall on the input and not on padding, summed over one sample's positions."""
    axes = zip(sizes, positions, window.stride, window.kernel, window.dilation, window.before, strict=True)
    return prod(_taps_along(*axis) for axis in axes)


@lru_cache(1024)
def _cells_along(size: int, outputs: int, tile: int, stride: int, reach: int, before: int) -> int:
    span, step, tiles = (tile - 1) * stride + reach, tile * stride, ceil_div(outputs, tile)
    # Only the tiles near an end can overhang it.
    head = min(ceil_div(max(before, 0), step), tiles)
    tail = min(max((size + before - span) // step + 1, head), tiles)
    starts = (index * step - before for index in (*range(head), *range(tail, tiles)))
    return (tail - head) * span + sum(max(min(start + span, size) - max(start, 0), 0) for start in starts)


@lru_cache(1024)
def _taps_along(size: int, positions: int, stride: int, taps: int, dilation: int, before: int) -> int:
    offsets = (tap * dilation - before for tap in range(taps))
    return sum(
        max(min(ceil_div(size - offset, stride), positions) - max(ceil_div(-offset, stride), 0), 0)
        for offset in offsets
    )


def _weight_bytes(task: Task[Any]) -> int:
    return sum(weight.size * stage.dtype.bytes for stage in task.stages for weight in stage.op.weights())


def _once(task: Task[Any], tensors: Iterable[Tensor]) -> int:
    """Views of the same cells, such as a matrix and its transpose, are one."""
    parts = (_read_part(task, tensor) for tensor in tensors)
    distinct = {(part.storage, part.offset, frozenset(part.strides), bytes_of(part)) for part in parts}
    return sum(size for *_, size in distinct)


def _read_part(task: Task[Any], tensor: Tensor) -> Tensor:
    """Without the cells that a convolution's stride skips, or that a gather has too few indices for."""
    readers = [stage for stage in task.stages if stage.input == tensor]
    if len(readers) == 1 and isinstance(op := readers[0].op, Conv):
        axes = zip(readers[0].output.sizes, op.window.stride, op.window.reach, strict=True)
        for axis, (outputs, stride, reach) in enumerate(axes, start=2):
            if stride > reach:
                tensor = tensor.sliced(axis, 0, min(outputs * reach, tensor.shape[axis]))
    if len(readers) == 1 and isinstance(op := readers[0].op, Gather):
        axis, wanted = op.axes[0], prod(readers[0].output.shape) * tensor.dtype.bytes
        slices = ceil_div(wanted, bytes_of(tensor.sliced(axis, 0, 1)))
        tensor = tensor.sliced(axis, 0, min(slices, tensor.shape[axis]))
    return tensor
