"""Ops whose every output cell reads an index, or gives one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from convgen.ir.dtypes import WITHIN_FLOAT32, DType
from convgen.ir.indexing import Gather, Indexed, MaxIndices, OneHot, Scatter
from convgen.ir.shapes import Shape, broadcast, resized
from convgen.kernels.core.axes import outermost_first
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.kernels.ops.cellwise import THREADS, cell_plan


class Gathering(FixedFamily[Gather]):
    name = "gather"
    ops = (Gather,)
    takes_large = True
    purpose = "each cell reads its indices, and then the cell at which they point"

    def plan(self, task: Task[Gather], schedule: Schedule) -> Sequence[Plan]:
        (source, *indices), shape = task.inputs, task.output.shape
        whole = tuple(source.shape[axis] if axis in task.op.axes else n for axis, n in enumerate(shape))
        seen = replace(task, inputs=(_spread(source, whole), *(_spread(each, shape) for each in indices)))
        exact = task.on_integers and source.dtype not in WITHIN_FLOAT32
        return [_plan("gather", seen, _moved_axes(task.op, indices), exact)]


class Scattering(FixedFamily[Scatter]):
    name = "scatter"
    ops = (Scatter,)
    purpose = "the updates mark their cells, and each cell then fetches its own, so no two threads write one"

    def plan(self, task: Task[Scatter], schedule: Schedule) -> Sequence[Plan]:
        op, (source, updates, *indices), shape = task.op, task.inputs, task.output.shape
        along = op.axes[0]
        count = broadcast(*(each.shape for each in task.inputs[1:]))[along]
        listed = resized(resized(broadcast(*(each.shape for each in indices)), along, count), 0, shape[0])
        marked = tuple(shape[axis] if axis in op.axes else size for axis, size in enumerate(listed))
        order = (0, *outermost_first(task.output, range(1, len(shape))))

        def marks(name: str) -> Tensor:
            room = Scratch(name, DType.INT32, prod(marked[1:]), zeroed=True)
            return _spread(Tensor.dense(room, marked, DType.INT32, order).named(name), shape)

        ends = {name: marks(name) for name in ("latest", "earliest")[: 1 + (op.combination != "replace")]}
        spread = (_spread(each, resized(shape, along, count)) for each in (updates, *indices))
        seen = replace(task, inputs=(source, *spread))
        exact = all(tensor.dtype.is_integer for tensor in (source, updates, task.output))
        fetch = _plan("scatter", seen, _moved_axes(op, indices), exact, ends=ends, count=count, listed=listed)
        pointers = {name: seen.reads[name] for name in list(seen.reads)[2 : len(seen.inputs)]}
        grid = (task.samples * prod(listed[1:])).tiles(THREADS)
        mark = replace(fetch, template="ops/cellwise/mark", reads=pointers, writes=ends, grid=grid)
        unread = pointers if op.combination == "replace" else {}
        return [mark, replace(fetch, reads={k: v for k, v in seen.reads.items() if k not in unread} | ends)]


class OneHotting(FixedFamily[OneHot]):
    name = "one_hot"
    ops = (OneHot,)
    takes_large = True
    purpose = "each cell compares an index with its own place"

    def plan(self, task: Task[OneHot], schedule: Schedule) -> Sequence[Plan]:
        seen = replace(task, inputs=(_spread(task.input, task.output.shape),))
        return [cell_plan("one_hot", seen, range(len(task.output.shape)))]


class PoolIndexing(FixedFamily[MaxIndices]):
    name = "pool_indices"
    ops = (MaxIndices,)
    purpose = "a thread searches each window"

    def plan(self, task: Task[MaxIndices], schedule: Schedule) -> Sequence[Plan]:
        return [cell_plan("pool_indices", task, (), exact=True)]


def _plan(template: str, task: Task[Any], moved: set[int], exact: bool, **values: Any) -> Plan:
    return replace(cell_plan(template, task, moved, exact=exact, **values), reads=task.reads)


def _moved_axes(op: Indexed, indices: Iterable[Tensor]) -> set[int]:
    """Along any other axis, adjacent cells share their indices, and so move together."""
    return {*op.axes, *(axis for each in indices for axis, size in enumerate(each.shape) if size != 1)}


def _spread(tensor: Tensor, shape: Shape) -> Tensor:
    """Its axes of one cell broadcast to the shape."""
    return tensor.broadcast(tuple(n if own == 1 else own for own, n in zip(tensor.shape, shape, strict=True)))
