"""Ops on boxes. A box is six float32 values: x1, y1, x2, y2, score, class."""

from dataclasses import dataclass
from math import prod

from convgen.base import limits
from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.indexing import GivesIndices
from convgen.ir.op import Op
from convgen.ir.shapes import Shape, least, show

BOX_FIELDS = 6
# A prediction is x, y, width, height and confidence.
PREDICTION_FIELDS = 5


@dataclass(frozen=True)
class _GivesBoxes(Op):
    takes_epilogue = False

    def output_dtype(self, asked: DType) -> DType:
        return DType.FLOAT32


@dataclass(frozen=True)
class YoloDecode(_GivesBoxes):
    """A cell's channels are its predictions, one after another, and then its class probabilities."""

    boxes_per_cell: int
    classes: int
    sqrt: bool  # the net predicts the square roots of width and height

    def output_shape(self, *inputs: Shape) -> Shape:
        grid, channels = inputs[0], self.boxes_per_cell * PREDICTION_FIELDS + self.classes
        if len(grid) != 4 or grid[1] != channels:
            raise SpecError(
                f"the input is {show(grid)}, but boxes_per_cell and classes need a grid of {channels} "
                f"channels; reshape it to [{channels}, rows, columns]"
            )
        return (grid[0], prod(grid[2:]) * self.boxes_per_cell, BOX_FIELDS)


@dataclass(frozen=True)
class Nms(_GivesBoxes):
    score_threshold: float
    iou_threshold: float
    max_boxes: int

    def output_shape(self, *inputs: Shape) -> Shape:
        boxes = inputs[0]
        if len(boxes) != 3 or boxes[2] != BOX_FIELDS:
            raise SpecError(f"the input is {show(boxes)}; give (batch, boxes, 6), as yolo_decode does")
        if max(least(boxes[1]), self.max_boxes) > limits.BOXES:
            raise SpecError(f"nms takes and gives {limits.BOXES:,} boxes at most; use fewer")
        return (boxes[0], self.max_boxes, BOX_FIELDS)


@dataclass(frozen=True)
class NmsIndices(GivesIndices):
    """From corners, (batch, boxes, 4), and scores, (batch, classes, boxes): each class's boxes, then -1."""

    score_threshold: float | None  # with none, every box takes part
    iou_threshold: float
    max_boxes: int

    def output_shape(self, *inputs: Shape) -> Shape:
        return (*inputs[1][:2], self.max_boxes)
