import numpy as np
import pytest

from tests.kernels.ops.support import every_format, run, side_by_side
from tests.support import layer, spec_of, verify


def unpooled(**keys):
    """The values change between the pool and the unpool, and differ from window to window."""
    return (
        layer("max_pool", name="pool#", **keys),
        layer("softmax", axis=-1),
        layer("max_unpool", indices="pool#", activation="leaky_relu"),
    )


@every_format
def test_windows(dtype, layout, arch):
    spec = side_by_side(
        ((2, 16, 9, 8), layer("max_pool", kernel_size=3, stride=2, padding=1, activation="sigmoid")),
        ((2, 3, 11), layer("avg_pool", kernel_size=3, dilation=2, padding=[[0, 3]], ceil_mode=True)),
        ((2, 8, 3, 4, 5), layer("max_pool", kernel_size=[1, 2, 2], stride=1, padding=[2, 0, 1])),
        ((2, 8, 9, 9), layer("avg_pool", kernel_size=6, stride=2, padding=7, count_include_pad=False)),
        ((2, 8, 5, 7), layer("max_pool", kernel_size=[5, 7])),
        ((2, 3, 7, 5), *unpooled(kernel_size=2)),
        ((2, 8, 5, 8), *unpooled(kernel_size=3, stride=1, padding=1)),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


def test_unpooling_counts_more_taps_than_bfloat16_can():
    spec = side_by_side(((2, 8, 700), *unpooled(kernel_size=300, stride=200)), dtype="bfloat16")
    verify(spec)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_nan_infinities_and_ties(arch):
    """Sample i has a NaN at tap i. The rest are all minus infinity, hold both infinities, or tie."""
    x = np.full((12, 8, 9), -2.0)
    x[range(9), :, range(9)] = np.nan
    x[9] = -np.inf
    x[10, :, 2], x[10, :4, 7] = np.inf, -np.inf
    shape = (12, 8, 3, 3)
    spec = side_by_side(
        (shape, layer("max_pool", kernel_size=3, stride=1, padding=1)),
        (shape, layer("max_pool", kernel_size=3)),
        (shape, layer("avg_pool", kernel_size=2, stride=1, padding=1)),
        (shape, layer("global_avg_pool")),
        (shape, layer("max_pool", kernel_size=2, padding=1, name="p"), layer("max_unpool", indices="p")),
    )
    verify(spec, arch, inputs=dict.fromkeys(spec["inputs"], x.reshape(shape)))


def test_unpooling_assigns_and_the_last_window_wins():
    layers = [
        layer("max_pool", kernel_size=3, stride=1),
        layer("constant", shape=[1, 4]),
        layer("max_unpool", indices="0"),
    ]
    x = np.array([[[0, 1, 9, 2, 3, 4]]])
    result = run(spec_of(x.shape, *layers), {"1.value": np.array([[10, 20, 30, 40]])}, input=x)
    assert result.ravel().tolist() == [0, 0, 30, 0, 0, 40]
