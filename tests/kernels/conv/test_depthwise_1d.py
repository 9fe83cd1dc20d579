import random

import pytest

from convgen import SpecError
from convgen.kernels.conv.depthwise_1d import LineSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds, verify_a_drawn_schedule
from tests.support import DTYPES, conv, layer, lowered, spec_of, verify

LAYOUTS = ["channels_first", "channels_last"]
MODES = ["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]


def depthwise(channels, kernel, **keys):
    return conv(channels, kernel, groups=channels, **{"algorithm": "depthwise_1d", **keys})


@seeds(8, 128)
def test_random_layers(seed):
    draw = random.Random(seed)
    channels, kernel = draw.choice([1, 3, 6, 8, 20, 64, 72]), draw.choice([1, 2, 3, 4, 4, 5, 9, 31])
    dilation, unit = draw.choice([1, 1, 1, 2, 3, 16]), draw.choice([1, 2, 8, 16])
    length = ((kernel - 1) * dilation // unit + draw.randint(1, 12)) * unit
    padding = draw.choice(["causal", "same", "valid", (kernel - 1) * dilation])
    keys = {"stride": draw.choice([1, 1, 2, 3]), "dilation": dilation, "padding": padding}
    layer = depthwise(channels, kernel, padding_mode=draw.choice(MODES), activation="silu", **keys)
    shape = [draw.choice([1, 4096]), channels, length]
    spec = spec_of(shape, layer, dtype=draw.choice(DTYPES), layout=LAYOUTS[seed % 2])
    arch = draw.choice(list(TARGETS))
    verify_a_drawn_schedule(draw, spec, arch, "depthwise_1d", batch=3, among=4)


@pytest.mark.parametrize(
    ("layout", "length"),
    [*(("channels_last", n) for n in (7, 8, 9)), *(("channels_first", n) for n in (8, 264))],
)
def test_run_edges(layout, length):
    spec = spec_of([2, 16, length], depthwise(16, 4, padding="causal"), layout=layout)
    verify(spec, schedule=LineSchedule(width=8, repeats=4))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_auto_needs_no_layout_pass(layout):
    layers = (
        depthwise(24, 4, padding="causal", algorithm="auto"),
        layer("add", "0", "input", activation="relu"),
    )
    assert verify(spec_of([64, 24, 48], *layers, layout=layout), "sm_90", batch=3).families == [
        "depthwise_1d"
    ]


@pytest.mark.parametrize(
    ("shape", "layer", "reason"),
    [
        ([1, 8, 9], conv(8, 3, algorithm="depthwise_1d"), "not depthwise"),
        ([1, 8, 5, 5], depthwise(8, 3), "not 1D"),
        ([1, 8, 99], depthwise(8, 65), "64 taps"),
        ([1, 8, 99], depthwise(8, 3, stride=9), "stride"),
    ],
)
def test_declines(shape, layer, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of(shape, layer))
