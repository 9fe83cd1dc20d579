"""Attention that is spelled as products and a softmax."""

import numpy as np
import pytest

import convgen
from convgen.kernels.gemm.attention.tiling import AttentionSchedule
from tests.support import layer, lowered, verify

INPUTS = {"q": [2, 2, 20, 8], "k": [2, 2, 8, 36], "v": [2, 2, 36, 12]}
SCORES, MIXED = layer("matmul", "q", "k", name="scores"), layer("matmul", "shares", "v", name="y")
SHARES = layer("softmax", axis=-1, name="shares")
MASKED = layer("elementwise", expr="where(m, x / 3, -1e999)") | {"from": {"x": "scores", "m": "mask"}}


def turned(source, name):
    return layer("transpose", source, dim0=-1, dim1=-2, name=name)


def spelled(*layers, **header):
    return {
        "inputs": INPUTS,
        "dtype": "float16",
        "layout": "channels_first",
        "layers": list(layers),
        **header,
    }


def families(spec):
    return [group.family for group in lowered(spec).program.groups]


SPELLINGS = {
    "a bias, a cap and an activation": spelled(
        SCORES | {"dtype": "float32"},
        layer("constant", shape=[2, 20, 36], name="bias"),
        layer("add", "scores", "bias", dtype="float32"),
        layer("elementwise", expr="5 * tanh(x / 5)", dtype="float32"),
        SHARES,
        MIXED | {"activation": "relu"},
    ),
    "a bias that widens the stack": spelled(
        SCORES,
        layer("constant", shape=[3, 20, 36], name="bias"),
        layer("add", "bias", "scores"),
        SHARES,
        MIXED,
        inputs={name: [2, 1, *shape[2:]] for name, shape in INPUTS.items()},
    ),
    "values on the left": spelled(
        SCORES, SHARES, turned("shares", "right"), turned("v", "left"), layer("matmul", "left", "right")
    ),
    "keys down the rows": spelled(
        turned("k", "left"),
        turned("q", "right"),
        layer("matmul", "left", "right", name="scores"),
        layer("constant", shape=[36, 1], name="bias"),
        layer("sub", "scores", "bias"),
        SHARES | {"axis": -2},
        turned("shares", "by_query"),
        layer("matmul", "by_query", "v"),
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_becomes_one_kernel(spelling):
    assert verify(SPELLINGS[spelling]).families == ["attention"]


def test_a_row_that_is_wholly_masked_stays_nan():
    spec = spelled(
        SCORES, MASKED, SHARES, MIXED, inputs=INPUTS | {"mask": [2, 1, 20, 1]}, input_dtype={"mask": "bool"}
    )
    inputs = {name: np.ones(shape, np.float16) for name, shape in INPUTS.items()}
    verified = verify(spec, inputs=inputs | {"mask": np.arange(40).reshape(2, 1, 20, 1) != 3})
    assert verified.families == ["attention"]
    assert np.argwhere(np.isnan(verified.outputs()["y"]).any((1, 3))).tolist() == [[0, 3]]


@pytest.mark.parametrize("splits", [1, 2])
def test_a_mask_after_the_softmax_zeroes_even_the_shares_that_are_nan(splits):
    gated = layer("elementwise", expr="where(g == 0, 0, x)", name="gated") | {
        "from": {"x": "shares", "g": "gate"}
    }
    masks = {"mask": [2, 1, 20, 1], "gate": [2, 1, 20, 36]}
    layers = SCORES, MASKED, SHARES, gated, layer("matmul", "gated", "v", name="y")
    spec = spelled(*layers, inputs=INPUTS | masks, input_dtype=dict.fromkeys(masks, "bool"))
    random = np.random.default_rng(0)
    inputs = {name: random.random(shape).astype(np.float16) for name, shape in INPUTS.items()}
    mask, gate = np.ones(masks["mask"], bool), random.random(masks["gate"]) < 0.6
    mask[0, 0, :2], inputs["q"][0, :, 2:4, 0] = False, np.nan
    gate[0, 0, :4], gate[0, 0, [1, 3], 35] = False, True
    schedule = AttentionSchedule(16, 16, 16, 16, 16, splits=splits)
    verified = verify(spec, schedule=schedule, inputs=inputs | {"mask": mask, "gate": gate})
    assert verified.families == ["attention"]
    y = verified.outputs()["y"][0]
    assert not y[:, [0, 2]].any() and np.isnan(y[:, [1, 3]]).all()


@pytest.mark.parametrize("splits", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_as_pytorch_exports_it_with_scaled_operands_and_no_nans(splits):
    scaled = [layer("elementwise", name, expr="x * 0.6", name=f"{name}_scaled") for name in "qk"]
    guarded = SHARES | {"activation": {"expr": "where(isnan(x), 0, x)"}}
    spec = spelled(*scaled, layer("matmul", "q_scaled", "k_scaled"), guarded, MIXED)
    inputs = {
        name: np.random.default_rng(0).random(shape).astype(np.float16) for name, shape in INPUTS.items()
    }
    inputs["q"][0, 0, :3, 0], inputs["v"][0, 0, 30, 5] = (np.nan, np.inf, -np.inf), np.nan
    verified = verify(spec, schedule=AttentionSchedule(16, 16, 16, 16, 16, splits=splits), inputs=inputs)
    assert verified.families == ["attention"]
    assert (np.isnan(y := verified.outputs()["y"][0, 0, :3]) == (np.arange(12) == 5)).all() and not y[
        :, :5
    ].any()


@pytest.mark.parametrize(
    "spec",
    [
        spelled(SCORES, SHARES, MIXED, outputs=["shares", "y"]),
        spelled(SCORES, SHARES | {"axis": -2}, MIXED),
        spelled(SCORES, SHARES | {"activation": "tanh"}, MIXED),
        spelled(SCORES, SHARES | {"activation": {"expr": "where(x < 0.01, 0, x)"}}, MIXED),
        spelled(SCORES, SHARES | {"activation": {"expr": "where(isnan(x), 1, x)"}}, MIXED),
        spelled(SCORES, SHARES, MIXED | {"dtype": "bfloat16"}),
    ],
)
def test_what_only_looks_like_it_is_left(spec):
    assert "attention" not in families(spec)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "tfloat32", "float32"])
def test_probes_hold_it_to_the_layers_as_written(dtype):
    scaled = layer("elementwise", "q", expr="x * 0.35", name="scaled")
    spec = spelled(scaled, layer("matmul", "scaled", "k"), SHARES, MIXED, dtype=dtype)
    assert (report := convgen.compile(spec, device="emulator").check()).ok, str(report)
