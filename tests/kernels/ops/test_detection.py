import numpy as np
import pytest

from convgen.base import limits
from tests.kernels.ops.support import every_format, run, side_by_side
from tests.support import layer, spec_of, verify

UNUSED = [0, 0, 0, 0, 0, -1]


@every_format
def test_a_grid_becomes_boxes(dtype, layout, arch):
    decode = layer("yolo_decode", boxes_per_cell=2, classes=3)
    spec = side_by_side(
        ((2, 13, 7, 7), decode, layer("nms", score_threshold=0.2, iou_threshold=0.3, max_boxes=40)),
        ((2, 13 * 6), layer("reshape", shape=[13, 2, 3]), {**decode, "sqrt": False}),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


@pytest.mark.parametrize("layers", [[layer("nms"), layer("relu")], [layer("nms", activation="relu")]])
def test_boxes_of_16_bits_are_sifted_into_float32(layers):
    spec = spec_of((2, 9, 6), *layers, dtype="float16")
    assert [region.dtype for region in verify(spec).lowered.program.outputs.values()] == ["float32"]


def test_the_order_of_channels_and_boxes():
    grid = np.zeros((1, 12, 2, 4))
    grid[0, 5:, 1, 2] = [0.5, 0.25, 0.5, 1.0, 0.5, 0.25, 0.75]
    boxes = run(spec_of(grid.shape, layer("yolo_decode", boxes_per_cell=2, classes=2)), input=grid)
    assert boxes.shape == (1, 16, 6)
    assert boxes[0, (1 * 4 + 2) * 2 + 1].tolist() == [0.5, 0.125, 0.75, 1.125, 0.375, 1]


def test_thresholds_ties_and_empty_boxes():
    samples = {
        "an overlap of exactly the threshold stays": ([[0, 0, 2, 1, 0.5, 0], [0, 0, 1, 1, 0.75, 0]], [1, 0]),
        "a larger overlap goes": ([[0, 0, 2, 1, 0.5, 0], [0, 0, 1.125, 1, 0.75, 0]], [1]),
        "the lower index wins a tie": ([[0, 0, 1, 1, 0.5, 0], [0, 0, 1, 1.125, 0.5, 0]], [0]),
        "other classes stay": ([[0, 0, 1, 1, 0.5, 3], [0, 0, 1, 1, 0.5, 2]], [0, 1]),
        "boxes with no area stay": ([[1, 1, 1, 1, 0.5, 0], [1, 1, 1, 1, 0.5, 0]], [0, 1]),
        "a score at the threshold, or NaN, goes": ([[0, 0, 1, 1, 0.25, 0], [2, 2, 3, 3, np.nan, 0]], []),
    }
    boxes = np.array([pair for pair, _ in samples.values()])
    spec = spec_of(boxes.shape, layer("nms", score_threshold=0.25, max_boxes=3), dtype="float32")
    for rows, (rule, (pair, kept)) in zip(run(spec, input=boxes), samples.items(), strict=True):
        assert rows.tolist() == [pair[index] for index in kept] + [UNUSED] * (3 - len(kept)), rule
    verify(spec, inputs={"input": boxes})


def test_a_suppressed_box_suppresses_no_other():
    boxes = np.array([[[start, 0, start + 4, 1, 1 - start / 4, 0] for start in range(3)]])
    assert run(spec_of(boxes.shape, layer("nms", max_boxes=2)), input=boxes)[0, :, 0].tolist() == [0, 2]


@pytest.mark.parametrize(("count", "max_boxes"), [(700, 30), (limits.BOXES, 3)])
def test_many_boxes_with_many_ties(count, max_boxes):
    random = np.random.default_rng(0)
    starts, sides = random.random((2, count, 2))
    scores, labels = random.integers(0, 50, (count, 1)) / 50, random.integers(0, 2, (count, 1))
    scores[-1] = 1
    boxes = np.hstack([starts, starts + sides, scores, labels])[None]
    nms = layer("nms", iou_threshold=0.2, score_threshold=0.6, max_boxes=max_boxes)
    verify(spec_of(boxes.shape, nms, dtype="float32", layout="channels_first"), inputs={"input": boxes})
