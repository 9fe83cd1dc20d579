"""Reductions, sorting and ops that follow indices, against the oracle."""

from functools import partial

import numpy as np
import pytest

from convgen.errors import SpecError
from convgen.frontends.spec.build import build_spec
from tests.support import layer, spec_of, verify

slow = partial(pytest.param, marks=pytest.mark.slow)
LAYOUTS = ["channels_last", slow("channels_first")]
NAMED = {"sizes": {"n": 12}}


def side_by_side(input, layers, **header):
    """One net, in which each layer reads the input unless it says otherwise, and is an output."""
    named = [{"from": ["input"], "name": f"y{place}", **each} for place, each in enumerate(layers)]
    return spec_of(input, *named, outputs=[each["name"] for each in named], **header)


def with_specials(shape):
    x = np.round(np.random.default_rng(0).standard_normal(shape, np.float32) * 4) / 4
    x[0].flat[::37], x[0].flat[5::41], x[0].flat[7::53] = np.nan, np.inf, -np.inf
    return x


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 8, 5, 3), 1), slow((2, 8, 5, 3), [2, 3]), slow((2, 9000), 1)]
)
def test_reductions_of_floats(shape, axis):
    ops = ["sum", "prod", "max", "min", "logsumexp", "vector_norm", "std", "any", "all", "rms_norm"]
    ops += ["cumsum", "log_softmax", "argmin"] * (axis == 1)
    spec = side_by_side(shape, [layer(op, axis=axis) for op in ops], dtype="float32")
    verify(spec, inputs={"input": with_specials(shape)})


def test_a_product_overflows_only_if_its_result_does():
    x = np.float32([[2.0**100] * 4 + [2.0**-100] * 4])
    assert (
        verify(spec_of(x.shape, layer("prod", axis=1), dtype="float32"), inputs={"input": x}).outputs()["0"]
        == 1
    )


@pytest.mark.parametrize(("shape", "axis"), [((2, 6, 5), 2), slow((1, 9000), 1)])
def test_reductions_of_integers_are_exact(shape, axis):
    ops = ["sum", "prod", "max", "min", "argmax", "argmin", "cumsum"] + ["argsort"] * (axis == 2)
    spec = side_by_side(shape, [layer(op, axis=axis, dtype="int64") for op in ops], input_dtype="int64")
    verify(spec, inputs={"input": 2**60 + np.random.default_rng(0).integers(-99, 99, shape) * 2 + 1})


def test_a_long_axis_is_sorted_in_runs():
    spec = side_by_side((1, 2100), [layer("topk", k=70), layer("argsort")])
    verify(spec, inputs={"input": with_specials((1, 2100))})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_op_takes_named_sizes(layout):
    layers = [
        layer("elementwise", name="i", expr="x * 6", dtype="int64"),
        layer("max", "i", name="row", axis=1),
        layer("gather", "input", "i", axis=2, activation="relu"),
        layer("gather", "input", "row", axis=2),
        layer("gather", "i", "i", "i", axis=[1, 2]),
        layer("scatter", "input", "input", "i", axis=2),
        layer("scatter", "input", "input", "row", axis=2, reduce="add"),
        layer("scatter", "i", "i", "i", axis=1, reduce="max"),
        layer("one_hot", "row", num_classes="n"),
        layer("embedding", "row", num_embeddings=7, embedding_dim=8),
        layer("cumsum", axis=2),
        layer("var", axis=2, correction=0),
        layer("topk", k="min(n, 3)"),
        layer("max_pool_indices", kernel_size=3, padding=1),
    ]
    verify(side_by_side((2, 8, "n"), layers, layout=layout, **NAMED), sizes=[{"n": 1}, {"n": 37}])


def test_an_index_out_of_range_points_at_nothing():
    layers = [layer("gather", "x", "i", name="read"), layer("scatter", "x", "u", "i", name="written")]
    inputs = {"x": [1, 3], "u": [1, 7], "i": [1, 7]}
    spec = {"inputs": inputs, "input_dtype": {"i": "int64"}, "layers": layers, "outputs": ["read", "written"]}
    i = np.array([[-1, 3, -4, 2**32, -(2**63), 0, 0]])
    given = {"x": np.float32([[1, 2, 3]]), "u": np.float32([np.arange(10, 17)]), "i": i}
    results = verify(spec, inputs=given).outputs()
    assert results["read"].tolist() == [[3, 0, 0, 0, 0, 1, 1]]
    assert results["written"].tolist() == [[16, 2, 10]]


def test_boxes_are_suppressed_class_by_class():
    random = np.random.default_rng(0)
    given = {
        "boxes": np.array([0, 0, 1, 1]) + random.uniform(-0.5, 0.5, (2, 40, 4)),
        "scores": with_specials((2, 3, 40)),
    }
    layers = [
        layer("nms_indices", "boxes", "scores", name="all", max_boxes=40),
        layer("nms_indices", "boxes", "scores", name="best", max_boxes=4, score_threshold=1),
    ]
    inputs = {name: list(array.shape) for name, array in given.items()}
    verify({"inputs": inputs, "layers": layers, "outputs": ["all", "best"]}, inputs=given)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (layer("gather", "input", "input"), "indices are integers"),
        (layer("topk", k=6), "the axis has 5 cells"),
        (layer("sum", axis=1, dtype="int32"), "cast it"),
        (layer("nms_indices", "input", "input"), "give .batch, boxes, 4."),
    ],
)
def test_refusals(table, message):
    with pytest.raises(SpecError, match=message):
        build_spec(spec_of((2, 3, 5), table))


def test_a_maximum_of_widened_cells_has_the_nets_type():
    graph = build_spec(spec_of((2, 8), layer("elementwise", expr="x * x"), layer("max", axis=1))).graph
    assert [node.dtype for node in graph] == ["float16", "float32", "float16"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "cells"),
    [
        (layer("sum", "x", axis=2), 64 * 256 + 256),
        (layer("var", "x", axis=1), 64 * 256 + 64),
        (layer("cumsum", "x", axis=1), 2 * 64 * 256),
        (layer("cumsum", "x", axis=2), 2 * 64 * 256),
        (layer("gather", "x", "i", axis=2), 2 * 64 * 256),
        (layer("scatter", "x", "x", "i", axis=2), 2 * 64 * 256),
    ],
)
def test_they_move_little_more_than_their_least_bytes(table, cells):
    header = {"dtype": "float16", "layout": "channels_last", "input_dtype": {"i": "int32"}}
    spec = {"inputs": {"x": [1, 256, 64], "i": [1, 64]}, "layers": [table], **header}
    random = np.random.default_rng(0)
    given = {"x": random.standard_normal((1, 256, 64)), "i": random.permutation(64)[None].astype(np.int32)}
    moved = sum(
        32 * (each.sectors_read + each.sectors_written) for each in verify(spec, inputs=given).counters
    )
    assert moved <= 1.2 * 2 * cells


def test_a_log_probability_near_zero_keeps_its_digits():
    spec, x = spec_of((1, 3), layer("log_softmax"), dtype="float32"), np.float32([[0, -20, -20]])
    assert verify(spec, inputs={"input": x}).outputs()["0"][0, 0] == pytest.approx(-2 * np.exp(-20), rel=1e-5)
