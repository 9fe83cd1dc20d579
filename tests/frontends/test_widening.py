"""Values between elementwise steps, and on their way into a reduction, stay in float32."""

import numpy as np
import pytest

import convgen
from convgen.frontends.spec.build import build_spec
from tests.support import conv, layer, lowered, spec_of, verify

X = (1, 8, 4, 6)
SQUARE = layer("mul", "input", "input")


def mean(axis, *sources, **keys):
    return layer("mean", *sources, axis=list(axis), keepdim=True, **keys)


def formula(expr, name=None, **variables):
    return {"op": "elementwise", "expr": expr, "name": name, "from": variables or None}


def norm(axis):
    return [
        mean(axis, name="mean"),
        layer("sub", "input", "mean", name="centred"),
        layer("mul", "centred", "centred"),
        mean(axis, name="variance"),
        formula("c * rsqrt(v + 1e-12)", c="centred", v="variance"),
    ]


@pytest.mark.parametrize(
    ("layers", "offset", "scale"),
    [
        (norm([1]), 0, 300),
        (norm([2, 3]), 0, 300),
        (norm([1]), 300, 1),
        (norm([2, 3]), 0, 1e-4),
        ([SQUARE, layer("reshape", shape=[8, 24]), mean([2], activation="sqrt")], 0, 300),
        ([SQUARE, layer("concat", "0", "input"), mean([1], activation="sqrt")], 0, 300),
        ([SQUARE, layer("pad", padding=1), layer("avg_pool", kernel_size=3), layer("sqrt")], 0, 300),
        ([formula("x * 1000", "big"), layer("global_avg_pool"), formula("x / 1000")], 300, 1),
        ([mean([1], name="m"), formula("exp(x)", "e", x="m"), formula("x / e * e", x="input", e="e")], 20, 1),
        ([layer("identity", activation={"expr": "x * x"}), mean([1], activation="sqrt")], 0, 300),
        ([conv(8, 1, activation={"expr": "x * x"}), mean([1], activation="sqrt")], 0, 1000),
    ],
)
def test_nothing_overflows_or_is_lost_on_the_way(layers, offset, scale):
    net = convgen.compile(spec_of(X, *layers, layout="channels_first"), device="emulator")
    if net.spec.graph.stored_weights:
        weights = {"0.weight": np.eye(8).reshape(8, 8, 1, 1), "0.bias": np.zeros(8)}
        net = convgen.compile(net.spec.tables, weights, device="emulator")
    x = (offset + scale * np.random.default_rng(0).standard_normal(X)).astype(np.float16)
    assert net(x).dtype == np.float16
    np.testing.assert_allclose(net(x), net.reference(x), rtol=2e-3, atol=1e-3, equal_nan=False)


def test_a_stated_type_and_an_output_stay_narrow():
    assert build_spec(spec_of(X, SQUARE | {"dtype": "float16"}, mean([1]))).graph["0"].dtype == "float16"
    graph = build_spec(spec_of(X, SQUARE, layer("flatten"), mean([1], "0"), outputs=["1", "2"])).graph
    assert graph["1"].dtype == "float16"


def test_a_gated_activation_still_rides_in_its_convolution():
    layers = [conv(8, 1, name="c"), layer("sigmoid"), layer("mul", "c", "1"), layer("global_avg_pool")]
    first, _ = lowered(spec_of(X, *layers), fusing="none").program.groups
    assert (first.layers, first.result.dtype) == (("c", "1", "2"), "float16")


@pytest.mark.parametrize("op", ["identity", "flatten", "concat"])
def test_a_move_with_an_activation_does_not_pass_a_widened_type_on(op):
    spec = spec_of((1, 4, 2, 2), layer("exp"), layer(op, activation="sqrt"))
    assert [y.dtype for y in verify(spec).outputs().values()] == ["float16"]


def test_a_residual_rides_in_its_product_through_a_transpose():
    layers = [
        layer("transpose", dims=[0, 2, 3, 1]),
        layer("linear", out_features=8),
        layer("transpose", dims=[0, 3, 1, 2]),
        layer("add", "2", "input"),
        mean([1]),
    ]
    assert build_spec(spec_of(X, *layers)).graph["3"].dtype == "float16"
