"""A folder with a manifest of version 2 loads, runs, checks and builds again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import convgen

FOLDER = Path(__file__).with_name("manifest_2") / "picture"
STORED = dict(np.load(FOLDER.with_name("results.npz")))


def test_it_gives_its_stored_results_and_keeps_its_bounds():
    net = convgen.load(FOLDER, device="emulator")
    np.testing.assert_array_equal(net(STORED["input"]), STORED["output"], strict=True)
    with pytest.raises(convgen.SpecError, match="64"):
        net(np.zeros((65, 3, 12, 12), np.uint8))


def test_it_passes_its_check(cli):
    done = cli("check", FOLDER, "--device", "emulator")
    assert done.status == 0 and "passed" in done.out, done.out + done.err


def test_it_is_built_again_with_its_weights_or_refuses(cli):
    copy = shutil.copytree(FOLDER, FOLDER.name)
    done = cli("build", copy, "-o", ".", "--arch", "sm_90")
    assert done.status == 0 or "pass --weights" in done.err
    # New kernels may sum in another order.
    rounding = 4 * float(np.finfo(np.float16).eps * np.abs(STORED["output"]).max())
    result = convgen.load(copy, device="emulator")(STORED["input"])
    np.testing.assert_allclose(result, STORED["output"], 0, rounding, equal_nan=False, strict=True)
