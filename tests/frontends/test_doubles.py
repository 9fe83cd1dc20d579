"""An imported model that computes in float64 does so here too, or is refused."""

import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from tests.frontends.graphs import model_of, onnx, random, run_onnxruntime

reference = pytest.importorskip("onnx.reference")
torch = pytest.importorskip("torch")
F = torch.nn.functional

FLOATS = "(float[N, 6] x) => (float[N, 6] y)"
X = np.arange(1, 13, dtype=np.float32).reshape(2, 6)


def with_doubles(signature, body, **doubles):
    model = model_of(signature, body, one=np.int64(1))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x), name) for name, x in doubles.items()
    )
    return model


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(d, big) e = Sub(a, big)",
        "a = Mul(d, thirds) b = Add(a, big) c = CumSum(b, one) e = Mod<fmod=1>(c, tenth)",
        "a = Mul(d, tenth) b = Greater(a, near) e = Where(b, thirds, tenth)",
        "a = Neg(d) b = LeakyRelu<alpha=0.1>(a) c = Mul(b, big) e = Mod<fmod=1>(c, tenth)",
        "e = Identity(d)",
        "m = ReduceMax<axes=[1]>(d) a = Add(m, big) b = Sub(a, big) e = Sub(b, d)",
    ],
)
def test_onnx_keeps_every_digit(body):
    numbers = {"big": 1e8, "tenth": 0.1, "near": 0.3, "thirds": np.arange(1, 7) / 3}
    model = with_doubles(FLOATS, f"d = Cast<to=11>(x) {body} y = Cast<to=1>(e)", **numbers)
    (wanted,) = reference.ReferenceEvaluator(model).run(None, {"x": X})
    np.testing.assert_allclose(
        convgen.compile(model, device="emulator")(X), wanted, 0, 5e-7 * ("Sum" in body)
    )


def test_long_integers_and_edges_in_float64():
    model = with_doubles(
        "(int32[N, 6] x) => (double[N, 6] y)", "d = Cast<to=11>(x) y = Div(d, three)", three=3.0
    )
    x = X.astype(np.int32) + 2**30
    assert np.array_equal(convgen.compile(model, device="emulator")(x), *run_onnxruntime(model, [x]))


@pytest.mark.parametrize("node", ["ReduceProd<axes=[1]>(d)", "Sin(d)", "MatMul(d, w)"])
def test_a_refusal_names_the_node_and_the_remedy(node):
    model = with_doubles(FLOATS, f"d = Cast<to=11>(x) culprit = {node} y = Cast<to=1>(culprit)", w=np.eye(6))
    with pytest.raises(SpecError, match=r"in float64; cast its input.* to float32.*'culprit'"):
        convgen.compile(model, device="emulator")


class Oscillator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pitch = torch.nn.Conv1d(2, 3, 1)
        self.register_buffer("harmonics", torch.arange(1, 4, dtype=torch.float64)[:, None] / 7)

    def forward(self, x):
        steps = F.pad(F.interpolate(x[:, :1].double(), scale_factor=2), (1, -1)) * self.harmonics + 1e6
        phase = steps.cumsum(2) % 1
        centred = torch.where(phase > 0.3, phase, 0.1) - phase.mean(2, keepdim=True)
        return (2 * torch.pi * centred).float().sin()[..., ::2] + self.pitch(x)


def test_a_phase_accumulator():
    torch.manual_seed(0)
    module, x = Oscillator().eval(), torch.from_numpy(random(3, 2, 40))
    net = convgen.compile(module, input=(2, 2, 40), dtype="float32", device="emulator")
    torch.testing.assert_close(net(x), module(x).detach(), rtol=0, atol=1e-5)
