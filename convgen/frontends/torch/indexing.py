"""ATen's ops that find indices, follow them, or write into a part of a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import detection, indexing, rearranging
from convgen.frontends.importing.elementwise import function, scaled
from convgen.frontends.importing.extents import resized
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.torch.call import Call, converts
from convgen.ir.dtypes import DType

_REDUCTIONS = {
    None: "replace",
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@converts("embedding")
def _embedding(call: Call, table: Value, ids: Value, *training: Any) -> Value:
    return indexing.take(call.writer, table, 0, ids)


@converts("index_select")
def _index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return indexing.take(call.writer, x, dim, indices.reshape((-1,)))


@converts("gather")
def _gather(call: Call, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Value:
    return indexing.gather_elements(call.writer, x, dim, indices)


@converts("take_along_dim take")
def _take_along(call: Call, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return indexing.take(call.writer, x.reshape((-1,)), 0, indices).reshape(call.shape)
    return indexing.gather(call.writer, x, {axis_of(dim, x.ndim): indices})


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    by_axis = _by_axis(call, indices)
    if len(by_axis) == 1:
        return indexing.take(call.writer, x, *by_axis.popitem())
    return indexing.indexed(call.writer, x, by_axis)


@converts("index_put")
def _index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    *skipped, mask = indices
    is_masked = mask is not None and _is_mask(call, mask) and all(each is None for each in skipped)
    if mask is not None and is_masked and not accumulate and all(size == 1 for size in values.shape):
        spread = mask.reshape((*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
        return function(call.writer, "where", spread, call.writer.cast(values).reshape(()), x)
    return indexing.put(call.writer, x, _by_axis(call, indices), values, "add" if accumulate else "replace")


def _is_mask(call: Call, index: Value) -> bool:
    return call.writer.type_of(index) in (DType.BOOL, DType.UINT8)


def _by_axis(call: Call, indices: Sequence[Value | None]) -> dict[int, Value]:
    listed: list[Value | None] = []
    for index in indices:
        if index is None or not _is_mask(call, index):
            listed.append(index)
        elif isinstance(index, Tensor):
            raise SpecError("a computed mask picks a number of cells that is known only when the module runs")
        else:
            listed += np.nonzero(index)
    return {axis: index for axis, index in enumerate(listed) if index is not None}


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two")
def _scatter(
    call: Call,
    x: Value,
    dim: int,
    indices: Value,
    updates: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if reduce not in _REDUCTIONS or not include_self:
        raise SpecError("a mean, and include_self = False, are not supported")
    if isinstance(updates, int | float):
        updates = np.full((1,) * x.ndim, updates)
    combination = "add" if call.op == "scatter_add" else _REDUCTIONS[reduce]
    return indexing.scatter_elements(call.writer, x, dim, indices, updates, combination)


@converts("index_add index_copy")
def _index_write(call: Call, x: Value, dim: int, indices: Value, updates: Value, alpha: float = 1) -> Value:
    along, terms = {axis_of(dim, x.ndim): indices.reshape((-1,))}, scaled(call.writer, updates, alpha)
    return indexing.put(call.writer, x, along, terms, "add" if call.op == "index_add" else "replace")


@converts("slice_scatter", symbolic=True)
def _slice_scatter(
    call: Call, x: Value, part: Value, dim: int, start: int | None, end: Any, step: int
) -> Value:
    cut = slice(call.writer.symbols.unbatched(start), end, call.writer.symbols.settle(step))
    return indexing.overwritten(call.writer, x, dim, cut, part)


@converts("select_scatter", symbolic=True)
def _select_scatter(call: Call, x: Value, part: Value, dim: int, index: int) -> Value:
    row = part.reshape(resized(x.shape, axis_of(dim, x.ndim), 1))
    return _slice_scatter(call, x, row, dim, index, None, 1)


@converts("copy fill.Tensor")
def _copy(call: Call, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return rearranging.expand(call.writer, call.writer.cast(source), call.shape)


@converts("one_hot", symbolic=True)
def _one_hot(call: Call, indices: Value, classes: int) -> Value:
    if classes == -1:
        raise SpecError("give num_classes, since it is otherwise known only when the module runs")
    return indexing.one_hot(call.writer, indices, classes, -1)


@converts("topk", symbolic=True)
def _topk(call: Call, x: Value, count: int, dim: int, largest: bool, is_sorted: bool) -> Sequence[Value]:
    return indexing.top(call.writer, x, dim, call.writer.symbols.unbatched(count), largest)


@converts("sort sort.stable argsort argsort.stable")
def _sort(call: Call, x: Value, *arguments: Any) -> Value | Sequence[Value]:
    """It is stable, whether or not that is asked for."""
    dim, descending = arguments[-2:]
    results = indexing.top(call.writer, x, dim, x.shape[dim], descending)
    return results if call.op == "sort" else results[1]


@converts("torchvision.nms")
def _nms(call: Call, boxes: Value, scores: Value, iou: float) -> Value:
    corners, own = boxes.reshape((1, *boxes.shape)), scores.reshape((1, 1, -1))
    rows = detection.suppress(call.writer, corners, own, None, iou, None)
    return rearranging.take(call.writer, rows, 1, [2]).reshape((-1,))
