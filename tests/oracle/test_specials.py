"""A NaN or an infinity passes where rounding decides it, and nowhere else."""

import numpy as np
import pytest

from convgen import oracle
from convgen.frontends.spec.build import build_spec
from tests.support import conv, layer, spec_of, verify

nan, inf = np.nan, np.inf
SUM = conv(1, 1, bias=False, name="sum")


def passing(candidates, cells, *layers, weights=None, dtype="float32", rewrites_weights=False):
    """The candidates that pass for the first output of the layers, on one pixel. Weights default to 1."""
    graph = build_spec(spec_of((1, len(cells), 1), *layers, dtype=dtype)).graph
    checkpoint = {key: np.ones(weight.shape) for key, weight in graph.stored_weights.items()}
    checkpoint |= {key: np.reshape(value, checkpoint[key].shape) for key, value in (weights or {}).items()}
    (name,) = graph.outputs.values()
    known = {"input": graph.dtype.store(np.reshape(cells, (1, -1, 1)))}
    expected = oracle.expect(graph, name, known, checkpoint, rewrites_weights)

    def passes(candidate):
        result = expected.value.copy()
        result.flat[0] = candidate
        return oracle.compare(result, expected).ok

    return str([candidate for candidate in candidates if passes(candidate)])


@pytest.mark.parametrize(
    ("cells", "right"),
    [
        ([1, -1], [nan, 0]),
        ([1, -1 - 2**-23], [nan, 0]),
        ([2, -1], [1]),
        ([1, -1.001], [nan]),
        ([0, 0], [0]),
        ([inf, 1], [inf]),
    ],
)
def test_a_root_may_be_nan_only_within_the_bound_of_zero(cells, right):
    assert passing([nan, inf, 0, 1], cells, SUM, layer("sqrt")) == str(right)


def test_later_steps_carry_both_outcomes():
    layers = [SUM, layer("sqrt"), layer("exp"), layer("relu6")]
    assert passing([nan, inf, 0, 1], [1, -1 - 2**-23], *layers) == str([nan, 1])


@pytest.mark.parametrize(
    ("x", "after", "right"),
    [
        (100, layer("sub", "big", "big"), [nan, inf, -inf, 0]),
        (80, layer("sub", "big", "big"), [0]),
        (100, layer("tanh"), []),
        (100, layer("relu"), [inf]),
    ],
)
def test_a_step_past_float32_may_be_an_infinity(x, after, right):
    assert passing([nan, inf, -inf, 0], [x], layer("exp", name="big"), after) == str(right)


def test_a_fused_step_does_not_overflow_as_float16():
    assert passing([nan, -inf, 0], [-6e4, -6e4], SUM, layer("silu"), dtype="float16") == str([0])


@pytest.mark.parametrize(("cells", "right"), [([inf, 1, -1], [nan, inf, -inf]), ([inf, 1, -2], [-inf])])
def test_an_infinity_times_what_may_be_zero(cells, right):
    layers = [layer("slice", axis=1, start=1), SUM, layer("mul", "input", "sum")]
    assert passing([nan, inf, -inf, 0], cells, *layers) == str(right)


@pytest.mark.parametrize(("cells", "right"), [([0, 1, -1], [nan]), ([0, 2, -1], [])])
def test_zero_over_what_may_be_zero(cells, right):
    assert passing([nan], cells, SUM, layer("div", "input", "sum")) == str(right)


@pytest.mark.parametrize(
    ("cells", "weights", "right"),
    [
        ([inf, -3], [1, 1], [inf]),
        ([inf, inf], [1, -1], [nan]),
        ([inf, 1], [0, 1], [nan]),
        ([nan, inf], [1, 1], [nan]),
        ([inf, 1], [1e-60, 1], [nan, inf]),
        ([3e38, 3e38], [2, -2], [nan, inf, -inf, 0]),
        ([3e38, 3e38], [0.5, -0.5], [0]),
    ],
)
def test_a_sum(cells, weights, right):
    assert passing([nan, inf, -inf, 0], cells, SUM, weights={"sum.weight": weights}) == str(right)


@pytest.mark.parametrize(
    ("cell", "merged", "right"), [(inf, True, [nan, inf]), (inf, False, [nan]), (nan, True, [nan])]
)
def test_an_upsampled_infinity_cancels_itself_unless_weights_are_summed(cell, merged, right):
    layers = [layer("upsample", scale_factor=2), conv(1, 2, bias=False)]
    assert passing(
        [nan, inf, 0], [cell], *layers, weights={"1.weight": [2, -1]}, rewrites_weights=merged
    ) == str(right)


def test_kernels_pass_on_a_root_of_sums_that_cancel():
    x = np.random.default_rng(0).standard_normal((1, 64, 200)).astype(np.float32)
    x[:, -1] = -x[:, :-1].sum(1, np.float64)
    spec = spec_of(x.shape, conv(1, 1, bias=False, activation="sqrt"), dtype="float32")
    (y,) = verify(spec, inputs={"input": x}, weights={"0.weight": np.ones((1, 64, 1))}).outputs().values()
    assert (np.isnan(y[:, 0]) != (x.sum(1, np.float64) < 0)).any()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_merged_upsampling_passes_on_an_infinity(arch):
    x = np.ones((1, 8, 5, 5), np.float32)
    x[0, 3, 2, 2] = inf
    spec = spec_of(x.shape, layer("upsample", scale_factor=2), conv(16, 3, padding=1))
    (y,) = verify(spec, arch, inputs={"input": x}).outputs().values()
    assert np.isinf(y[..., 3:7, 3:7]).all() and np.isfinite(y).sum() == 16 * (100 - 16)


@pytest.mark.parametrize("hole", [nan, inf])
@pytest.mark.parametrize(
    "convolution",
    [
        conv(8, 3, padding=1, algorithm="direct", name="c"),
        conv(8, 3, padding=1, algorithm="implicit_gemm", name="c"),
        conv(8, 3, padding=1, groups=8, name="c"),
        layer("conv_transpose", out_channels=8, kernel_size=3, stride=2, name="c"),
    ],
)
def test_a_weight_that_is_not_finite_may_meet_the_padding_or_not(convolution, hole):
    spec = spec_of((1, 8, 4, 4), convolution, dtype="float16")
    weights = {key: np.ones(w.shape) for key, w in build_spec(spec).graph.stored_weights.items()}
    weights["c.weight"][0, 0, 0, 0] = hole
    verify(spec, weights=weights)


@pytest.mark.parametrize(("taps", "right"), [([inf, 1, 1], [nan, 2]), ([1, inf, 1], [inf])])
def test_only_on_the_padding_may_it_give_either(taps, right):
    padded = conv(1, 3, padding=1, bias=False, name="c")
    assert passing([nan, inf, 0, 2], [2], padded, weights={"c.weight": taps}) == str(right)


@pytest.mark.parametrize(("size", "right"), [(65504, [nan, inf, -inf, 0]), (60000, [0])])
def test_either_of_two_cells_at_the_limit_may_overflow_alone(size, right):
    layers = [conv(2, 1, bias=False, name="both"), layer("mean", axis=[1], keepdim=True)]
    keys = {"weights": {"both.weight": np.eye(2)}, "dtype": "float16"}
    assert passing([nan, inf, -inf, 0], [size, -size], *layers, **keys) == str(right)
