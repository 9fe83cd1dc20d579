import random

import numpy as np
import pytest

import convgen
from benchmarks import layers
from benchmarks.counts import count
from convgen import SpecError
from convgen.kernels.conv.row_walk import DepthwiseSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds, verify_a_drawn_schedule
from tests.support import DTYPES, conv, layer, lowered, spec_of, verify

MODES = ["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]


def depthwise(channels, kernel, **keys):
    return conv(channels, kernel, groups=channels, **{"algorithm": "depthwise", **keys})


@seeds(8, 128)
def test_random_layers(seed):
    draw = random.Random(seed)
    channels = draw.choice([5, 6, 8, 12, 16, 24, 33, 40, 72, 136])
    kernel, stride = [draw.randint(1, 7) for _ in "yx"], [draw.choice([1, 1, 2, 2, 3]) for _ in "yx"]
    dilation = [draw.choice([1, 1, 1, 2, 3]) for _ in "yx"]
    sizes = [(k - 1) * d + draw.randint(1, 14) for k, d in zip(kernel, dilation, strict=True)]
    padding = [
        [draw.randint(0, min(k + 1, size - 1)) for _ in "ab"] for k, size in zip(kernel, sizes, strict=True)
    ]
    keys = {"stride": stride, "dilation": dilation, "padding": padding, "padding_mode": draw.choice(MODES)}
    layer = depthwise(channels, kernel, bias=draw.random() < 0.7, activation="hardswish", **keys)
    spec = spec_of([draw.choice([1, 2, 300]), channels, *sizes], layer, dtype=draw.choice(DTYPES))
    arch = draw.choice(list(TARGETS))
    verify_a_drawn_schedule(draw, spec, arch, "depthwise", batch=2)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (7, 1)])
@pytest.mark.parametrize("past_the_tile", [-1, 0, 1])
def test_tile_edges(kernel, stride, past_the_tile):
    schedule = DepthwiseSchedule(channels=2, columns=4, lanes=8, groups=3, rows=5, stages=3)
    shape = [1, 32 + 2 * past_the_tile, (5 + past_the_tile) * stride, (12 + past_the_tile) * stride]
    verify(spec_of(shape, depthwise(shape[1], kernel, stride=stride, padding=kernel // 2)), schedule=schedule)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_residual_at_another_batch(arch):
    layers = depthwise(24, 5, padding=2), layer("add", "0", "input", activation="relu")
    assert verify(spec_of([64, 24, 11, 9], *layers), arch, batch=3).families == ["depthwise"]


def test_padded_pitch_and_concat():
    spec = spec_of(
        [2, 8, 7, 6],
        conv(20, 1, algorithm="direct"),
        depthwise(20, 3, padding=1),
        depthwise(8, 3, padding=1, **{"from": "input"}),
        depthwise(8, 3, padding=1),
        layer("concat", "2", "3"),
        outputs=["1", "4"],
    )
    assert verify(spec).families == ["direct", *["depthwise"] * 3]


def test_a_nan_reaches_only_the_outputs_over_it():
    x = np.ones((2, 16, 9, 9), np.float32)
    x[0, 3, 4, 8] = np.nan
    spec = spec_of(x.shape, depthwise(16, 3, padding=1, stride=2, bias=False, activation="relu"))
    y = convgen.compile(spec, {"0.weight": np.ones((16, 1, 3, 3))}, device="emulator")(x)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 3, 2, 4]]


@pytest.mark.parametrize(
    ("kernel", "dtype", "family"),
    [
        (3, "float16", "depthwise"),
        (7, "float16", "grouped"),
        (15, "float16", "banded"),
        (9, "float32", "depthwise"),
    ],
)
def test_auto(kernel, dtype, family):
    spec = spec_of([64, 144, 56, 56], depthwise(144, kernel, algorithm="auto"), dtype=dtype)
    assert lowered(spec, "sm_90").program.groups[0].family == family


@pytest.mark.parametrize(
    ("shape", "layer", "reason"),
    [
        ([1, 8, 9, 9], conv(16, 3, groups=8, algorithm="depthwise"), "not depthwise"),
        ([1, 8, 5, 5, 5], depthwise(8, 3), "not 2D"),
        ([1, 8, 20, 20], depthwise(8, 3, stride=5), "stride"),
        ([1, 8, 20, 20], depthwise(8, 15), "registers"),
    ],
)
def test_declines(shape, layer, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of(shape, layer))


def small_depthwise_rows():
    rows = (row for row in layers.rows() if row["groups"] == row["in_channels"] and row["kernel"] != "31x31")
    return [pytest.param(row, id=row["name"]) for row in rows]


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", small_depthwise_rows())
def test_suite_rows_waste_no_traffic(row, arch):
    spec = layers.spec_of(row)
    if row["kernel"] == "7x7":  # which `auto` gives to tensor cores
        spec["layers"][0]["algorithm"] = "depthwise"
    counts = count(spec, TARGETS[arch])
    assert counts.family.startswith("depthwise")
    assert counts.sector_use >= 0.9
    assert counts.traffic <= 1.5
    assert counts.conflicts == counts.spill_bytes == 0
