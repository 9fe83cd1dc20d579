"""The gradients under the stand-in for a GPU's driver."""

import warnings

import pytest
from typer.testing import CliRunner

import convgen
from convgen import oracle
from convgen.base import limits
from convgen.check import seeded_inputs
from convgen.cli import app
from tests.kernels.gradients.support import gradient_spec
from tests.kernels.gradients.test_ops import BOTH
from tests.measure.test_fused import in_this_process, tuned
from tests.measure.test_trials import unmet_gpu, written
from tests.standin.harness import net_of
from tests.standin.system import system

pytestmark = [pytest.mark.standin, pytest.mark.slow]


def test_chunks_carry_their_sums(monkeypatch):
    monkeypatch.setattr(limits, "LAUNCH_ELEMENTS", 400)
    net = net_of(BOTH)
    for batch in (8, 2, 8):
        inputs = seeded_inputs(net.spec.graph, batch, seed=batch)
        for name, actual in net(**inputs).items():
            assert oracle.compare(actual, oracle.expect(net.spec.graph, name, inputs, {})).ok


def test_it_is_vetted_tuned_and_benchmarked(tmp_path):
    unmet_gpu()
    spec = gradient_spec([2, 16, 4, 4], 16, 1) | {"name": "tiny"}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        in_this_process(patch)
        net_of(spec)
        assert "compare" in system.ran
        (outcome,) = tuned(path := written(tmp_path, spec))
        assert outcome["offered"] > 1 and not outcome["rejected"]
        assert "tuning file" in convgen.compile(path).program.groups[0].reason
        done = CliRunner().invoke(app, ["bench", str(path), "--no-cudnn"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
