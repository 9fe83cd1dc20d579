"""Elementwise ops of both importers, and ops that are taken by their definitions, through the kernels."""

import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from convgen.frontends.source import read_source
from tests.frontends.graphs import agrees, model_of
from tests.frontends.test_torch_modules import Lambda
from tests.frontends.test_torch_modules import agrees as module_agrees

torch = pytest.importorskip("torch")
F = torch.nn.functional
nan, inf = np.nan, np.inf


def same_as_pytorch(texts, x):
    """Each text is a function of `a` and `b`, which take every pair of the values."""
    pairs = torch.stack(torch.meshgrid(x, x, indexing="ij")).reshape(1, 2, -1)
    names = {**vars(F), **vars(torch), "nan": nan, "inf": inf}
    module = Lambda(lambda x: [eval(text, names, {"a": x[:, 0], "b": x[:, 1]}) for text in texts])
    net = convgen.compile(module, input=pairs.shape, input_dtype=str(x.dtype)[6:], device="emulator")
    for text, got, wanted in zip(texts, net(pairs).values(), module(pairs), strict=True):
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda why, text=text: f"{text}: {why}")


@pytest.mark.slow
def test_floats():
    texts = """a > b; (a == 0.3) | ~(b <= 1) ^ isnan(a); logical_xor(a, b) & isfinite(b);
        a.masked_fill(b > 0, nan); a % b; a // b; fmod(a, b); div(a, b, rounding_mode="trunc"); a ** b;
        a ** -1.5; maximum(a, b); fmin(a, b); sign(a); copysign(a, b); atan2(a, b); a.clamp(b, b + 1);
        nan_to_num(a, 2.0); logaddexp(a, b); frac(a); a.bool(); where(a < b, a, -inf); 2 ** a;
        selu(a) + celu(b, 2.0); threshold(a, 0.5, 3.0) + hardshrink(b); softplus(a, 2, 1); logsigmoid(a)"""
    same_as_pytorch(
        [t.strip() for t in texts.split(";")], torch.tensor([0, 0.3, -0.5, 1, -2, 7, 0.1, inf, -inf, nan])
    )


def test_integers_are_exact():
    texts = """a == b; a > 2**53; a % b; a // b; fmod(a, b); div(a, b, rounding_mode="trunc"); a ** b.abs();
        minimum(a, b); where(a < b, a, 2**60 + 1); (a & b) ^ ~a | 5; a << (b & 7); a >> 3;
        a.to(int8); sign(a)"""
    same_as_pytorch(
        [t.strip() for t in texts.split(";")], torch.tensor([1, -1, 3, -7, 2**53 + 1, 2**53, -(2**62)])
    )


def test_a_number_is_compared_in_the_tensors_type():
    same_as_pytorch(["a == 0.1", "a > b.float()"], torch.tensor([0.1, 0.2]).half())
    same_as_pytorch(["a == -1", "a > 0.5", "~a"], torch.tensor([0, 1, 255], dtype=torch.uint8))


def test_pytorchs_definitions_keep_the_batch_free():
    def functions(x):
        y = x.flip(1)
        return [
            *(
                F.glu(x, 1),
                F.rrelu(x),
                F.softsign(x),
                F.tanhshrink(x),
                torch.lerp(x, y, 0.3),
                torch.addcmul(x, x, y, value=2),
            ),
            *(
                torch.xlogy(x, y.abs()),
                x.sigmoid().logit(),
                x.round(decimals=1),
                x.sinc(),
                x + torch.ones_like(x),
            ),
            *(torch.max(x, y), F.mse_loss(x, y, reduction="none"), F.channel_shuffle(x, 2)),
        ]

    assert "sizes" not in module_agrees(Lambda(functions), (1, 4, 5), batch=3).tables


def test_onnxs_definitions_keep_the_batch_free():
    body = """a = Shrink<lambd=0.3, bias=0.1>(x)  b = ThresholdedRelu<alpha=0.2>(x)  c = Greater(a, b)
              d = Selu(x)  e = Where(c, d, x)  y = MeanVarianceNormalization<axes=[2]>(e)"""
    assert "sizes" not in agrees(model_of("(float[N, 4, 5] x) => (float[] y)", body, 13), (3, 4, 5))


def test_a_refusal_says_what_to_do():
    with pytest.raises(SpecError, match=r"(?s)'digamma': this op is not.*backend=\"convgen\""):
        read_source(Lambda(torch.digamma), (1, 4))
    with pytest.raises(SpecError, match=r"(?s)'Det': this op is not.*extract_model"):
        read_source(model_of("(float[N, 4, 4] x) => (float[] y)", "y = Det(x)"))
