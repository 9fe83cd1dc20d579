"""The convolutions of cases.json in each general algorithm."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.support import DTYPES, conv, spec_of, verify

ALGORITHMS = ["direct", "im2col", "implicit_gemm"]
FORMATS = list(product(DTYPES, ["channels_last", "channels_first"]))
CASES = [
    case
    for case in json.loads((Path(__file__).parents[1] / "data" / "cases.json").read_text())
    if case["layer"]["op"] in ("conv", "conv_transpose")
]


def in_every_algorithm(input, tested, **header):
    layers = [{**tested, "name": name, "algorithm": name, "from": ["input"]} for name in ALGORITHMS]
    return spec_of(input, *layers, outputs=ALGORITHMS, **header)


def verify_case(case, dtype, layout):
    result = verify(in_every_algorithm(case["input"], case["layer"], dtype=dtype, layout=layout))
    assert set(ALGORITHMS) <= set(result.families)
    assert {region.shape for region in result.lowered.program.outputs.values()} == {tuple(case["output"])}


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case["id"] for case in CASES])
def test_case(index):
    verify_case(CASES[index], *FORMATS[3 * index % len(FORMATS)])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "layout"), FORMATS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_in_every_format(case, dtype, layout):
    verify_case(case, dtype, layout)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_worked_example(dtype):
    image = [[1, 0, 2, 1, 3], [4, 1, 0, 2, 1], [2, 3, 1, 0, 2], [1, 2, 4, 1, 0], [0, 1, 2, 3, 1]]
    cross = np.array([[[[1, 0, 1], [0, 1, 0], [1, 0, 1]]]], np.float32)
    result = verify(
        in_every_algorithm([1, 1, 5, 5], conv(1, 3, bias=False), dtype=dtype),
        inputs={"input": np.array([[image]], np.float32)},
        weights={f"{name}.weight": cross for name in ALGORITHMS},
    )
    outputs = {name: output[0, 0].tolist() for name, output in result.outputs().items()}
    assert outputs == dict.fromkeys(ALGORITHMS, [[7, 4, 10], [12, 7, 5], [7, 11, 7]])  # noqa: RUF024


def test_float32_is_never_rounded_for_tensor_cores():
    unit = np.eye(64, dtype=np.float32).reshape(64, 64, 1, 1)
    result = verify(
        in_every_algorithm([1, 64, 16, 16], conv(64, 1, bias=False), dtype="float32"),
        inputs={"input": np.full((1, 64, 16, 16), 1024.5, np.float32)},
        weights={f"{name}.weight": unit for name in ALGORITHMS},
    )
    assert all((output == 1024.5).all() for output in result.outputs().values())


@pytest.mark.parametrize(
    ("channels", "tested"),
    [(24, conv(24, 3, padding=1)), (5, conv(3, 3, op="conv_transpose", stride=2))],
    ids=["padded depth", "merged phases"],
)
def test_a_nan_stays_in_its_sample(channels, tested):
    x = np.ones((3, channels, 3, 3), np.float32)
    x[1] = np.nan
    for output in verify(in_every_algorithm(x.shape, tested), inputs={"input": x}).outputs().values():
        assert np.isnan(output[1]).all()
        assert np.isfinite(output[[0, 2]]).all()
