"""ONNX's ops that find indices, or follow them."""

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import detection, indexing, rearranging
from convgen.frontends.importing.elementwise import formula, function
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import DType

_REDUCTIONS = ("none", "add", "mul", "max", "min")


@converts("GatherElements", "axis")
def _gather_elements(node: Node) -> Value:
    return indexing.gather_elements(node.writer, node.x, node.get("axis"), node.value(1))


@converts("GatherND", "batch_dims")
def _gather_nd(node: Node) -> Value:
    shared = node.get("batch_dims", 0)
    return indexing.indexed(node.writer, node.x, dict(enumerate(_columns(node), shared)), shared)


@converts("ScatterElements Scatter", "axis", reduction=_REDUCTIONS)
def _scatter_elements(node: Node) -> Value:
    x, indices, updates = node.values
    return indexing.scatter_elements(node.writer, x, node.get("axis"), indices, updates, _reduction(node))


@converts("ScatterND", reduction=_REDUCTIONS)
def _scatter_nd(node: Node) -> Value:
    return indexing.put(node.writer, node.x, dict(enumerate(_columns(node))), node.value(2), _reduction(node))


def _reduction(node: Node) -> str:
    return str(node.get("reduction", "none")).replace("none", "replace")


def _columns(node: Node) -> list[Value]:
    """The indices for each axis."""
    indices = node.value(1)
    if not isinstance(indices, Tensor):
        return [indices[..., column] for column in range(indices.shape[-1])]
    columns = rearranging.split(node.writer, indices, indices.ndim - 1, [1] * indices.shape[-1])
    return [column.reshape(indices.shape[:-1]) for column in columns]


@converts("OneHot", "axis", symbolic=[1])
def _one_hot(node: Node) -> Value:
    writer, (off, on), depth = node.writer, node.weight("values").tolist(), node.weight("depth").item()
    with writer.giving(DType.INT64):
        indices = node.x if writer.type_of(node.x).is_integer else writer.cast(node.x)
    y = indexing.one_hot(writer, indices, int(depth) if isinstance(depth, float) else depth, node.get("axis"))
    return y if (off, on) == (0, 1) else formula(writer, "where({x}, {on}, {off})", x=y, on=on, off=off)


@converts("TopK", "axis k largest sorted", symbolic=[1])
def _top_k(node: Node) -> list[Value]:
    count = node.get("k") if node.version < 10 else node.weight("K").item()
    return indexing.top(node.writer, node.x, node.get("axis"), count, bool(node.get("largest", 1)))


@converts("NonMaxSuppression", "center_point_box")
def _nms(node: Node) -> Value:
    writer = node.writer
    if not (most := node.number("max_output_boxes_per_class")):
        raise SpecError("it keeps no boxes, and empty results are not supported")
    with writer.giving(DType.FLOAT32, pinned=True):
        a, b = rearranging.split(writer, node.x, 2, [2, 2])
        if node.get("center_point_box"):
            ends = [formula(writer, f"{{centre}} {sign} {{size}} / 2", centre=a, size=b) for sign in "-+"]
        else:  # any two opposite corners
            ends = [function(writer, end, a, b) for end in ("minimum", "maximum")]
        corners = rearranging.concat(writer, ends, 2)
    least_score = node.number("score_threshold")
    if least_score is not None:
        least_score = float(np.nan_to_num(np.float32(least_score)))
    iou = node.number("iou_threshold") or 0.0
    return detection.suppress(writer, corners, node.value(1), int(most), iou, least_score)
