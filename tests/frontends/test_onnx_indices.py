"""What ONNX's node tests have only in float64, or not at all."""

import numpy as np
import pytest

import convgen
from tests.frontends.graphs import model_of, random, run_onnxruntime

SIGNATURE = "(float[N, 3, 5] x) => (float[] y)"
LAST, SHAPED = "last = Constant<value=int64 {-1}>()", "axes = Constant<value=int64[2] {1, 2}>()"


@pytest.mark.parametrize(
    "body",
    [
        f"{LAST} y = CumSum<exclusive=1, reverse=1>(x, last)",
        f"{SHAPED} y = ReduceLogSumExp<keepdims=0>(x, axes)",
    ],
)
def test_against_onnx_runtime(body):
    model, x = model_of(SIGNATURE, body, 19), random(2, 3, 5)
    wanted = run_onnxruntime(model, [x])[0]
    np.testing.assert_allclose(convgen.compile(model, device="emulator")(x), wanted, atol=1e-5)


def test_the_shape_of_a_padded_result_is_refused():
    body = """most = Constant<value=int64[1] {3}>() scores = Transpose<perm=[0, 2, 1]>(x)
              kept = NonMaxSuppression(x, scores, most) y = Shape(kept)"""
    with pytest.raises(convgen.SpecError, match="number of boxes that were kept"):
        convgen.compile(model_of("(float[1, 5, 4] x) => (int64[] y)", body, 19), device="emulator")
