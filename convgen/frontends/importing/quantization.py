"""To eight bits and back, with as little as possible in floats between the two."""

from convgen.frontends.importing.codes import Scaling, only_picks
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.importing.writer import SpecWriter

# How many layers that only pick cells a quantize moves up through.
_REACH = 8


def quantize(writer: SpecWriter, x: Value, scaling: Scaling) -> Tensor:
    """To the writer's type."""
    if scaling.axis is not None:
        source, shift = writer.framed(x, (scaling.axis,))
        return writer.converted("quantize", source, scaling, shift).reshape(x.shape)
    return writer.result_of(_quantized(writer, writer.framed(x)[0], scaling, _REACH)).reshape(x.shape)


def dequantize(writer: SpecWriter, x: Value, scaling: Scaling) -> Tensor:
    source, shift = writer.framed(x, () if scaling.axis is None else (scaling.axis,))
    return writer.converted("dequantize", source, scaling, shift).reshape(x.shape)


def _quantized(writer: SpecWriter, layer: str, scaling: Scaling, reach: int) -> str:
    """A concat's parts and a pool's input are quantized first, which their producers can then do."""
    if codes := _codes_of(writer, layer, scaling):
        return codes
    table = writer.layers.get(layer)
    if not (reach and table and only_picks(table) and table["op"] != "slice"):
        return writer.converted("quantize", layer, scaling).layer
    parts = [_quantized(writer, source, scaling, reach - 1) for source in table["from"]]
    keys = {key: value for key, value in table.items() if key not in ("op", "from")}
    return writer.once(
        (layer, id(scaling), writer.dtype), lambda: writer.layer(table["op"], *parts, **keys)
    ).layer


def _codes_of(writer: SpecWriter, layer: str, scaling: Scaling) -> str | None:
    """The layer that it dequantizes, if that is what quantizing it would give."""
    codes, own = writer.dequantized.get(layer, ("", None))
    return codes if own is scaling and writer.type_of(codes) is writer.dtype else None
