import numpy as np
import pytest

from convgen.kernels.ops.reduce import ReduceSchedule
from tests.kernels.ops.support import every_format, run, side_by_side
from tests.support import layer, lowered, spec_of, verify

IMAGE = (2, 24, 5, 8)


@every_format
def test_every_reduction(dtype, layout, arch):
    spec = side_by_side(
        (IMAGE, layer("softmax")),
        (IMAGE, layer("argmax", axis=2)),
        (IMAGE, layer("global_avg_pool", activation="relu")),
        (IMAGE, layer("mean", axis=[1, 3]), layer("batch_norm")),
        (IMAGE, layer("layer_norm", axis=1, name="norm"), layer("add", "norm", "in#")),
        (IMAGE, layer("group_norm", num_groups=4, activation="silu")),
        ((2, 3, 17), layer("instance_norm")),
        ((2, 1000), layer("softmax"), layer("argmax")),
        ((2, 2, 3, 2, 3, 5), layer("slice", axis=5, step=-2), layer("layer_norm", normalized_shape=[3, 3])),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_sets_split_over_blocks(layout):
    """The last part is short, and for the shortest sets it is empty."""
    layers = [
        layer("softmax", axis=2),
        layer("argmax", axis=2),
        layer("global_avg_pool", activation="tanh"),
        layer("group_norm", num_groups=2),
        layer("layer_norm", axis=1),
    ]
    spec = side_by_side(*(((2, 8, 200), table) for table in layers), layout=layout)
    groups = verify(spec, schedule=ReduceSchedule(team=4, parts=3)).lowered.program.groups
    assert [len(group.launches) for group in groups if group.family == "reduce"] == [3, 2, 2, 3, 3]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_one_large_sample_fills_the_gpu(layout):
    spec = spec_of((1, 128, 512, 512), layer("group_norm", num_groups=32), layout=layout)
    (group,) = lowered(spec, "sm_90").program.groups
    summarise, _, apply = group.launches
    assert min(summarise.grid(batch=1, sm_count=132), apply.grid(batch=1, sm_count=132)) >= 4 * 132


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_variance_survives_a_large_mean(layout):
    """A float32 sum of squares would lose the variance altogether."""
    x = 10_000 + np.random.default_rng(0).standard_normal((1, 8, 40_000), np.float32)
    spec = spec_of(x.shape, layer("group_norm", num_groups=2, affine=False), dtype="float32", layout=layout)
    groups = run(spec, input=x).reshape(2, -1)
    np.testing.assert_allclose(groups.std(1), 1, atol=1e-3)
    np.testing.assert_allclose(groups.mean(1), 0, atol=5e-3)


@pytest.mark.parametrize(
    ("dtype", "layout", "largest"),
    [
        ("int64", "channels_first", 9e18),
        ("float32", "channels_last", 3e38),
        ("bfloat16", "channels_first", 3e38),
    ],
)
def test_a_norm_of_the_largest_values_of_a_type(dtype, layout, largest):
    sizes = np.array([largest, largest / 3e9, 3e18, 100]).reshape(4, 1, 1)
    x = (np.random.default_rng(0).uniform(-1, 1, (4, 8, 40)) * sizes).astype(
        "i8" if dtype == "int64" else "f4"
    )
    for norm in (layer("layer_norm", axis=1), layer("group_norm", num_groups=2)):
        verify(spec_of(x.shape, norm, dtype="float32", layout=layout, input_dtype=dtype), inputs={"input": x})


def masked_rows(length):
    rows = np.random.default_rng(length).standard_normal((6, length)) * 20
    rows[0, :-2] = rows[1] = rows[2, ::2] = -np.inf
    rows[3, -1], rows[4, 5] = np.nan, np.inf
    rows[5] = np.linspace(-6e4, 6e4, length)
    return rows


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_softmax_of_masked_rows(dtype):
    inputs = {f"in{number}": masked_rows(length) for number, length in enumerate([127, 128, 129, 5000])}
    spec = side_by_side(*((x.shape, layer("softmax")) for x in inputs.values()), dtype=dtype)
    verify(spec, inputs=inputs)
    for result in run(spec, **inputs):
        assert not result[0, :-2].any() and not result[2, ::2].any()
        assert np.isnan(result[[1, 3, 4]]).all()


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_argmax_takes_the_first_nan_or_the_first_of_the_largest(layout):
    x = np.zeros((1, 600, 4))
    x[0, [70, 71, 500], 0] = 3
    x[0, :, 1] = -np.inf
    x[0, 2, 2], x[0, [301, 599], 2] = np.inf, np.nan
    x[0, 599, 3] = 1
    assert run(spec_of(x.shape, layer("argmax"), layout=layout), input=x).tolist() == [[70, 0, 301, 599]]


def test_a_norm_of_bytes_whose_sets_lie_side_by_side():
    norm = layer("layer_norm", axis=1)
    verify(spec_of([3, 32, 2, 6, 4], norm, layout="channels_first", input_dtype="uint8"))
