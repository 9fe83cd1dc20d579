"""A NaN or an infinity reaches the outputs that read it and no others, whatever zeros a family packs."""

from functools import partial

import numpy as np
import pytest

from convgen.check import seeded_inputs
from convgen.frontends.spec.build import build_spec
from convgen.kernels.conv.stem.family import StemSchedule
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule
from tests.support import conv, in_a_concat, lowered, spec_of, verify

SPECIALS = (np.nan, np.inf, -np.inf)


def up(out_channels, kernel_size, **keys):
    return conv(out_channels, kernel_size, op="conv_transpose", stride=2, **keys)


def with_specials(spec, batch=None):
    """Seeded inputs, with each special at the two ends of a sample and somewhere between."""
    inputs, random = seeded_inputs(build_spec(spec).graph, batch), np.random.default_rng(0)
    for x in inputs.values():
        x.flat[random.choice(x.size, 3, replace=False)] = SPECIALS
        x[0].flat[-1], x[-1].flat[0] = np.inf, np.nan
    return inputs


def mends(run):
    """Whether a kernel went on to look for NaNs among its outputs."""
    return any(counted.count("setp.nan") for counted in run.counters)


def test_a_causal_layer_knows_nothing_of_a_later_nan():
    x = np.ones((1, 1, 12), np.float32)
    x[..., 7:] = np.nan
    run = verify(spec_of(x.shape, conv(8, 3, padding="causal")), inputs={"input": x})
    (y,) = run.outputs().values()
    assert run.families == ["stem"]
    assert np.isfinite(y[..., :7]).all() and np.isnan(y[..., 7:]).all()


@pytest.mark.parametrize(
    ("family", "arch", "input", "tested", "header"),
    [
        ("stem", "sm_90", (2, 3, 21, 37), conv(40, 7, stride=2, padding=3, activation="relu"), {}),
        (
            "stem",
            "sm_75",
            (2, 3, 9, 19),
            conv(5, 3, padding=1, padding_mode="reflect"),
            {"layout": "channels_first"},
        ),
        ("stem", "sm_80", (2, 1, 4, 6, 11), conv(12, 3, padding=1), {"dtype": "tfloat32"}),
        ("grouped", "sm_90", (3, 40, 9, 19), conv(40, 3, groups=10, padding=1, activation="relu6"), {}),
        ("grouped", "sm_80", (2, 10, 41), conv(15, 4, groups=5, stride=2, dilation=2), {"dtype": "bfloat16"}),
        ("banded", "sm_90", (2, 12, 19, 70), conv(12, [5, 13], groups=12, padding=[2, 5]), {}),
        ("implicit_gemm", "sm_80", (2, 16, 9, 9), up(3, 3, padding=1), {}),
        ("implicit_gemm", "sm_80", (2, 16, 70), up(8, 5, groups=2), {"dtype": "float32"}),
        ("im2col", "sm_90", (2, 8, 5, 6), up(20, 3, algorithm="im2col"), {}),
    ],
)
def test_what_packed_zeros_spoil_is_mended(family, arch, input, tested, header):
    spec = spec_of(input, tested | {"algorithm": family}, **header)
    merged = GemmSchedule(64, 32, 32, stages=2, merged=1) if family == "implicit_gemm" else None
    assert not mends(verify(spec, arch, schedule=merged))
    run = verify(spec, arch, schedule=merged, inputs=with_specials(spec))
    (y,) = run.outputs().values()
    assert family in run.families and mends(run)
    assert np.isnan(y).any() and np.isfinite(y).any()
    assert np.isinf(y).any() or tested.get("activation") == "relu6"


def test_the_block_that_joins_split_sums_mends_them():
    spec = spec_of((1, 256, 5), up(4, 3))
    schedule = GemmSchedule(64, 32, 32, stages=3, splits=2, merged=1)
    assert mends(verify(spec, schedule=schedule, inputs=with_specials(spec, batch=2)))


@pytest.mark.parametrize(
    ("family", "arch", "input", "tested"),
    [
        ("stem", "sm_80", (2, 3, 5, 9), conv(8, 3)),
        ("grouped", "sm_80", (2, 12, 5, 9), conv(12, 3, groups=3)),
        ("grouped", "sm_80", (2, 24, 5, 9), conv(24, 3, groups=2)),
        ("narrow", "sm_80", (2, 24, 5, 9), conv(16, 3, algorithm="narrow")),
        ("narrow", "sm_90", (2, 24, 5, 9), conv(16, 3, algorithm="narrow")),
        ("wgmma", "sm_90", (2, 24, 5, 9), up(16, 3, padding=1, output_padding=1)),
        ("implicit_gemm", "sm_80", (2, 20, 5, 9), up(16, 3, padding=1)),
    ],
)
def test_nothing_comes_from_a_neighbour_in_a_concat(family, arch, input, tested):
    """The layer reads tanh(x), which is finite where x, next to it in memory, is infinite."""
    spec = in_a_concat(input, tested | {"algorithm": family})
    inputs = with_specials(spec)
    inputs["x"][1] = np.inf
    assert family in verify(spec, arch, inputs=inputs).families


def test_an_input_of_nothing_but_nans_is_read_once_for_each_store():
    spec = spec_of((1, 3, 16, 16), conv(8, 7, algorithm="stem"))
    run = partial(verify, spec, schedule=StemSchedule(10, 16, 8, 1))
    clean, spoilt = (run(inputs={"input": np.full(spec["input"], x)}) for x in (1, np.nan))
    loads = spoilt.counters[0].count("ld.global") - clean.counters[0].count("ld.global")
    assert 0 < loads < 7 * 7  # for all the warps together, fewer than one output has taps


@pytest.mark.parametrize(
    ("input", "tested"),
    [
        ((1, 3, 16, 16), conv(32, 4, stride=4)),
        ((1, 32, 8, 8), conv(32, 3, groups=4)),
        ((1, 16, 8, 8), up(3, 4)),
    ],
)
def test_a_layer_with_no_packed_zeros_pays_nothing(input, tested):
    assert "plain_weights" not in lowered(spec_of(input, tested)).device_code
