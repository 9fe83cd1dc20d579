import numpy as np
import pytest

from benchmarks.activations import instructions
from convgen.emit import expressions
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


def test_the_fast_forms_keep_the_bounds_of_float32(monkeypatch):
    """Rounding to 16 bits would hide most of their error."""
    monkeypatch.setattr(expressions, "_is_fast", lambda part, _: expressions._has_fast_form(part.function))
    x = np.r_[np.linspace(-8, 8, 6000), np.linspace(-110, 110, 2000)].astype(np.float32)[None]
    layers = [{"op": name, "name": name, "from": "input"} for name in expressions._FAST_FORMS]
    spec = {
        "input": list(x.shape),
        "dtype": "float32",
        "layers": layers,
        "outputs": [t["op"] for t in layers],
    }
    assert "fast_geluf" in verify(spec, inputs={"input": x}).lowered.device_code


def test_gelu_costs_little_more_than_relu():
    relu, gelu = (instructions(name, DType.FLOAT16, "sm_90") for name in ("relu", "gelu"))
    assert gelu - relu <= 12
