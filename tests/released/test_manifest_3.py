"""A folder with named sizes, and a manifest of version 3, loads, runs, checks and builds again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import convgen

FOLDER = Path(__file__).with_name("manifest_3") / "unet"
STORED = dict(np.load(FOLDER.with_name("results.npz")))


def test_it_gives_its_stored_results_and_keeps_its_promises_and_rules():
    net = convgen.load(FOLDER, device="emulator")
    for case in (0, 1):
        np.testing.assert_array_equal(net(STORED[f"input_{case}"]), STORED[f"output_{case}"], strict=True)
    for size, message in [((514, 4), "at most 512"), ((4, 5), "must agree")]:
        with pytest.raises(convgen.SpecError, match=message):
            net(np.zeros((1, 8, *size), np.float16))


@pytest.mark.slow
def test_it_passes_its_check(cli):
    done = cli("check", FOLDER, "--device", "emulator")
    assert done.status == 0 and "passed" in done.out, done.out + done.err


@pytest.mark.slow
def test_it_is_built_again_with_its_weights_for_other_sizes(cli):
    copy = shutil.copytree(FOLDER, FOLDER.name)
    done = cli("build", copy, "-o", ".", "--size", "height=256", "--size", "width=256")
    assert done.status == 0, done.err
    # New kernels may sum in another order.
    rounding = 4 * float(np.finfo(np.float16).eps * np.abs(STORED["output_1"]).max())
    result = convgen.load(copy, device="emulator")(STORED["input_1"])
    np.testing.assert_allclose(result, STORED["output_1"], 0, rounding, equal_nan=False, strict=True)
