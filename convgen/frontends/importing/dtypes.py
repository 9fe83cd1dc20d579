"""The types of a foreign graph, as a spec states them."""

from collections.abc import Mapping

from convgen.frontends.importing.writer import MOVING_OPS, SpecWriter, Table
from convgen.ir.dtypes import FLOATS, DType


def net_type(writer: SpecWriter, layers: Mapping[str, Table]) -> DType:
    """The type that `dtype=` replaces: that of the convolutions, and the narrowest if they differ.

    With none, the other products decide, or else the inputs.
    """
    free = {name: table["op"] for name, table in layers.items() if name not in writer.pinned}
    for names in (
        [name for name, op in free.items() if "conv" in op.split("_")],
        [name for name, op in free.items() if op in ("linear", "matmul", "attention")],
        writer.inputs,
        free,
    ):
        if floats := [dtype for dtype in map(writer.type_of, names) if dtype in FLOATS]:
            return min(floats, key=lambda dtype: dtype.bytes)
    return DType.FLOAT32


def state_types(writer: SpecWriter, layers: Mapping[str, Table]) -> Table:
    """Gives a `dtype` to each layer that needs one, and returns the keys for the top of the spec."""
    usual = net_type(writer, layers)
    for name, table in layers.items():
        if table["op"] not in MOVING_OPS and (writer.type_of(name) is not usual or name in writer.pinned):
            table["dtype"] = str(writer.type_of(name))
    others = {name: str(writer.type_of(name)) for name in writer.inputs if writer.type_of(name) is not usual}
    header: Table = {"dtype": str(usual)}
    if others:
        header["input_dtype"] = others if len(writer.inputs) > 1 else others.popitem()[1]
    return header
