"""The bound passes what a right kernel gives, and catches the smallest faults."""

import math

import numpy as np
import pytest

import convgen
from convgen import oracle
from convgen.check import seeded_inputs
from convgen.checkpoint import seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from tests.support import DTYPES, conv, layer, spec_of, verify


class Layer:
    """A 3x3 convolution of 64 channels, and what an exact kernel would store for it."""

    def __init__(self, dtype):
        self.graph = build_spec(spec_of((1, 64, 8, 8), conv(16, 3, padding=1), dtype=dtype)).graph
        self.weights = seeded_checkpoint(self.graph.stored_weights, self.graph.dtype)
        self.inputs = {"input": self.graph.dtype.store(seeded_inputs(self.graph)["input"])}
        self.expected = oracle.expect(self.graph, "0", self.inputs, self.weights)
        self.result = self.graph.dtype.store(self.expected.value).copy()


@pytest.fixture(params=DTYPES)
def case(request):
    return Layer(request.param)


def test_the_rounded_result_passes(case):
    verdict = oracle.compare(case.result, case.expected)
    assert verdict.ok and 0 < verdict.worst <= 1


def test_one_wrong_corner_pixel_is_caught_and_named(case):
    case.result[0, 15, 7, 7] = 0
    verdict = oracle.compare(case.result, case.expected)
    assert not verdict.ok and verdict.worst > 1
    assert "1 of 1,024 elements are wrong" in str(verdict) and "(0, 15, 7, 7)" in str(verdict)


def test_one_dropped_term_of_576_is_caught(case):
    terms = case.inputs["input"][0, :, 2:5, 2:5].astype(float) * case.weights["0.weight"][5].astype(float)
    case.result[0, 5, 3, 3] = case.expected.value[0, 5, 3, 3] - np.median(np.abs(terms))
    assert oracle.compare(case.result, case.expected).wrong == 1


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_one_nan_or_infinity_is_caught(case, special):
    case.result[0, 3, 0, 4] = special
    verdict = oracle.compare(case.result, case.expected)
    assert (verdict.wrong, verdict.worst) == (1, math.inf)


def test_a_sum_kept_in_float16_is_caught():
    case = Layer("float16")
    total = case.weights["0.bias"].copy()
    for x, weight in zip(
        case.inputs["input"][0, :, :3, :3].ravel(), case.weights["0.weight"].reshape(16, -1).T, strict=True
    ):
        total += x * weight
    case.result[0, :, 1, 1] = total
    assert not oracle.compare(case.result, case.expected).ok


def test_tfloat32_does_not_pass_for_float32():
    case, rounded = Layer("float32"), Layer("tfloat32").graph.dtype.operand
    weights = {key: rounded(value) for key, value in case.weights.items()}
    result = oracle.evaluate(case.graph, {"input": rounded(case.inputs["input"])}, weights)["0"]
    assert not oracle.compare(result, case.expected).ok


def test_an_expected_nan_or_infinity_must_match():
    specials = np.array([np.nan, np.inf, -np.inf])
    expected = oracle.Expected(specials, np.ones(3))
    assert oracle.compare(specials, expected).ok
    assert oracle.compare(np.roll(specials, 1), expected).wrong == 3
    assert oracle.compare(np.zeros(3), expected).wrong == 3


def test_a_wrong_shape_fails():
    assert not oracle.compare(np.zeros((1, 3)), oracle.Expected.exactly(np.zeros((2, 3)))).ok


def test_overflow_gives_the_infinity_of_its_sign():
    graph = build_spec(spec_of((1, 2), layer("mul", "input", "input"))).graph
    expected = oracle.expect(graph, "0", {"input": np.array([[300, 200]], np.float16)}, {})
    assert oracle.compare(np.array([[np.inf, 40000]]), expected).ok
    assert oracle.compare(np.array([[-np.inf, np.inf]]), expected).wrong == 2
    assert oracle.compare(np.array([[65504, 40000]]), expected).wrong == 1


def test_known_values_and_copies_are_exact():
    layers = [layer("tanh"), layer("relu"), layer("max_pool", kernel_size=2), layer("flatten")]
    graph = build_spec(spec_of((2, 3, 4), *layers)).graph
    known = {"0": graph.dtype.store(seeded_inputs(graph, batch=5)["input"])}
    for name in "0123":
        expected = oracle.expect(graph, name, known, {})
        assert len(expected.value) == 5 and not expected.bound.any()


def test_a_long_chain_needs_no_recursion():
    graph = build_spec(spec_of((1, 2), *[layer("relu")] * 3000)).graph
    assert oracle.expect(graph, "2999", {"input": np.array([[-1.0, 2.0]])}, {}).value.tolist() == [[0, 2]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_that_round_when_packed_or_folded_pass(dtype):
    """The smallest scales make the folded float16 weights subnormal."""
    first = conv(6, 3, op="conv_transpose", groups=2, algorithm="direct", bias=False)
    spec = spec_of((1, 4, 5), first, layer("batch_norm"), conv(5, 2, algorithm="direct"), dtype=dtype)
    random, stored = np.random.default_rng(0), build_spec(spec).graph.stored_weights
    weights = {key: random.uniform(0.1, 1, weight.shape) for key, weight in stored.items()}
    weights |= {"1.weight": np.array([1e-6, -2, 0, 1, -1e-7, 300]), "1.bias": np.zeros(6)}
    verify(spec, weights={**weights, "1.running_mean": np.zeros(6)})


def test_zero_under_an_exponent_that_may_round_to_zero_may_be_one():
    spec = {"input": [1, 3], "layers": [{"op": "elementwise", "expr": "0 ** gelu(x)"}]}
    net, x = convgen.compile(spec, device="emulator"), np.float32([[-9, 0, 2]])
    np.testing.assert_array_equal(net(x), [[1, 1, 0]])
    assert net.check(x)
