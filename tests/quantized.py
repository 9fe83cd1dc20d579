"""Short ways to write the layers of a quantized net."""

from tests.support import layer

EIGHT_BITS = ["int8", "uint8", "float8_e4m3fn"]


def quantize(name, *source, dtype="int8", **keys):
    return layer("quantize", *source, name=name, dtype=dtype, **keys)


def dequantize(source, **keys):
    """With the scale and the zero point of the `quantize` that it reads."""
    return layer("dequantize", source, **{"name": f"{source}_real", "weights": source, **keys})


def quantized(product, source="input", name="y", weight_dtype="int8", result="int8", zero_point=True, **keys):
    """A product of the eight-bit `source`, called `name`. With no `result`, it gives floats.

    As ONNX Runtime writes them, its input has a zero point and its weight has none.
    """
    real = dequantize(source, name=f"{name}_input", zero_point=zero_point and "float8" not in weight_dtype)
    table = {**product, "weight_dtype": weight_dtype, "weight_zero_point": False, **keys}
    if result is None:
        return [real, {**table, "name": name}]
    return [real, {**table, "name": f"{name}_product"}, quantize(name, dtype=result)]
