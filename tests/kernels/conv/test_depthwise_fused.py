import pytest

from convgen.kernels.conv.row_walk import DepthwiseSchedule
from tests.support import conv, layer, spec_of, verify


def depthwise(channels, kernel, **keys):
    return conv(channels, kernel, groups=channels, algorithm="depthwise", **keys)


def kinds(verified):
    return [task.kinds for task in verified.lowered.tasks]


@pytest.mark.parametrize(
    ("arch", "dtype", "channels", "keys"),
    [
        ("sm_90", "float16", 24, {"padding": 1, "stride": 2}),
        pytest.param(
            "sm_80",
            "bfloat16",
            5,
            {"padding": 2, "dilation": 2, "padding_mode": "reflect"},
            marks=pytest.mark.slow,
        ),
        pytest.param("sm_75", "float32", 8, {"padding": 2}, marks=pytest.mark.slow),
    ],
)
def test_padding_follows_the_prologue(arch, dtype, channels, keys):
    before = (
        layer("group_norm", num_groups=1, name="norm"),
        layer("add", "norm", "input", activation="sigmoid"),
    )
    spec = spec_of(
        (2, channels, 7, 9), *before, depthwise(channels, 3, **keys), layer("global_avg_pool"), dtype=dtype
    )
    assert kinds(verify(spec, arch, fusing="most")) == ["moments", "elementwise conv mean"]


def test_a_norm_between_transposes_rides_along_at_any_size():
    norm = layer("transpose", dims=[0, 2, 3, 1]), layer("layer_norm", normalized_shape=24, activation="gelu")
    layers = depthwise(24, 7, padding=3), *norm
    spec = spec_of((2, 24, "height", "width"), *layers, sizes={"height": 6, "width": 7})
    sizes = [{"height": 1, "width": 1}, {"height": 9, "width": 11}]
    assert kinds(verify(spec, "sm_90", sizes=sizes, fusing="most"))[0] == "conv layer_norm"


def test_a_norm_whose_input_is_stored_too():
    layers = depthwise(10, 3, dilation=2, name="filtered"), layer("layer_norm", axis=1, name="norm")
    spec = spec_of((2, 10, 9, 15), *layers, dtype="bfloat16", outputs=["filtered", "norm"])
    schedule = DepthwiseSchedule(channels=2, columns=2, lanes=5, groups=2, rows=2, stages=3)
    assert kinds(verify(spec, schedule=schedule, fusing="most")) == ["conv layer_norm"]


def test_a_norm_over_another_axis_stays_apart():
    spec = spec_of((2, 8, 10, 10), depthwise(8, 3), layer("layer_norm", axis=3))
    assert kinds(verify(spec, fusing="most")) == ["conv", "layer_norm"]


def test_a_broadcast_operand_may_come_first():
    layers = layer("global_avg_pool", name="mean"), layer("sub", "mean", "input"), depthwise(8, 3, padding=1)
    assert kinds(verify(spec_of((2, 8, 5, 6), *layers), fusing="most")) == ["mean", "elementwise conv"]
