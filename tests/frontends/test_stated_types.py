"""An imported model keeps the types that it states."""

import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from convgen.frontends.source import read_source
from tests.frontends.graphs import assert_close, model_of, random, run_onnxruntime

torch = pytest.importorskip("torch")
F = torch.nn.functional

NORM = """
    wide = Cast<to=1>(x) square = Pow(wide, two) mean = ReduceMean<axes=[1]>(square) padded = Add(mean, eps)
    root = Sqrt(padded) scaled = Div(wide, root) y = Cast<to=10>(scaled)
"""
HALF_WEIGHT = random(16, 16, 3, 3).astype(np.float16) / 12


def compiled(source, **options):
    return convgen.compile(source, device="emulator", **options)


def types_of(net):
    return [str(node.dtype) for node in net.spec.graph]


def test_a_norm_that_the_model_widens_does_not_overflow():
    model = model_of("(float16[N,8,3,3] x) => (float16[N,8,3,3] y)", NORM, two=2.0, eps=1e-12)
    x = (random(2, 8, 3, 3) * 20 + 300).astype(np.float16)
    net = compiled(model)
    assert_close([y := net(x)], run_onnxruntime(model, [x]), 1e-3)
    assert y.dtype == np.float16 and net.check(x).ok
    assert types_of(compiled(model, dtype="bfloat16")) == [
        t.replace("float16", "bfloat16") for t in types_of(net)
    ]


@pytest.mark.parametrize(("given", "element"), [("float", 1), ("float16", 10), ("uint8", 2)])
def test_a_16_bit_body_uses_tensor_cores_whatever_its_edges(given, element):
    body = "narrow = Cast<to=10>(x) made = Conv<pads=[1,1,1,1]>(narrow, w) y = Cast<to=1>(made)"
    model = model_of(f"({given}[N,16,4,4] x) => (float[N,16,4,4] y)", body, w=HALF_WEIGHT)
    x = np.abs(random(2, 16, 4, 4) * 50).astype({1: np.float32, 10: np.float16, 2: np.uint8}[element])
    net = compiled(model)
    assert_close([y := net(x)], run_onnxruntime(model, [x]), 2e-3)
    assert y.dtype == np.float32 and net.program.inputs["x"].dtype.numpy == x.dtype
    assert ".f32.f16.f16" in net.binary.ptx


def test_an_edge_of_a_type_that_no_tensor_has_is_refused():
    with pytest.raises(SpecError, match="the input 'x' is uint64"):
        read_source(model_of("(uint64[1,2] x) => (float[1,2] y)", "y = Cast<to=1>(x)"))


def test_indices_are_int64_as_the_model_says():
    model = model_of("(float[N,5] x) => (int64[N,1] y)", "y = ArgMax<axis=1>(x)")
    y, (wanted,) = compiled(model)(x := random(3, 5)), run_onnxruntime(model, [x])
    assert y.dtype == np.int64 and np.array_equal(y, wanted)


class Attention(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2] - 20)


def test_attention_keeps_its_scores_in_float32():
    x = torch.from_numpy(random(1, 3, 2, 12, 32) + 20).half()
    y = compiled(Attention(), input=x.shape, dtype="float16")(x)
    assert y.dtype == torch.float16
    torch.testing.assert_close(y.double(), Attention()(x.double()), rtol=0, atol=5e-3)


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Conv2d(8, 8, 3).half(), torch.nn.Conv2d(8, 4, 1)

    def forward(self, x):
        wide = self.body(x.half() / 255).float()
        logits = self.head(wide * torch.rsqrt(wide.pow(2).mean(1, keepdim=True) + 1e-6))
        return logits, torch.cat([logits.half(), logits], 1)


def test_a_module_of_two_types():
    module, x = Mixed().eval(), torch.from_numpy(np.abs(random(2, 8, 5, 5)) * 50).half()
    net = compiled(module, input=x.shape)
    assert [node.dtype for node in net.spec.graph if node.op.mixes_channels] == ["float16", "float32"]
    torch.testing.assert_close(tuple(net(x).values()), module(x), rtol=0, atol=5e-3)


def test_a_module_takes_pixels_at_any_size():
    module = Mixed().eval()
    net = compiled(module, input=(1, 8, 5, 5), input_dtype=torch.uint8)
    x = torch.randint(256, (2, 8, 4, 6), dtype=torch.uint8, generator=torch.manual_seed(0))
    assert net.program.inputs["input"].dtype == "uint8"
    torch.testing.assert_close(tuple(net(x).values()), module(x), rtol=0, atol=5e-3)


def test_a_models_integers_wrap_as_in_its_framework():
    body = "a = Add(x, x) low = Cast<to=3>(a) b = Cast<to=6>(low) c = Div(x, three) y = Sub(c, b)"
    model = model_of("(int32[N,4] x) => (int32[N,4] y)", body, three=np.array([3, -3, 1, 7], np.int32))
    x = np.array([[2**31 - 1, 2**24 + 1, -200, -20]], np.int32)
    assert np.array_equal(compiled(model)(x), *run_onnxruntime(model, [x]))


@pytest.mark.parametrize("body", ["y = Neg(x)", "a = Abs(x) y = Pow(a, root)", "y = Pow(x, square)"])
def test_signs_and_negative_powers_of_integers(body):
    model = model_of("(int32[N,4] x) => (int32[N,4] y)", body, root=-0.5, square=-2.0)
    x = np.array([[-(2**31) if "Neg" in body else 2**16, -1, 2, 3]], np.int32)
    assert np.array_equal(compiled(model)(x), *run_onnxruntime(model, [x]))


def test_pixels_wrap_when_they_are_negated_or_scaled():
    class Negative(torch.nn.Module):
        def forward(self, x):
            return torch.add(-x, torch.tensor([0, 1, 100, 200], dtype=torch.uint8), alpha=3)

    x = torch.tensor([[0, 1, 128, 255]], dtype=torch.uint8)
    assert torch.equal(compiled(Negative(), input=x.shape, input_dtype=x.dtype)(x), Negative()(x))


@pytest.mark.parametrize("body", ["y = Max(x, n)", "y = Clip(x, n)", "y = Pad(x, pads, n)"])
def test_an_int64_that_a_key_would_round_is_exact_or_refused(body):
    signature, x = "(int64[N,2] x) => (int64[] y)", np.array([[5, -(2**60) - 1]])
    long = model_of(signature, body, n=2**60 + 1, pads=[0, 1, 0, 0])
    if "Pad" in body:
        with pytest.raises(SpecError, match=r"past 2\*\*53"):
            read_source(long)
    else:
        assert compiled(long)(x).tolist() == [[2**60 + 1] * 2]
    largest = model_of(signature, body, n=2**63 - 1, pads=[0, 1, 0, 0])
    assert np.array_equal(compiled(largest)(x), *run_onnxruntime(largest, [x]))
