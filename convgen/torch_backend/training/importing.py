"""For inference under torch.compile, a converted layer fuses with its neighbours as any other does."""

from dataclasses import replace
from typing import Any

from convgen.frontends.importing import products, windows
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import Call, converts, optional_weight, weight
from convgen.ir.window import Window
from convgen.torch_backend.training.layer import Layer


@converts("convgen.conv")
def _conv(call: Call, x: Value, w: Value, b: Value | None, *fields: Any) -> Value:
    layer = Layer(*fields)
    window = _window(w, layer)
    if layer.padding_mode != "zeros":
        x = windows.pad(call.writer, x, [(0, 0), (0, 0), *window.padding], layer.padding_mode)
        window = _window(w, layer.unpadded())
    return products.conv(call.writer, x, weight(w), optional_weight(b), window, layer.groups)


@converts("convgen.conv_transpose")
def _conv_transpose(call: Call, x: Value, w: Value, b: Value | None, extra: list[int], *fields: Any) -> Value:
    layer = Layer(*fields)
    crops = zip(layer.before, layer.after, extra, strict=True)
    window = replace(
        _window(w, layer), padding=tuple((before, after - more) for before, after, more in crops)
    )
    return products.conv_transpose(call.writer, x, weight(w), optional_weight(b), window, layer.groups)


def _window(w: Value, layer: Layer) -> Window:
    padding = tuple(zip(layer.before, layer.after, strict=True))
    return Window(tuple(w.shape[2:]), tuple(layer.stride), tuple(layer.dilation), padding)
