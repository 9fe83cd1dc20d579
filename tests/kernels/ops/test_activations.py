import numpy as np
import pytest

from benchmarks.activations import instructions
from convgen.ir.activations import ACTIVATIONS
from convgen.ir.dtypes import DType
from tests.support import verify


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_every_activation_across_the_range_of_16_bits(dtype):
    """Each 16th bit pattern has both zeros, both infinities, NaNs and subnormals among them."""
    x = np.arange(0, 2**16, 16, dtype=np.uint16).view(dtype.numpy)[None]
    layers = [{"op": name, "name": name, "from": "input"} for name in ACTIVATIONS]
    spec = {"input": list(x.shape), "dtype": str(dtype), "layers": layers, "outputs": list(ACTIVATIONS)}
    assert len(verify(spec, inputs={"input": x}).families) == len(ACTIVATIONS)


def test_gelu_costs_little_more_than_relu():
    relu, gelu = (instructions(name, DType.FLOAT16, "sm_90") for name in ("relu", "gelu"))
    assert gelu - relu <= 12
