"""Transposed layers that reach the families for depthwise layers and small groups."""

import numpy as np
import pytest

from benchmarks import layers
from convgen.compiler.passes.flip_transposed import flip_transposed
from convgen.compiler.passes.pipeline import ALL_PASSES
from convgen.compiler.tuning.key import key_of
from tests.support import conv, in_a_concat, lowered, spec_of, verify

slow = pytest.mark.slow


def transposed(channels, kernel, **keys):
    return conv(channels, kernel, op="conv_transpose", **keys)


@pytest.mark.parametrize(
    ("input", "layer", "family"),
    [
        (
            (2, 8, 5, 6),
            transposed(8, [3, 2], groups=8, padding=[[2, 0], [0, 1]], algorithm="depthwise"),
            "depthwise",
        ),
        ((1, 12, 4, 5), transposed(6, 3, groups=3, dilation=[1, 2], algorithm="direct"), "direct"),
    ],
)
def test_at_stride_one_the_filter_is_flipped(input, layer, family):
    result = verify(spec_of(input, layer))
    assert result.families == [family] and result.lowered.tasks[0].op.kind == "conv"


def test_what_was_tuned_as_transposed_still_serves():
    spec = spec_of((1, 32, 9, 9), transposed(64, [3, 2], padding=[[2, 1], [0, 1]], dilation=2))
    (before,) = lowered(spec, passes=tuple(each for each in ALL_PASSES if each is not flip_transposed)).tasks
    wider = key_of(lowered(spec).tasks[0]).wider()
    assert key_of(before) in wider[3:] and key_of(before).outline() in wider[3:]


def test_a_layer_that_crops_past_its_filter_stays_transposed():
    assert lowered(spec_of((1, 4, 9, 9), transposed(4, 3, padding=3))).tasks[0].op.kind == "conv_transpose"


@pytest.mark.parametrize(
    ("input", "kernel", "keys", "dtype"),
    [
        ((2, 16, 4, 5), 3, {"stride": 2, "padding": 1, "output_padding": [1, 0]}, "float16"),
        ((1, 2, 3), 2, {}, "float32"),
        ((2, 6, 7), 2, {"stride": 5, "dilation": 3, "padding": 4}, "float32"),
        pytest.param(
            (1, 3, 2, 3, 2), [1, 3, 4], {"stride": [2, 1, 3], "padding": [0, 1, 2]}, "bfloat16", marks=slow
        ),
        pytest.param(
            (1, 8, 3, 3), 7, {"stride": 4, "dilation": [2, 1], "padding": 5}, "tfloat32", marks=slow
        ),
    ],
)
def test_strided_depthwise(input, kernel, keys, dtype):
    layer = transposed(input[1], kernel, groups=input[1], algorithm="depthwise_transposed", **keys)
    verify(in_a_concat(input, layer, dtype=dtype))


@pytest.mark.parametrize(
    ("width", "kernel", "keys"),
    [
        (4, 3, {"stride": 2, "padding": 1, "output_padding": [1, 0]}),
        pytest.param(8, [5, 2], {"stride": [2, 1], "padding": [[4, 1], [1, 0]]}, marks=slow),
        pytest.param(24, 4, {"stride": 2, "padding": 3}, marks=slow),
    ],
)
def test_small_groups_take_a_launch_for_each_phase(width, kernel, keys):
    layer = transposed(4 * width, kernel, groups=4, algorithm="grouped", **keys)
    verify(in_a_concat((2, 4 * width, 4, 5), layer))


@pytest.mark.parametrize(
    ("family", "groups"), [("depthwise_transposed", 16), pytest.param("grouped", 4, marks=slow)]
)
def test_named_sizes_and_a_nan(family, groups):
    layer = transposed(16, 3, groups=groups, stride=2, padding=1, output_padding=1, algorithm=family)
    spec = spec_of((2, 16, "height", "width"), layer, sizes={"height": 4, "width": 5})
    verify(spec, "sm_90", sizes=[{"height": 1, "width": 1}, {"height": 3, "width": 19}])
    x = np.ones((2, 16, 4, 5), np.float16)
    x[1, 5, 3, 0] = np.nan
    verify(spec, "sm_90", inputs={"input": x})


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("mobilenetv2_dw_144", "depthwise"),
        ("mobilenetv2_dw_96_down", "depthwise_transposed"),
        ("mamba_2_8b_causal", "depthwise_1d"),
        ("resnext50_s1_gw4", "grouped"),
    ],
)
def test_the_inputs_gradient_of_a_row_reaches_its_family(name, family):
    (row,) = (row for row in layers.rows() if row["name"] == name)
    program = lowered(layers.input_gradient_of(row), "sm_90").program
    assert [group.family for group in program.groups] == [family]
    assert [region.shape for region in program.outputs.values()] == [tuple(layers.spec_of(row)["input"])]
