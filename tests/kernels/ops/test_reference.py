from pathlib import Path

from convgen.frontends.spec.activations import ACTIVATIONS
from convgen.frontends.spec.layer import Layer
from convgen.frontends.spec.registry import LAYERS


def test_the_reference_names_every_op_and_key():
    page = (Path(__file__).parents[3] / "docs/ops.md").read_text()
    tables = {**LAYERS, **ACTIVATIONS}
    fields = [item for table in tables.values() for item in table.model_fields.items()]
    keys = {field.alias or key for key, field in fields if key not in Layer.model_fields}
    assert [word for word in (*tables, *keys) if f"`{word}`" not in page] == []
