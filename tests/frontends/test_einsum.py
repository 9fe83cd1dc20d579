import numpy as np
import pytest

from convgen.frontends.source import read_source
from tests.frontends.graphs import evaluate, model_of, random

EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "bqc,bchw->bqhw": [(2, 3, 4), (2, 4, 5, 6)],
    "b...c, b...c -> b...": [(2, 3, 4, 5), (2, 3, 1, 5)],
    "bi,bj->bji": [(2, 3), (2, 4)],
    "bij,bjk,bkl->bl": [(2, 3, 4), (2, 4, 5), (2, 5, 6)],
    "bij,bj->bi": [(2, 3, 4), (2, 1)],
    "...ji": [(2, 3, 4)],
    "ij,jk": [(2, 3), (3, 4)],
    "i,i": [(3,), (3,)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_as_numpy(equation):
    arrays = {name: random(*shape) for name, shape in zip("abc", EQUATIONS[equation], strict=False)}
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in arrays.items())
    body = f'y = Einsum<equation="{equation}">({", ".join(arrays)})'
    model = read_source(model_of(f"({inputs}) => (float[] y)", body))
    (found,) = evaluate(model, *arrays.values())
    np.testing.assert_allclose(found, np.einsum(equation, *arrays.values()), atol=1e-5)
    assert "b" not in equation or not model.tables.get("fixed_batch")
