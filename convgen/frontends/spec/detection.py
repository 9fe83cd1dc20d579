"""Layers that make and sift boxes."""

from typing import Annotated

from pydantic import Field

from convgen.base import limits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import Finite, Flag, Positive
from convgen.ir.detection import Nms, YoloDecode
from convgen.ir.dtypes import DType
from convgen.ir.graph import Node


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
