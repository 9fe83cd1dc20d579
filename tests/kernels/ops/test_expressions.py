import re

import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from convgen.oracle.steps import CURVES
from tests.support import conv, layer, lowered, spec_of, verify

X = (2, 8, 5, 6)
nan, inf = np.nan, np.inf


def elementwise(expr, name=None, **variables):
    return {"op": "elementwise", "expr": expr, "name": name, **({"from": variables} if variables else {})}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# Each text, and the same in NumPy.
FORMULAS = {
    "x + sin(a * x) ** 2 / a": lambda x, a: x + np.sin(a * x) ** 2 / a,
    "x * tanh(softplus(x)) - mish(a)": lambda x, a: (
        x * np.tanh(np.logaddexp(x, 0)) - a * np.tanh(np.logaddexp(a, 0))
    ),
    "where((x > 0.5) & ~(a >= 1) | (x == -2), -x, 2 - a)": lambda x, a: np.where(
        (x > 0.5) & ~(a >= 1) | (x == -2), -x, 2 - a
    ),
    "(x < a) - (x <= 1) / (1 + (a != 2))": lambda x, a: 1.0 * (x < a) - (x <= 1) / (1 + (a != 2)),
    "minimum(x, a) - maximum(0.25, -x)": lambda x, a: np.minimum(x, a) - np.maximum(0.25, -x),
    "floor(x) + ceil(a) * round(x) - sign(a)": lambda x, a: (
        np.floor(x) + np.ceil(a) * np.round(x) - np.sign(a)
    ),
    "log(abs(x)) + rsqrt(a) * cos(x)": lambda x, a: np.log(np.abs(x)) + np.cos(x) / np.sqrt(a),
    "where(isnan(x) | isinf(a), isfinite(x), x % a + x // a)": lambda x, a: np.where(
        np.isnan(x) | np.isinf(a), np.isfinite(x), x % a + x // a
    ),
    "copysign(hypot(x, a), a) + fmod(x, a) * trunc(x)": lambda x, a: (
        np.copysign(np.hypot(x, a), a) + np.fmod(x, a) * np.trunc(x)
    ),
    "atan2(x, a)": np.atan2,
    **{
        f"{name}(x * 0.5 - a)": lambda x, a, name=name: getattr(np, name)(x * 0.5 - a)
        for name in (
            "tan",
            "asin",
            "acos",
            "atan",
            "sinh",
            "cosh",
            "asinh",
            "acosh",
            "atanh",
            "log2",
            "log10",
        )
    },
    "x ** a": lambda x, a: x**a,
    "2 ** x + a ** 1.5 - x ** -2": lambda x, a: 2**x + a**1.5 - x**-2.0,
    "clip(x, -a, a) - elu(x, a) * sigmoid(1)": lambda x, a: (
        np.minimum(np.maximum(x, -a), a) - np.where(x < 0, a * np.expm1(x), x) * sigmoid(1)
    ),
    "x - (a - x) / (x * (a / 3)) - -x": lambda x, a: x - (a - x) / (x * (a / 3)) + x,
}


def test_every_function_against_numpy():
    marks = [0, 0.5, 1, 1.5, 2, 2.5, 0.3, 7.1, inf]
    x, a = np.meshgrid(*[np.array([*marks, *np.negative(marks[1:]), nan], np.float32)] * 2)
    inputs = {"p": x[None], "q": a[None]}
    layers = [elementwise(text, f"y{i}", x="p", a="q") for i, text in enumerate(FORMULAS)]
    shapes = {name: list(value.shape) for name, value in inputs.items()}
    spec = {"inputs": shapes, "dtype": "float32", "layers": layers, "outputs": [t["name"] for t in layers]}
    results = verify(spec, inputs=inputs).outputs()
    for (text, formula), got in zip(FORMULAS.items(), results.values(), strict=True):
        with np.errstate(all="ignore"):
            wanted = formula(x.astype(float), a.astype(float))
        np.testing.assert_allclose(got[0], wanted, rtol=1e-5, atol=1e-5, err_msg=text)


def test_operands_broadcast_and_constants_line_up():
    layers = [
        layer("global_avg_pool", name="pooled"),
        layer("constant", name="alpha", shape=[8, 1, 1]),
        elementwise("g + sin(a * x) ** 2 / a", g="pooled", x="input", a="alpha"),
    ]
    assert len(verify(spec_of(X, *layers)).families) == 2


def test_branches_that_meet_again_are_one_kernel():
    layers = [conv(8, 3, name="c"), layer("sigmoid", name="gate"), layer("mul", "c", "gate")]
    result = verify(spec_of(X, *layers))
    assert len(result.families) == 1
    assert re.search(r"(\S+) = \1 \* fast_sigmoid\(\1\);", result.lowered.device_code)


def test_shared_parts_are_computed_once():
    layers = [layer("identity", name="y0")]
    for i in range(40):
        layers += [layer("tanh", f"y{i}", name=f"t{i}"), layer("sub", f"y{i}", f"t{i}", name=f"y{i + 1}")]
    result = verify(spec_of((1, 8), *layers, dtype="float32"))
    assert len(result.families) == 2
    assert result.lowered.device_code.count("tanh(value)") <= 40


@pytest.mark.parametrize("expr", ["where(x > 0, x, 0.5)", "3"])
def test_mending_under_an_expression_that_hides_a_nan(expr):
    x = np.random.default_rng(0).standard_normal((1, 16, 6, 6))
    x[0, 3, 2, 2] = nan
    spec = spec_of(x.shape, conv(16, 3, groups=4, padding=1, activation={"expr": expr}))
    assert verify(spec, inputs={"input": x}).families == ["grouped"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (elementwise("x + b"), "layer '0': key 'expr': at character 5"),
        (elementwise("x", a="input"), "there is only 'a'"),
        (elementwise("x", **{"a b": "input"}), "cannot be a variable"),
        (elementwise("x", x="nothing"), "no layer or input"),
        (layer("elementwise", "input", "input", expr="x"), "name the variables"),
        (layer("elementwise"), "'expr': missing"),
        (layer("elementwise", expr=3), "text in quotes"),
        (layer("relu", activation={"expr": "x", "op": "relu"}), "'op': unknown"),
        (layer("relu", activation="x * x"), "write a formula"),
    ],
)
def test_errors(table, words):
    with pytest.raises(SpecError, match=words):
        lowered(spec_of(X, table))


def test_a_variables_name_never_reaches_the_code():
    net = convgen.compile(
        spec_of(X, elementwise("output * secret", output="input", secret="input")), device="emulator"
    )
    assert "secret" not in net.source


def test_an_activation_with_no_curve_is_bounded_through_its_formula(monkeypatch):
    for name in ("relu", "clip", "leaky_relu", "silu", "gelu", "hardswish", "elu", "softplus"):
        monkeypatch.delitem(CURVES, name)
    expr = "relu(x) + relu6(x) * leaky_relu(x) - silu(x) + gelu(x) * hardswish(x) - elu(x) + softplus(x)"
    verify(spec_of(X, elementwise(expr), dtype="float32"))
