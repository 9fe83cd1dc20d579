"""benchmarks/gpu.sh from end to end on the stand-in driver, with tiny layers. Its times mean nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.layers import SUITE
from tests.gpu.standin import Card

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.sh"


def run_script(folder, variables, card, names, *options):
    rows = [f"{name},dense,Tiny,conv,1,16,16,4x4,1x1,1x1,0x0,1x1,1,0x0" for name in names]
    (folder / "layers.csv").write_text("\n".join([SUITE.read_text().splitlines()[0], *rows]))
    # PyTorch for the CPU has nothing to race, and takes seconds to import.
    (folder / "torch.py").write_text("class cuda:\n    is_available = bool\n\n\nTensor = cuda\n")
    path = f"{folder}{os.pathsep}{variables['PYTHONPATH']}"
    done = subprocess.run(
        [SCRIPT, "--layers", "layers.csv", "--output", ".", *options],
        cwd=folder,
        env={**os.environ, **variables, **card.variables(), "PYTHON": sys.executable, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
    (result,) = folder.glob("stand-in-*.json")
    return done, json.loads(result.read_text())


def test_a_row_that_faults_costs_that_row_alone(tmp_path, standin_variables):
    options = ("--only", "case", "direct", "--steps", "contact", "layers", "--row-seconds", "300")
    card, names = Card(faults="case_faults_implicit"), ["case_faults", "case_good"]
    done, result = run_script(tmp_path, standin_variables, card, names, *options)
    assert done.returncode == 1 and "FAILED case_faults" in done.stdout
    faults, good = result["layers"]
    assert faults["convgen_us"] is good["error"] is None and "ILLEGAL_ADDRESS" in faults["error"]
    assert min(good["convgen_us"], good["direct_us"], good["floor_us"]) > 0 and len(good["checked"]) == 2
    assert (
        result["first_contact"] == {"direct": "ok", "ceilings": "ok"}
        and result["ceilings"]["copy_gb_per_s"] > 0
    )


@pytest.mark.slow
def test_a_row_that_hangs_costs_that_row_alone(tmp_path, standin_variables):
    options = ("--row-seconds", "30", "--steps", "layers", "float32")
    _, result = run_script(tmp_path, standin_variables, Card(hangs="hangs"), ["hangs", "good"], *options)
    for hangs, good in (result["layers"], result["float32"]):
        assert "did not end within 30 s" in hangs["error"] and good["convgen_us"] > 0


@pytest.mark.slow
def test_a_family_that_fails_first_contact_is_left_out_of_the_timings(tmp_path, standin_variables):
    options = ("--only", "_integers", "case", "--steps", "contact", "layers", "tuning", "--minutes", "5")
    _, result = run_script(tmp_path, standin_variables, Card((90,), faults="_wgmma_"), ["case"], *options)
    assert result["left_out_families"] == ["wgmma"]
    assert result["first_contact"]["gemm_one_step_integers"] == "ok"
    assert result["layers"][0]["families"] == ["implicit_gemm"]
    assert result["tuning"][0]["entry"]["family"] == "implicit_gemm"
