import random

import numpy as np
import pytest

import convgen
from convgen.compiler.lowering.choice import candidates
from convgen.kernels.conv.separable.tile import SeparableSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds, verify_a_drawn_schedule
from tests.support import conv, layer, lowered, spec_of, verify


def pair(channels, outputs, kernel=3, between="relu6", after=None, **keys):
    keys = {"padding": kernel // 2, **({"activation": between} if between else {}), **keys}
    return conv(channels, kernel, groups=channels, **keys), conv(outputs, 1, **(after or {}))


def families(spec, arch="sm_80"):
    return [group.family for group in lowered(spec, arch).program.groups]


@seeds(4, 90)
def test_random_blocks(seed):
    draw = random.Random(seed)
    expands, projects = [(True, True), (False, True), (True, False)][seed % 3]
    hidden = draw.choice([16, 24, 40, 72, 96, 128, 144] + [7, 10] * projects)
    keys = {
        "stride": draw.choice([1, 1, 2, 2, [1, 2]]),
        "dilation": draw.choice([1, 1, 1, 2]),
        "padding_mode": draw.choice(["zeros", "zeros", "zeros", "replicate", "reflect"]),
        "bias": draw.random() < 0.7,
    }
    between = draw.choice([None, "relu6", "sigmoid"])
    layers = pair(hidden, draw.choice([8, 12, 24, 36, 64, 80]), draw.choice([3, 3, 5, 7]), between, **keys)
    layers = [conv(hidden, 1, activation="silu")] * expands + list(layers[: 1 + projects])
    channels = draw.choice([5, 12, 16, 24, 40, 64]) if expands else hidden
    arch = draw.choice(list(TARGETS))
    dtype = "float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16"])
    spec = spec_of([1, channels, draw.randint(7, 16), draw.randint(7, 20)], *layers, dtype=dtype)
    verify_a_drawn_schedule(draw, spec, arch, "separable", batch=2, fusing="most")


@pytest.mark.parametrize("past_the_tile", [-1, 1])
def test_tile_edges(past_the_tile):
    schedule = SeparableSchedule(chunk=32, columns=10, strips=2, rows=3, stages=3)
    shape, hidden = [1, 16 + 8 * past_the_tile, 6 + past_the_tile, 10 + past_the_tile], 96 + 8 * past_the_tile
    spec = spec_of(shape, conv(hidden, 1), *pair(hidden, 16 + 4 * past_the_tile))
    assert verify(spec, schedule=schedule, fusing="most").families == ["separable"]


@pytest.mark.parametrize(("chunk", "stride", "expands"), [(16, 2, True), (32, 2, False), (64, 1, True)])
def test_no_bank_conflict_in_the_main_loop(chunk, stride, expands):
    layers = [conv(128, 1)] * expands + list(pair(128, 24, stride=stride))
    spec = spec_of([1, 24 if expands else 128, 8, 8], *layers)
    offered = (choice.schedule for choice in candidates(lowered(spec, fusing="most").tasks[0]))
    run = verify(spec, schedule=next(each for each in offered if each.chunk == chunk), fusing="most")
    assert [counters.main_loop_bank_conflicts for counters in run.counters] == [0]


@pytest.mark.parametrize("statistic", [layer("global_avg_pool"), layer("group_norm", num_groups=4)])
def test_gathers_statistics_of_what_it_stores(statistic):
    """The tile has spare threads, and overhangs the picture and the channels."""
    schedule = SeparableSchedule(chunk=32, columns=6, strips=1, rows=4, stages=2, channel_tiles=2)
    layers = conv(104, 1, activation="silu"), pair(104, 8)[0], statistic
    spec = spec_of([2, 16, "height", 7], *layers, outputs=["1", "2"], sizes={"height": 9})
    run = verify(spec, schedule=schedule, sizes=[{"height": 1}, {"height": 9}], fusing="most")
    assert (run.families[0], len(run.lowered.tasks[0].stages)) == ("separable", 3)


def test_the_hidden_padding_is_zero_and_not_the_bias():
    spec = spec_of([1, 8, 5, 5], conv(16, 1), *pair(16, 4, between=None, bias=False))
    assert families(spec) == ["separable"]
    weights = {"0.weight": np.zeros((16, 8, 1, 1)), "0.bias": np.ones(16), "1.weight": np.ones((16, 1, 3, 3))}
    weights |= {"2.weight": np.ones((4, 16, 1, 1)), "2.bias": np.zeros(4)}
    y = convgen.compile(spec, weights, device="emulator")(np.ones(spec["input"], np.float32))
    taps = np.array([2, 3, 3, 3, 2])
    assert (y == 16 * np.outer(taps, taps)).all()


def test_a_bottleneck_with_a_residual_takes_every_size():
    layers = conv(48, 1), layer("prelu", num_parameters=48), *pair(48, 16), layer("add", "3", "input")
    spec = spec_of([2, 16, "height", "width"], *layers, sizes={"height": 8, "width": 8})
    sizes = [{"height": 1, "width": 1}, {"height": 9, "width": 19}]
    assert verify(spec, sizes=sizes, fusing="most").families == ["separable"]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_block_with_batch_norms_and_a_residual(arch):
    depthwise, pointwise = pair(24, 24, between=None, bias=False)
    layers = depthwise, layer("batch_norm", activation="relu6"), pointwise, layer("batch_norm")
    run = verify(spec_of([8, 24, 14, 14], *layers, layer("add", "3", "input")), arch, batch=3)
    (group,) = run.lowered.program.groups
    assert (group.family, group.layers, group.rewrites_weights) == ("separable", tuple("01234"), True)


def test_one_column_and_one_slope_for_all_channels():
    spec = spec_of([2, 8, 5, 1], conv(24, 1), layer("prelu"), *pair(24, 8))
    assert verify(spec, fusing="most").families == ["separable"]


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
        spec_of([1, 16, 8, 8], conv(32, 1), pair(32, 8)[0], outputs=["0", "1"]),
        spec_of([256, 32, 56, 56], *pair(32, 1024)),
    ],
    ids=[
        "asked",
        "1x1 asked",
        "strided",
        "read twice",
        "float32",
        "residual between",
        "expansion read",
        "too slow",
    ],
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
