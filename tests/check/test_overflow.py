from pathlib import Path

import numpy as np
import pytest

import convgen
from tests.support import conv, layer, spec_of

SHAPE = (1, 8, 2, 2)
X = np.full(SHAPE, 100.0)
WIDE = conv(8, 1, name="wide", bias=False)
WEIGHTS = {"wide.weight": np.full((8, 8, 1, 1), 100.0)}


def verdict(layers, x=X, weights=WEIGHTS, **header):
    return convgen.compile(spec_of(x.shape, *layers, **header), weights, device="emulator").check(x).verdict


def test_the_report_names_the_first_layer_that_overflows_and_the_remedy():
    found = verdict([layer("relu"), WIDE, layer("leaky_relu"), layer("max_pool", kernel_size=2)])
    assert found.startswith("FAILED") and "the layer 'wide' overflows: it reaches 80,000" in found
    assert "65,504; compile with the dtype bfloat16 or float32" in found


def test_the_remedy_works():
    assert verdict([WIDE], dtype="bfloat16").startswith("passed")


def test_a_value_that_comes_back_before_it_is_rounded_is_no_overflow():
    assert verdict([WIDE, layer("relu6")]).startswith("passed")


def test_an_overflow_that_a_kernel_hides_inside_itself_fails():
    layers = [conv(48, 3, groups=48, name="a", bias=False), conv(24, 1, name="b", bias=False), layer("tanh")]
    weights = {"a.weight": np.full((48, 1, 3, 3), 100.0), "b.weight": np.full((24, 48, 1, 1), 2.0**-24)}
    found = verdict(layers, np.full((2, 48, 14, 14), 100.0), weights)
    assert "the layer 'a' overflows" in found


@pytest.mark.parametrize("x", [100.0, 1000.0])
def test_float32_overflows_too_and_so_may_the_oracle(x):
    found = verdict([layer("exp", name="power")], np.full(SHAPE, x), None, dtype="float32")
    assert "the layer 'power' overflows" in found and "bfloat16" not in found


def test_an_input_that_the_dtype_cannot_hold_fails():
    assert "the input 'input' overflows: it reaches 100,000" in verdict([layer("tanh")], 1000 * X)


def test_an_infinity_that_was_given_or_is_exact_is_no_overflow():
    assert verdict([layer("exp")], np.inf * X).startswith("passed")
    assert verdict([layer("sub", "input", "input", name="zero"), layer("div", "input", "zero")]).startswith(
        "passed"
    )


@pytest.mark.parametrize("after", [layer("sqrt"), layer("div", "input", "wide")])
def test_what_comes_of_a_sum_that_cancels_is_no_overflow(after):
    x = X * np.resize([1, -1], 8).reshape(1, 8, 1, 1)
    assert verdict([WIDE, after], x).startswith("passed")


def test_an_overflow_of_float32_that_a_later_step_hides_fails():
    layers = [
        layer("exp", name="power"),
        layer("div", "power", "input"),
        layer("sqrt"),
        layer("clip", max=1e30),
    ]
    assert "the layer 'power' overflows" in verdict(layers, X, None, dtype="float32")


def test_seeded_weights_or_inputs_prove_no_overflow():
    assert verdict([WIDE], 600 * X, None).startswith("passed")
    weights = {"wide.weight": np.full((8, 8, 1, 1), 6e4)}
    assert convgen.compile(spec_of(SHAPE, WIDE), weights, device="emulator").check()


def test_a_folder_overflows_with_its_packed_weights(cli):
    Path("n.toml").write_text(
        'input = [1, 8, 2, 2]\ndtype = "float16"\n'
        'layers = [{ name = "wide", op = "conv", out_channels = 8, kernel_size = 1, bias = false }]'
    )
    np.savez("w.npz", **WEIGHTS)
    np.save("large.npy", X)
    np.save("small.npy", X / 2)
    assert cli("build", "n.toml", "--weights", "w.npz").status == 0
    outcome = cli("check", "generated/n", "--input", "large.npy")
    assert outcome.status == 1 and "the layer 'wide' overflows" in outcome.out
    assert cli("check", "generated/n", "--input", "small.npy").status == 0
    assert cli("check", "generated/n", "--input", "small.npy", "--batch", 2).status == 2
