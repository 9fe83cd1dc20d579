"""Layers that make and sift boxes."""

from typing import Annotated

from pydantic import Field

from convgen.base import limits
from convgen.frontends.spec.indexing import INDEX_TYPES
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Finite, Flag, Length, Positive
from convgen.ir.detection import Nms, NmsIndices, YoloDecode
from convgen.ir.dtypes import DType
from convgen.ir.graph import Node
from convgen.ir.shapes import show


class _GivesBoxes(Layer):
    @property
    def result_types(self) -> tuple[DType, ...]:
        return (DType.FLOAT32,)


class YoloDecodeLayer(_GivesBoxes):
    boxes_per_cell: Positive
    classes: Positive
    sqrt: Flag = True

    def build(self, scope: Scope) -> Node:
        return scope.add(YoloDecode(self.boxes_per_cell, self.classes, self.sqrt), scope.input)


class NmsLayer(_GivesBoxes):
    score_threshold: Finite = 0.0
    iou_threshold: Annotated[Finite, Field(ge=0, le=1)] = 0.5
    max_boxes: Positive = 100

    def build(self, scope: Scope) -> Node:
        for boxes in scope.shape[1:2]:
            scope.require(boxes, "<=", limits.BOXES, "takes only so many boxes")
        return scope.add(Nms(self.score_threshold, self.iou_threshold, self.max_boxes), scope.input)


class NmsIndicesLayer(Layer):
    arity = range(2, 3)

    score_threshold: Finite | None = None
    iou_threshold: Annotated[Finite, Field(ge=0, le=1)] = 0.5
    max_boxes: Length = 100

    @property
    def result_types(self) -> tuple[DType, ...]:
        return INDEX_TYPES

    def build(self, scope: Scope) -> Node:
        corners, scores = (node.shape for node in scope.inputs)
        fits = len(corners) == len(scores) == 3 and corners[::2] == (scores[0], 4)
        if not fits or (boxes := scope.agree(corners[1], scores[2], "needs a score for each box")) is None:
            raise BadKey(
                "from",
                f"the inputs are {show(corners)} and {show(scores)}; give (batch, boxes, 4) and "
                "(batch, classes, boxes)",
            )
        if not scope.require(boxes, "<=", limits.BOXES, "takes only so many boxes"):
            raise BadKey("from", f"it takes {limits.BOXES:,} boxes at most; keep the best with topk first")
        kept = scope.length("max_boxes", self.max_boxes)
        if not scope.require(kept, ">=", 1, "needs a result that is not empty"):
            raise BadKey("max_boxes", "use a number from 1 up")
        return scope.add(NmsIndices(self.score_threshold, self.iou_threshold, kept), *scope.inputs)
