"""QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
import onnx

from convgen.checkpoint import coding_fault
from convgen.errors import SpecError
from convgen.frontends.importing import quantization
from convgen.frontends.importing.codes import Scaling
from convgen.frontends.importing.elementwise import formula
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.onnx.dtypes import DTYPES
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import EIGHT_BITS, FLOATS, Array, DType
from convgen.ir.weight import SCALE

CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


# Kernels divide in float32, whatever lesser `precision` would do.
@converts("QuantizeLinear", "axis output_dtype precision saturate", block_size=(0,))
def _quantize(node: Node) -> Value:
    writer, (x, scale, zero_point) = node.writer, _operands(node.inputs)
    asked = node.get("output_dtype")
    if asked:
        wanted = onnx.helper.tensor_dtype_to_np_dtype(asked)
    else:
        wanted = np.dtype(np.uint8) if zero_point is None else _type_of(writer, zero_point)
    _check(writer, wanted, scale, zero_point)
    if wanted not in [dtype.numpy for dtype in EIGHT_BITS]:
        raise SpecError(f"it gives {wanted}; quantize the model to {', '.join(EIGHT_BITS)}")
    writer.dtype = DType(wanted.name)
    if not (writer.dtype.is_integer or node.get("saturate")):
        raise SpecError("saturate = 0 is not supported")
    if scaling := _scaling(writer, x, scale, zero_point, node.get("axis")):
        return quantization.quantize(writer, x, scaling)
    text = "round({x} / {scale}) + {zero}" if writer.dtype.is_integer else "{x} / {scale} + {zero}"
    return _by_formula(node, text)


@converts("DequantizeLinear", "axis output_dtype", block_size=(0,))
def _dequantize(node: Node) -> Value:
    writer, (x, scale, zero_point) = node.writer, _operands(node.inputs)
    _check(writer, _type_of(writer, x), scale, zero_point)
    writer.dtype = DTYPES.get(node.get("output_dtype"), writer.type_of(scale))
    if writer.dtype not in FLOATS:
        raise SpecError(f"its scale or its result is {writer.dtype}, but must be floats")
    scaling = _scaling(writer, x, scale, zero_point, node.get("axis"))
    if scaling and writer.type_of(x) in EIGHT_BITS:
        return quantization.dequantize(writer, x, scaling)
    return _by_formula(node, "({x} - {zero}) * {scale}")


def check_constants(writer: SpecWriter, node: onnx.NodeProto, inputs: Mapping[str, Array]) -> None:
    """Of a conversion that is about to be worked out beforehand."""
    x, scale, zero_point = _operands([inputs.get(name) for name in node.input])
    coded = x if node.op_type == "DequantizeLinear" or zero_point is None else zero_point
    _check(writer, _type_of(writer, coded), scale, zero_point)
    if (axis := _plain_axis(node)) is not None:
        _check_count(writer, x, scale, axis)


def remember_codes(
    writer: SpecWriter, node: onnx.NodeProto, inputs: Mapping[str, Array], real: Array
) -> None:
    """Of a constant that a node has dequantized, since a product may take it as its weight."""
    codes, scale, zero_point = _operands([inputs.get(name) for name in node.input])
    if writer.type_of(codes) not in EIGHT_BITS or (axis := _plain_axis(node)) is None:
        return
    if scaling := _scaling(writer, codes, scale, zero_point, axis):
        writer.codes.remember(real, np.asarray(codes), scaling)


def _plain_axis(node: onnx.NodeProto) -> int | None:
    """None if its scales go by blocks."""
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    return None if numbers.get("block_size") else numbers.get("axis", 1)


def _operands(inputs: Sequence[Value | None]) -> tuple[Value, Value, Value | None]:
    x, scale, zero_point = (*inputs, None, None, None)[:3]
    if x is None or scale is None or len(inputs) > 3:
        raise SpecError("it needs a value, a scale and at most a zero point")
    return x, scale, zero_point


def _type_of(writer: SpecWriter, value: Value) -> np.dtype[np.generic]:
    return writer.type_of(value).numpy if isinstance(value, Tensor) else value.dtype


def _check(writer: SpecWriter, coded: np.dtype[np.generic], scale: Value, zero_point: Value | None) -> None:
    if not isinstance(scale, Tensor) and (fault := coding_fault(scale, SCALE)):
        raise SpecError(f"its scale {fault}")
    if (
        zero_point is not None
        and zero_point.shape not in ((), (1,), scale.shape)
        and scale.shape not in ((), (1,))
    ):
        raise SpecError(f"its zero points are {list(zero_point.shape)}, but its scales {list(scale.shape)}")
    if zero_point is not None and (found := _type_of(writer, zero_point)) != coded:
        raise SpecError(f"its zero point is {found}, but must be {coded}, as the quantized values are")


def _check_count(writer: SpecWriter, x: Value, scale: Value, axis: int) -> None:
    count = prod(scale.shape)
    if count != 1 and (scale.ndim > 1 or not writer.symbols.agree(x.shape[axis_of(axis, x.ndim)], count)):
        raise SpecError(f"its scales are {list(scale.shape)}; give one, or one for each cell of axis {axis}")


def _scaling(
    writer: SpecWriter, x: Value, scale: Value, zero_point: Value | None, axis: int
) -> Scaling | None:
    """None unless a spec's layers can take it: it is known beforehand, and a float8 has no zero point."""
    if isinstance(scale, Tensor) or isinstance(zero_point, Tensor):
        return None
    if zero_point is not None and zero_point.dtype.kind not in "iu" and zero_point.astype(np.float32).any():
        return None
    parts = [scale] if zero_point is None else np.broadcast_arrays(scale, zero_point)
    _check_count(writer, x, parts[0], axis)
    along = axis_of(axis, x.ndim) if any((part != part.flat[0]).any() for part in parts) else None
    scale, *zero = (part if along is not None else part.reshape(-1)[:1] for part in parts)
    return writer.codes.scaling(scale, next(iter(zero), None), along)


def _by_formula(node: Node, text: str) -> Value:
    x, scale, zero_point = _operands(node.inputs)

    def lined_up(numbers: Value) -> Value:
        if numbers.shape in ((), (1,)):
            return numbers.reshape(())
        return numbers.reshape((-1, *[1] * (x.ndim - 1 - axis_of(node.get("axis"), x.ndim))))

    operands = {
        "scale": lined_up(scale),
        "zero": np.zeros(()) if zero_point is None else lined_up(zero_point),
    }
    with node.writer.giving(DType.FLOAT32):  # so that its constants stay floats
        y = formula(node.writer, text, x=x, **operands)
    return node.writer.cast(y)
