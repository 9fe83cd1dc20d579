"""The specs and folders of 0.1.0 load, run, check and build again."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import convgen

RELEASE = Path(__file__).with_name("0.1.0")
# Each folder, and the arch whose stored results it gives.
FOLDERS = {
    "sm_80/classifier": "sm_80",
    "sm_80/resize": "sm_80",
    "sm_80/vocoder": "sm_80",
    "sm_90/classifier": "sm_90",
    "sm_90_tuned/classifier": "sm_90",
}
# New kernels may sum in another order. This is how many epsilons of an output's largest value that may cost.
EPSILONS = {np.float16: 4, np.float32: 16}
COPIED = ("nearest", "exact")  # outputs with no arithmetic in them

each_folder = pytest.mark.parametrize("folder", FOLDERS)


def copy_of(folder):
    return Path(shutil.copytree(RELEASE / folder, Path(folder).name))


def weights_of(name):
    path = RELEASE / f"specs/{name}.npz"
    return path if path.exists() else None


def stored(name, part):
    return dict(np.load(RELEASE / f"results/{name}.{part}.npz"))


def results_of(net):
    results = net(**stored(net.name, "inputs"))
    return results if isinstance(results, dict) else {"output": results}


def assert_as_stored(net, arch, exactly=False):
    results, expected = results_of(net), stored(net.name, arch)
    assert list(results) == list(expected)
    for name, wanted in expected.items():
        rounding = EPSILONS[wanted.dtype.type] * float(np.finfo(wanted.dtype).eps * np.abs(wanted).max())
        tolerance = 0 if exactly or name in COPIED else rounding
        np.testing.assert_allclose(results[name], wanted, 0, tolerance, equal_nan=False, strict=True)


@each_folder
def test_a_folder_gives_its_stored_results(folder):
    load = runpy.run_path(str(RELEASE / folder / "__init__.py"))["load"]
    assert_as_stored(load(device="emulator"), FOLDERS[folder], exactly=True)


@pytest.mark.parametrize("folder", ["sm_80/vocoder", "sm_80/classifier", "sm_90/classifier"])
def test_a_folder_packs_new_weights_as_its_release_did(folder):
    net = convgen.load(RELEASE / folder, weights_of(Path(folder).name), device="emulator")
    assert_as_stored(net, FOLDERS[folder], exactly=True)


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if "tuned" not in folder])
def test_a_folder_passes_its_check(cli, folder):
    done = cli("check", RELEASE / folder, "--device", "emulator")
    assert done.status == 0 and "passed" in done.out, done.out + done.err


def test_a_folder_runs_the_source_that_lies_in_it(cli):
    source = copy_of("sm_80/resize") / "resize.cu"
    source.write_text(source.read_text().replace("return value[0];", "return -value[0];", 1))
    results, expected = results_of(convgen.load("resize", device="emulator")), stored("resize", "sm_80")
    np.testing.assert_equal(results, expected | {"nearest": -expected["nearest"]})
    assert cli("check", "resize", "--device", "emulator").status == 1

    edited, refused = source.read_text(), cli("build", "resize", "-o", ".")
    assert refused.status == 2 and "was edited" in refused.err and source.read_text() == edited


@each_folder
def test_a_folder_is_built_again_in_its_place(cli, folder):
    copy, arch = copy_of(folder), FOLDERS[folder]
    weights = weights_of(copy.name)
    done = cli("build", copy, "-o", ".", "--arch", arch, *(("--weights", weights) if weights else ()))
    assert done.status == 0, done.err
    assert {path.name for path in copy.iterdir()} >= {path.name for path in (RELEASE / folder).iterdir()}
    assert_as_stored(convgen.load(copy, device="emulator"), arch)


@pytest.mark.parametrize("folder", ["sm_80/vocoder", "sm_90/classifier"])
def test_a_build_without_weights_keeps_them_right_or_refuses(cli, folder):
    copy, arch = copy_of(folder), FOLDERS[folder]
    done = cli("build", copy, "-o", ".", "--arch", arch)
    assert done.status == 0 or "pass --weights" in done.err
    assert_as_stored(convgen.load(copy, device="emulator"), arch)


@pytest.mark.parametrize(
    ("spec", "arch"),
    [
        ("specs/classifier", "sm_90"),
        ("specs/resize", "sm_80"),
        ("specs/vocoder", "sm_80"),
        ("tuned/classifier", "sm_80"),
        ("tuned/vocoder", "sm_80"),
    ],
)
def test_a_spec_gives_its_stored_results(spec, arch):
    net = convgen.compile(RELEASE / f"{spec}.toml", weights_of(Path(spec).name), arch=arch, device="emulator")
    assert_as_stored(net, arch)
