"""Edits that one batch of ordinary numbers does not show."""

import re
from pathlib import Path

import numpy as np
import pytest

import convgen
from benchmarks import planted_edits
from convgen.checkpoint import seeded_checkpoint
from convgen.nvrtc import compile_cuda
from tests.support import conv, layer, spec_of

SMALL = (1, 4, 5, 5)


def direct(activation, **keys):
    return conv(4, 1, algorithm="direct", activation=activation, **keys)


def edited(spec, old, new, weights=None, arch="sm_80"):
    net = convgen.compile(spec, weights, device="emulator", arch=arch)
    assert (report := net.check()), str(report)
    source, count = re.subn(old, new, net.source)
    assert count
    net.binary = compile_cuda(source, arch)
    return net


EDITS = {
    "relu6's limit": (spec_of(SMALL, direct("relu6")), r"6\.0f", "6e4f"),
    "a far limit": (
        spec_of(SMALL, layer("clip", max=3e6), dtype="float32"),
        r"(3000000\.0|3e\+?0?6)f",
        "4e6f",
    ),
    "a pool's sample": (
        spec_of((1, 8, 6, 6), layer("max_pool", kernel_size=2)),
        r"(input \+ \(?)sample",
        r"\g<1>0",
    ),
    "where a maximum starts": (
        spec_of((1, 8, 6, 6), layer("max_pool", kernel_size=2), dtype="float32"),
        r"__uint_as_float\(0xff800000u\)",
        "-3.4e38f",
    ),
    "a norm's eps": (
        spec_of((1, 64), layer("layer_norm", axis=1, eps=1e-12), dtype="float32"),
        r"1e-12f",
        "1e-10f",
    ),
    "a tie": (
        spec_of((1, 40), layer("argmax"), dtype="float32"),
        "index < other.index",
        "index > other.index",
    ),
    "a guard in mending": (
        spec_of((2, 3, 24, 32), conv(8, 7, stride=2, padding=3, algorithm="stem")),
        r"in_x < 0 \|\| in_x >= 32",
        "in_x < 0",
    ),
    "a lost NaN": (spec_of(SMALL, direct("relu")), r"larger\(x\[i\], 0", "fmaxf(x[i], 0"),
    "a narrow branch": (
        spec_of(SMALL, layer("elementwise", expr="where(abs(x / 3 - 700) < 0.01, 5.5, x)"), dtype="float32"),
        r"5\.5f",
        "6.5f",
    ),
    "an equality": (spec_of(SMALL, layer("elementwise", expr="x * (x >= 37)")), r"a\[i\] >= b", "a[i] > b"),
    "a negative slope": (
        spec_of(SMALL, layer("prelu", num_parameters=4)),
        r"\* slope\[i\]",
        "* fabsf(slope[i])",
    ),
    "an overlap": (
        spec_of((1, 30, 6), layer("nms", iou_threshold=0.5), dtype="float32"),
        r"> 0\.5f",
        "> 0.52f",
    ),
    "a score": (
        spec_of((1, 30, 6), layer("nms", score_threshold=0.25), dtype="float32"),
        r"> 0\.25f",
        ">= 0.25f",
    ),
    "a second tile of samples": (
        spec_of((1, 64), layer("linear", out_features=64)),
        r"row_tile \* TILE_ROWS",
        "0",
    ),
    "a partial tile": (
        spec_of((8, 64, 2, 4), conv(64, 1, algorithm="implicit_gemm")),
        r"position < positions \? position : -1",
        "position",
    ),
    "a NaN that spreads": (
        spec_of((1, 1, 12), conv(8, 3, padding="causal", algorithm="stem")),
        r"watch\.alarmed\(\)",
        "false",
    ),
}


@pytest.mark.parametrize(("spec", "old", "new"), EDITS.values(), ids=EDITS)
def test_an_edit_fails(spec, old, new):
    assert edited(spec, old, new).check().first_failure.detail.startswith("alone, on probing inputs")


def test_a_persistent_kernel_takes_more_than_one_tile():
    spec = spec_of((1, 64, 8, 8), conv(32, 1, algorithm="wgmma"))
    assert not edited(spec, r"\(tiles\), gridDim\.x", "(tiles), 2 * gridDim.x", arch="sm_90").check()


def test_a_deep_layer_that_the_users_weights_starve_is_reached():
    spec = spec_of(SMALL, direct("tanh"), direct("sigmoid"), direct("relu6", name="deep"))
    graph = convgen.compile(spec, device="emulator").spec.graph
    weights = {key: 0 * w for key, w in seeded_checkpoint(graph.stored_weights, graph.dtype).items()}
    net = edited(spec, r"6\.0f", "6.5f", weights)
    assert net.check(np.zeros(SMALL)).first_failure.name == "deep"


def test_a_fixed_batch_is_probed_in_rounds():
    spec = spec_of((1, 4, 6), layer("reshape", shape=[2, 12]), layer("relu6"), fixed_batch=True)
    assert not edited(spec, r"6\.0f", "6e4f").check()


def test_a_folder_with_its_own_weights_fails_from_the_command_line(cli):
    Path("n.toml").write_text(
        "input = [1, 4, 5, 5]\n"
        'layers = [{ op = "conv", out_channels = 4, kernel_size = 1, activation = "relu6" }]'
    )
    np.savez("w.npz", **{"0.weight": np.full((4, 4, 1, 1), 1e-3), "0.bias": np.zeros(4)})
    assert cli("build", "n.toml", "--weights", "w.npz").status == cli("check", "generated/n").status == 0
    source = Path("generated/n/n.cu")
    source.write_text(source.read_text().replace("6.0f", "6e4f"))
    assert cli("check", "generated/n").status == cli("check", "generated/n", "--weights", "w.npz").status == 1


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(SMALL, layer("exp", name="e"), layer("sigmoid", "input", name="s"), layer("mul", "e", "s")),
        spec_of((2, 48, 14, 14), conv(48, 3, groups=48), conv(24, 1, activation="relu6")),
        spec_of(SMALL, direct("sqrt")),
    ],
    ids=["a power", "a separable pair", "a root"],
)
def test_what_probing_inputs_take_out_of_range_fails_no_right_kernel(spec):
    assert (report := convgen.compile(spec, device="emulator").check()), str(report)


def test_the_study_finds_edits_that_change_a_result_and_check_fails_them():
    outcomes = list(planted_edits.outcomes(planted_edits.EPILOGUES[0], each=3, seed=0))
    changed = [outcome for outcome in outcomes if outcome.effect == planted_edits.CHANGED]
    assert changed and all(outcome.failure for outcome in changed)
