import numpy as np
import pytest

from tests.support import conv, layer, lowered, spec_of, verify

PAIR = [conv(16, 3, groups=16, padding=1, name="filter"), conv(8, 1, name="projection")]


def groups(spec, fusing="most"):
    return [group.layers for group in lowered(spec, fusing=fusing).program.groups]


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_padding_is_zero_after_a_prologue(op):
    spec = spec_of(
        [2, 3, "height", 5],
        layer("constant", shape=[3, 1, 1], name="mean"),
        {"op": "elementwise", "from": {"x": "input", "m": "mean"}, "expr": "x / 255 - m", "name": "scaled"},
        conv(4, 3, op=op, padding=1, algorithm="direct", name="conv"),
        input_dtype="uint8",
        sizes={"height": 4},
    )
    (group,) = verify(spec, fusing="most").lowered.program.groups
    assert group.layers == ("scaled", "conv")


def test_a_run_is_fused_only_where_a_family_takes_all_that_it_must_do():
    shape = [1, 16, 8, 8]
    assert groups(spec_of(shape, *PAIR)) == [("filter", "projection")]
    assert groups(spec_of(shape, *PAIR), "none") == [("filter",), ("projection",)]
    named = [PAIR[0] | {"algorithm": "depthwise"}, PAIR[1]]
    assert groups(spec_of(shape, *named)) == [("filter",), ("projection",)]
    for hazard in (
        layer("slice", "filter", stop=8, name="part"),
        layer("slice", "filter", axis=2, step=-1, name="part"),
    ):
        layers = [
            PAIR[0],
            hazard,
            conv(8 if "stop" in hazard else 16, 1, name="projection", **{"from": "filter"}),
        ]
        assert len(groups(spec_of(shape, *layers, layer("add", "projection", "part")))) == 2


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("axis", [1, 3])
def test_a_mean_that_is_not_over_the_pixels_stays_apart(channels, axis):
    spec = spec_of([2, channels, 6, 6], conv(16, 3, name="conv"), layer("mean", axis=axis, name="mean"))
    assert groups(spec)[:2] == [("conv",), ("mean",)]  # a copy to the output's layout may follow


def test_an_exact_value_overflows_in_a_prologue_as_it_would_in_memory():
    spec = spec_of([1, 2, 2], conv(1, 1, algorithm="direct"), input_dtype="int32")
    run = verify(spec, fusing="most", inputs={"input": np.array([[[1, 10**6], [2, 3]]], np.int32)})
    (result,) = run.outputs().values()
    assert run.families == ["direct"] and np.isinf(result).tolist() == [[[False, True]]]


def test_a_norm_whose_activation_ignores_it_stays_whole():
    assert groups(spec_of([1, 4, 3, 3], layer("instance_norm", activation={"expr": "2"}))) == [("0",)]
