"""Decoding a grid into boxes, and non-maximum suppression."""

import numpy as np

from convgen.ir.detection import Nms, NmsIndices, YoloDecode
from convgen.ir.dtypes import Array
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import EPS, TINY
from convgen.oracle.rule import Context, Result, exact, rule

UNUSED_ROW = (0.0, 0.0, 0.0, 0.0, 0.0, -1.0)


@rule.register
def _yolo_decode(op: YoloDecode, context: Context, x: Expected) -> Result:
    batch, _, rows, columns = x.value.shape
    first_class = 5 * op.boxes_per_cell
    labels = x.value[:, first_class:].argmax(1, keepdims=True)

    def decode(grid: Array, sign: int) -> Array:
        """With a sign of 1 and magnitudes for a grid, it gives the sum of each field's terms."""
        predictions = grid[:, :first_class].reshape(batch, op.boxes_per_cell, 5, rows, columns)
        across, down, width, height, confidence = np.moveaxis(predictions, 2, 0)
        across, down = (np.arange(columns) + across) / columns, (np.arange(rows)[:, None] + down) / rows
        if op.sqrt:
            width, height = width**2, height**2
        score = confidence * np.take_along_axis(grid[:, first_class:], labels, 1)
        corners = (across + sign * width / 2, down + sign * height / 2, across + width / 2, down + height / 2)
        fields = np.stack(np.broadcast_arrays(*corners, score, labels), axis=-1)
        return fields.transpose(0, 2, 3, 1, 4).reshape(context.shape)

    def bound() -> Array:
        terms, most = decode(np.abs(x.value), 1), decode(x.size, 1)
        return np.asarray((most - terms + 4 * EPS * most + TINY) * (1, 1, 1, 1, 1, 0))

    return decode(x.value, -1), bound


@rule.register
def _nms(op: Nms, context: Context, x: Expected) -> Result:
    kept = [_survivors(op, boxes.astype(np.float32)) for boxes in x.value]

    def rows(array: Array, unused: float | tuple[float, ...]) -> Array:
        result = np.full(context.shape, unused)
        for sample, chosen in enumerate(kept):
            result[sample, : len(chosen)] = array[sample, chosen]
        return result

    return rows(x.value, UNUSED_ROW), lambda: rows(x.bound, 0.0)


@rule.register
def _nms_indices(op: NmsIndices, context: Context, corners: Expected, scores: Expected) -> Result:
    result = np.full(context.shape, -1)
    for sample, label in np.ndindex(context.shape[:2]):
        own = scores.value[sample, label]
        boxes = np.column_stack([corners.value[sample], own, np.zeros_like(own)])
        kept = _survivors(op, boxes.astype(np.float32))
        result[sample, label, : len(kept)] = kept
    return exact(result)


def _survivors(op: Nms | NmsIndices, boxes: Array) -> list[int]:
    """In float32, which is part of the op's definition: a decision has no error bound."""
    starts, ends, scores, labels = boxes[:, :2], boxes[:, 2:4], boxes[:, 4], boxes[:, 5]
    areas = (ends - starts).prod(1)
    queue = np.lexsort((-scores, ~np.isnan(scores)))
    if op.score_threshold is not None:
        queue = queue[scores[queue] > np.float32(op.score_threshold)]
    kept: list[int] = []
    while len(queue) and len(kept) < op.max_boxes:
        best, queue = queue[0], queue[1:]
        kept.append(best)
        sides = np.minimum(ends[best], ends[queue]) - np.maximum(starts[best], starts[queue])
        common = np.maximum(sides, 0).prod(1)
        overlaps = common / (areas[best] + areas[queue] - common) > np.float32(op.iou_threshold)
        queue = queue[~(overlaps & (labels[queue] == labels[best]))]
    return kept
