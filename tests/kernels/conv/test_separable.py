import random

import numpy as np
import pytest

import convgen
from convgen.kernels.conv.row_walk import DepthwiseSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds, verify_a_drawn_schedule
from tests.support import conv, layer, lowered, spec_of, verify


def pair(channels, outputs, kernel=3, between="relu6", after=None, **keys):
    keys = {"padding": kernel // 2, **({"activation": between} if between else {}), **keys}
    return conv(channels, kernel, groups=channels, **keys), conv(outputs, 1, **(after or {}))


def families(spec, arch="sm_80"):
    return [group.family for group in lowered(spec, arch).program.groups]


@seeds(5, 65)
def test_random_pairs(seed):
    draw = random.Random(seed)
    channels, outputs = draw.choice([7, 10, 16, 24, 40, 96, 144]), draw.choice([8, 12, 16, 24, 36, 64])
    keys = {
        "stride": draw.choice([1, 2]),
        "dilation": draw.choice([1, 1, 2]),
        "padding_mode": draw.choice(["zeros", "zeros", "replicate"]),
        "bias": draw.random() < 0.7,
    }
    layers = pair(channels, outputs, draw.choice([3, 3, 5]), draw.choice([None, "relu6", "sigmoid"]), **keys)
    arch = draw.choice(list(TARGETS))
    dtype = "float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16"])
    spec = spec_of([1, channels, draw.randint(5, 16), draw.randint(5, 24)], *layers, dtype=dtype)
    verify_a_drawn_schedule(draw, spec, arch, "separable", batch=2)


@pytest.mark.parametrize("past_the_tile", [-1, 0, 1])
def test_tile_edges(past_the_tile):
    schedule = DepthwiseSchedule(channels=4, columns=4, lanes=8, groups=5, rows=6, stages=3)
    shape = [1, 32, 6 + past_the_tile, 20 + past_the_tile]
    run = verify(spec_of(shape, *pair(32, 16 + 4 * past_the_tile)), schedule=schedule)
    assert run.families == ["separable"]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_block_with_batch_norms_and_a_residual(arch):
    depthwise, pointwise = pair(24, 24, between=None, bias=False)
    layers = depthwise, layer("batch_norm", activation="relu6"), pointwise, layer("batch_norm")
    run = verify(spec_of([8, 24, 14, 14], *layers, layer("add", "3", "input")), arch, batch=3)
    (group,) = run.lowered.program.groups
    assert (group.family, group.layers, group.rewrites_weights) == ("separable", tuple("01234"), True)


def test_takes_any_strides():
    """Few channels stay channels-first, and a slice starts off the alignment."""
    assert verify(spec_of([2, 3, 9, 9], *pair(3, 4), layout="channels_first")).families == ["separable"]
    sliced = spec_of([2, 19, 9, 9], layer("slice", axis=1, start=1, stop=17), *pair(16, 8))
    assert verify(sliced).families == ["separable"]


@pytest.mark.parametrize(
    "spec",
    [
        spec_of([1, 16, 8, 8], *pair(16, 8, algorithm="depthwise")),
        spec_of([1, 16, 8, 8], *pair(16, 8, after={"algorithm": "implicit_gemm"})),
        spec_of([1, 16, 8, 8], *pair(16, 8, after={"stride": 2})),
        spec_of([1, 16, 8, 8], *pair(16, 8), outputs=["0", "1"]),
        spec_of([1, 16, 8, 8], *pair(16, 8), dtype="float32"),
        spec_of([1, 16, 8, 8], pair(16, 8)[0], layer("add", "0", "input"), conv(8, 1)),
        spec_of([1, 960, 7, 7], *pair(960, 320)),
        spec_of([256, 32, 56, 56], *pair(32, 1024)),
    ],
    ids=["asked", "1x1 asked", "strided", "read twice", "float32", "residual between", "too big", "too slow"],
)
def test_left_apart(spec):
    assert "separable" not in families(spec)


def test_a_nan_reaches_only_the_outputs_over_it():
    x = np.ones((2, 24, 7, 9), np.float32)
    x[0, 23, 6, 8] = np.nan
    spec = spec_of(x.shape, *pair(24, 8))
    assert families(spec) == ["separable"]
    weights = {"0.weight": np.ones((24, 1, 3, 3)), "1.weight": np.ones((8, 24, 1, 1))}
    y = convgen.compile(spec, weights | {"0.bias": np.ones(24), "1.bias": np.ones(8)}, device="emulator")(x)
    assert np.isnan(y[0, :, 5:, 7:]).all()
    assert np.isnan(y).sum() == 8 * 2 * 2


def test_an_added_channel_that_overflows_reaches_no_output():
    """Four exponentials take zero past float16, and the real channels' sums of -9 stay in it."""
    depthwise, pointwise = pair(24, 8, between="exp", bias=False, padding=0)
    spec = spec_of([2, 24, 7, 9], depthwise, *[layer("exp")] * 3, pointwise)
    weights = {"0.weight": np.ones((24, 1, 3, 3)), "4.weight": np.ones((8, 24, 1, 1)), "4.bias": np.ones(8)}
    assert verify(spec, inputs={"input": -np.ones(spec["input"])}, weights=weights).families == ["separable"]
