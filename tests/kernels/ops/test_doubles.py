"""Float64 in specs, against the oracle."""

import numpy as np
import pytest

from convgen import oracle
from convgen.errors import SpecError
from convgen.frontends.spec.build import build_spec
from convgen.ir.doubles import APPROXIMATE, MISSING
from convgen.ir.dtypes import DType
from convgen.ir.expr import PRIMITIVES
from convgen.ir.formulas import FUNCTIONS, parameters_of
from tests.support import layer, spec_of, verify

EDGES = [0.0, -0.0, 0.5, -2.5, 3.0, 1 / 3, -0.1, 1e8 + 0.25, -1e300, 5e-324, 2.0**63, np.inf, -np.inf, np.nan]
PAIRS = {"input": np.array(np.meshgrid(EDGES, EDGES))}


def wide(op, *sources, **keys):
    return layer(op, *sources, dtype="float64", **keys)


def every(*layers, input=(2, 14, 14), **header):
    named = [{"from": "input", **each, "name": f"y{n}"} for n, each in enumerate(layers)]
    return spec_of(input, *named, input_dtype="float64", outputs=[each["name"] for each in named], **header)


def test_every_function_at_the_edges_of_its_range():
    names = [name for name in FUNCTIONS if name in PRIMITIVES and name not in MISSING]
    texts = [f"{name}({', '.join('aba'[: len(parameters_of(name))])})" for name in names]
    texts += ["a * b + a", "-a / b - 0.1", "(a < b) | ~(a != b)", "gelu(a) * sigmoid(b)"]
    assert {*APPROXIMATE} <= {*names}
    spec = every(*(wide("elementwise", expr=text) | {"from": {"a": "input", "b": "b"}} for text in texts))
    spec["layers"].insert(0, layer("transpose", name="b", dim0=1, dim1=2))
    assert "doubles" in verify(spec, inputs=PAIRS).families


def test_casts_to_and_from_every_type():
    spec = every(*(layer("cast", dtype=dtype) for dtype in DType))
    spec["layers"] += [wide("cast", name, name=f"back {name}") for name in spec["outputs"]]
    spec["outputs"] += [f"back {name}" for name in spec["outputs"]]
    verify(spec, inputs=PAIRS)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_moves_and_sums_at_named_sizes(layout):
    spec = every(
        layer("pad", padding=2),
        wide("pad", padding=1, mode="replicate", activation="tanh"),
        wide("upsample", scale_factor=2),
        wide("pad", padding=3),
        layer("concat", "input", "input", axis=2),
        wide("cumsum", axis=1),
        wide("cumsum", axis=2),
        wide("sum", axis=[1, 2]),
        layer("mean", axis=1, keepdim=True),
        input=[2, 6, "length"],
        sizes={"length": 300},
        layout=layout,
    )
    for length in (1, 301):
        x = np.random.default_rng(0).standard_normal((2, 6, length))
        verify(spec, sizes=[{"length": length}], inputs={"input": x})


@pytest.mark.parametrize(
    "step", [wide("elementwise", expr="x * 3"), wide("exp"), wide("cumsum", axis=1), wide("identity")]
)
def test_the_oracle_takes_no_float32_for_a_double(step):
    graph, x = build_spec(every(step)).graph, np.random.default_rng(0).standard_normal((2, 14, 14))
    expected = oracle.expect(graph, "y0", {"input": x}, {})
    assert oracle.compare(expected.value, expected).ok
    assert not oracle.compare(expected.value.astype(np.float32), expected).ok


@pytest.mark.parametrize(
    "step",
    [
        layer("softmax"),
        layer("max", axis=1),
        layer("argmax"),
        layer("pad", padding=1, value=0.1),
        layer("max_pool", kernel_size=2),
        wide("linear", out_features=2),
        wide("elementwise", expr="x ** 0.3"),
    ],
)
def test_any_other_op_is_refused(step):
    with pytest.raises(SpecError, match=r"'y0'.*not supported in float64; cast its input"):
        build_spec(every(step))
