"""Single layers that other compilers have got wrong."""

import json
from pathlib import Path

import numpy as np
import pytest

from convgen.check import seeded_inputs
from convgen.frontends.spec.build import build_spec
from tests.kernels.ops.support import every_format, run, side_by_side
from tests.support import spec_of, verify

ALL = json.loads((Path(__file__).parents[2] / "data/cases.json").read_text())
CASES = {case["id"]: case for case in ALL if not case["layer"]["op"].startswith("conv")}


@every_format
def test_every_case_has_its_shape_and_agrees_with_the_oracle(dtype, layout, arch):
    branches = [(case["input"], case["layer"]) for case in CASES.values()]
    spec = side_by_side(*branches, dtype=dtype, layout=layout, fixed_batch=True)
    graph = build_spec(spec).graph
    assert [list(graph[name].shape) for name in graph.outputs] == [case["output"] for case in CASES.values()]
    # Padding that took part in a maximum would win against these.
    verify(spec, arch, inputs={name: -np.abs(x) for name, x in seeded_inputs(graph).items()})


@pytest.mark.parametrize("value", [1, 100])
def test_a_float16_mean_neither_stalls_nor_overflows(value):
    case = CASES["avgpool_global_16k"]
    assert run(spec_of(case["input"], case["layer"]), input=np.full(case["input"], value)).item() == value


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("nearest_size_float_tie", [row * 6 // 74 for row in range(74)]),
        ("nearest_scale_near_2", [row * 100 // 205 for row in range(8)]),
    ],
)
def test_nearest_picks_its_rows_in_whole_numbers(name, sources):
    case = CASES[name]
    result = run(spec_of(case["input"], case["layer"]), input=np.indices(case["input"])[2])
    assert result[0, 0, :, 0].tolist() == sources
