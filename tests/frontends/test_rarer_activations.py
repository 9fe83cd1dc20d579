"""The ops that specs gained for imported models."""

import numpy as np

from tests.support import layer, spec_of, verify


def test_the_rarer_activations():
    names = ["elu", "softplus", "erf", "exp", "sqrt"]
    spec = spec_of([1, 404], *(layer(op, "input", name=op) for op in names), dtype="float32", outputs=names)
    values = np.concatenate([np.linspace(-80, 80, 201), np.linspace(-2, 2, 201), [1e-20, np.nan]])
    verify(spec, inputs={"input": values[None].astype(np.float32)})
