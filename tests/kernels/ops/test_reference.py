from pathlib import Path

from convgen.frontends.spec.activations import ACTIVATIONS
from convgen.frontends.spec.layer import Layer
from convgen.frontends.spec.registry import LAYERS


def test_the_reference_names_every_op_and_key():
    page = (Path(__file__).parents[3] / "docs/ops.md").read_text()
    tables = {**LAYERS, **ACTIVATIONS}
    keys = {key for table in tables.values() for key in table.model_fields} - set(Layer.model_fields)
    assert [word for word in (*tables, *keys) if f"`{word}`" not in page] == []
