import random

import numpy as np
import pytest

import convgen
from benchmarks.counts import count
from benchmarks.layers import with_open_axes
from convgen import SpecError
from convgen.kernels.conv.banded import BandedSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds, verify_a_drawn_schedule
from tests.support import conv, layer, lowered, spec_of, verify


def banded(channels, kernel, **keys):
    return conv(channels, kernel, groups=channels, **{"algorithm": "banded", **keys})


@seeds(5, 65)
def test_random_layers(seed):
    draw = random.Random(seed)
    channels, kernel = (
        draw.choice([1, 3, 6, 8, 12, 16]),
        [draw.choice([1, 5, 9, 12, 13, 27, 31]) for _ in "yx"],
    )
    padding = [[draw.randrange(k) for _ in "ab"] for k in kernel]
    sizes = [max(k - sum(pair), 1) + draw.randrange(70) for k, pair in zip(kernel, padding, strict=True)]
    arch = draw.choice(list(TARGETS))
    dtype = "float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16"])
    layer = banded(channels, kernel, padding=padding, activation="gelu")
    layout = draw.choice(["channels_first", "channels_last"]) if channels <= 4 else "channels_last"
    spec = spec_of([draw.choice([1, 300]), channels, *sizes], layer, dtype=dtype, layout=layout)
    verify_a_drawn_schedule(draw, spec, arch, "banded", batch=2)


@pytest.mark.parametrize("past_the_tile", [-1, 0, 1])
def test_tile_edges(past_the_tile):
    spec = spec_of([1, 8, 16 + past_the_tile, 24 + past_the_tile], banded(8, 9, padding=4))
    verify(spec, schedule=BandedSchedule(rows=16, columns=24))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_31x31_with_a_residual_at_another_batch(arch):
    layers = banded(16, 31, padding=15, algorithm="auto"), layer("add", "0", "input", activation="relu")
    run = verify(spec_of([64, 16, 20, 28], *layers), arch, batch=2)
    assert run.families == ["banded"]
    assert run.counters[0].count("mma") and not run.counters[0].main_loop_bank_conflicts


@pytest.mark.parametrize("channels", [8, 16])
def test_a_tile_that_spans_only_the_typical_width(channels):
    spec = with_open_axes(spec_of([1, 16, 9, 22], banded(16, [3, 21], padding=[[1, 1], [9, 11]])))
    sizes = [{"height": 3, "width": width} for width in (1, 24, 25, 53)]
    verify(spec, schedule=BandedSchedule(16, 24, channels), sizes=sizes)


def test_the_default_on_hopper_moves_whole_sectors():
    counts = count(spec_of([64, 128, 56, 56], banded(128, 31, padding=15)), TARGETS["sm_90"])
    assert counts.sector_use > 0.9 and not counts.conflicts and not counts.spill_bytes


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_warps_take_two_channels_in_turn(layout):
    layers = banded(32, [5, 9], padding="same"), layer("add", "0", "input", activation="relu")
    run = verify(spec_of([2, 32, 17, 19], *layers, layout=layout), schedule=BandedSchedule(16, 16, 16))
    assert not run.counters[run.families.index("banded")].main_loop_bank_conflicts


def test_a_nan_stays_under_its_windows():
    x = np.ones((2, 8, 12, 12), np.float32)
    x[0, 3, 6, 6] = np.nan
    weights = {"0.weight": np.ones((8, 1, 9, 9)), "0.bias": np.zeros(8)}
    y = convgen.compile(spec_of(x.shape, banded(8, 9, padding=4)), weights, device="emulator")(x)
    assert np.isnan(y[0, 3, 2:11, 2:11]).all()
    assert np.isnan(y).sum() == 9 * 9


@pytest.mark.parametrize(
    ("keys", "dtype", "arch", "reason"),
    [
        ({}, "float32", "sm_80", "needs float16"),
        ({}, "bfloat16", "sm_75", "needs float16"),
        ({"stride": 2}, "float16", "sm_80", "stride"),
        ({"padding": 4, "padding_mode": "reflect"}, "float16", "sm_80", "not zeros"),
        ({"padding": 9}, "float16", "sm_80", "as wide as"),
    ],
)
def test_declines(keys, dtype, arch, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of([1, 8, 20, 20], banded(8, 9, **keys), dtype=dtype), arch)
