import numpy as np
import pytest

from convgen.kernels.conv.row_walk import DepthwiseSchedule
from tests.support import conv, layer, lowered, spec_of, verify


def depthwise(channels, kernel=3, **keys):
    return conv(channels, kernel, groups=channels, padding="same", algorithm="depthwise", **keys)


def kinds(compilation):
    return [task.kinds for task in compilation.tasks]


@pytest.mark.parametrize(
    ("dtype", "arch", "norm"),
    [
        ("float16", "sm_90", layer("group_norm", num_groups=3, activation="silu")),
        ("bfloat16", "sm_80", layer("instance_norm")),
        pytest.param("float32", "sm_75", layer("group_norm", num_groups=1), marks=pytest.mark.slow),
    ],
)
def test_a_producer_measures_its_norm(dtype, arch, norm):
    spec = spec_of((2, 12, 7, 9), depthwise(12, dilation=2, activation="relu"), norm, dtype=dtype)
    schedule = DepthwiseSchedule(channels=2, columns=2, lanes=4, groups=2, rows=3, stages=2)
    result = verify(spec, arch, schedule=schedule, batch=3, fusing="most")
    assert kinds(result.lowered) == ["conv moments", "elementwise"]


@pytest.mark.parametrize("pool", [layer("global_avg_pool", activation="tanh"), layer("mean", axis=[2, 3])])
def test_what_only_a_mean_reads_is_not_stored(pool):
    result = verify(spec_of((2, 16, 5, 9), depthwise(16, activation="silu"), pool), fusing="most")
    (task,) = result.lowered.tasks
    assert not task.stored


@pytest.mark.parametrize("other", [layer("mean", axis=[1, 2]), layer("avg_pool", kernel_size=2)])
def test_other_means_are_no_statistics(other):
    spec = spec_of((2, 16, 6, 6), depthwise(16), other)
    assert len(lowered(spec, fusing="most").tasks) == 2


def test_a_small_norm_alone_stays_one_launch():
    compilation = lowered(spec_of((2, 8, 50), layer("group_norm", num_groups=2), layout="channels_first"))
    assert kinds(compilation) == ["group_norm"] and len(compilation.program.groups[0].launches) == 1


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_moments_of_the_largest_the_smallest_and_equal_values(layout):
    x = (
        np.random.default_rng(0).uniform(-1, 1, (6, 8, 40))
        * np.array([3e38, 3e18, 1e-25, 1, 0, 0])[:, None, None]
    )
    x += np.array([0, 0, 0, 1e4, 3e38, 100.1])[:, None, None]
    for norm in (layer("group_norm", num_groups=2, affine=False), layer("instance_norm")):
        spec = spec_of(x.shape, norm, dtype="float32", layout=layout)
        result = verify(spec, inputs={"input": x.astype(np.float32)}, fusing="none")
        assert kinds(result.lowered) == ["moments", "elementwise"]
        (y,) = result.outputs().values()
        assert not y[4:].any()


def test_named_sizes():
    layers = depthwise(8), layer("group_norm", num_groups=2), depthwise(8), layer("global_avg_pool")
    spec = spec_of((2, 8, "height", "width"), *layers, sizes={"height": 6, "width": 7})
    verify(spec, sizes=[{"height": 1, "width": 1}, {"height": 13, "width": 18}], fusing="most")


def excited(channels, squeezed):
    products = conv(squeezed, 1, activation="silu"), conv(channels, 1, activation="sigmoid", name="gate")
    return layer("global_avg_pool"), *products, layer("mul", "source", "gate")


@pytest.mark.parametrize(
    ("dtype", "arch", "channels", "squeezed"),
    [("float16", "sm_90", 72, 5), pytest.param("tfloat32", "sm_80", 21, 12, marks=pytest.mark.slow)],
)
def test_squeeze_and_excite_takes_two_launches(dtype, arch, channels, squeezed):
    source = conv(channels, 3, groups=channels, activation="silu", name="source")
    spec = spec_of((2, channels, 9, 8), source, *excited(channels, squeezed), dtype=dtype)
    result = verify(spec, arch, batch=3, fusing="most").lowered
    assert kinds(result) == ["conv mean conv conv", "elementwise"]
    assert len(result.program.groups[0].launches) == 2


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_a_pool_and_linear_layers_that_others_read_too(layout):
    layers = (
        layer("mean", axis=[2, 3], name="pooled"),
        layer("linear", out_features=20, activation="relu", name="hidden"),
        layer("linear", out_features=11, name="scores"),
    )
    header = {"sizes": {"height": 5}, "outputs": ["pooled", "hidden", "scores"], "layout": layout}
    sizes = [{"height": 1}, {"height": 40}]
    result = verify(spec_of((2, 12, "height", 6), *layers, **header), sizes=sizes, fusing="most")
    assert kinds(result.lowered) == ["mean conv conv"]
