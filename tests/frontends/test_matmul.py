"""The ops that specs gained for imported models."""

import numpy as np
import pytest

from tests.support import layer, spec_of, verify


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "channels_first"), ("float16", "channels_last")])
def test_matmul_across_tile_edges_with_an_epilogue(dtype, layout):
    layers = [layer("matmul", "a", "b", name="product"), layer("add", "product", "c", activation="relu")]
    inputs = {"a": [2, 2, 65, 33], "b": [2, 2, 33, 70], "c": [2, 2, 65, 1]}
    verified = verify({"inputs": inputs, "dtype": dtype, "layout": layout, "layers": layers}, batch=3)
    assert verified.families == ["matmul"]


def test_the_rarer_activations():
    names = ["elu", "softplus", "erf", "exp", "sqrt"]
    spec = spec_of([1, 404], *(layer(op, "input", name=op) for op in names), dtype="float32", outputs=names)
    values = np.concatenate([np.linspace(-80, 80, 201), np.linspace(-2, 2, 201), [1e-20, np.nan]])
    verify(spec, inputs={"input": values[None].astype(np.float32)})
