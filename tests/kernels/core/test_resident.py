"""What holds for both families that keep their weights in registers."""

import numpy as np
import pytest

import convgen
from benchmarks import layers
from benchmarks.counts import count
from convgen.checkpoint import seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from convgen.program.target import TARGETS
from tests.support import conv, spec_of

ROWS = {row["name"]: row for row in layers.rows() if row["family"] in ("stem", "grouped")}


@pytest.mark.parametrize(("algorithm", "channels", "groups"), [("stem", 3, 1), ("grouped", 16, 4)])
def test_a_nan_stays_in_its_sample(algorithm, channels, groups):
    spec = spec_of([400, channels, 4, 8], conv(16, 3, padding=1, groups=groups, algorithm=algorithm))
    graph = build_spec(spec).graph
    net = convgen.compile(spec, seeded_checkpoint(graph.stored_weights, graph.dtype), device="emulator")
    x = np.ones((3, channels, 4, 8), np.float16)
    x[1] = np.nan
    y = net(x)
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[::2]).all()


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize("name", ROWS)
def test_the_suites_rows_waste_no_memory_traffic(name, arch):
    counts = count(layers.spec_of(ROWS[name]), TARGETS[arch])
    assert counts.family == ROWS[name]["family"]
    assert counts.tensor_cores
    assert counts.spill_bytes == counts.conflicts == 0
    assert counts.sector_use >= 0.9
    assert counts.traffic <= 1.5
