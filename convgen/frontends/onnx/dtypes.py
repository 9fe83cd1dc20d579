"""ONNX's element types."""

import onnx
from onnx import TensorProto, helper

from convgen.errors import SpecError
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.dtypes import DType

DTYPES: dict[int, DType] = {
    helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType if dtype is not DType.TFLOAT32
}
_FIXED = {"tensor(bool)": DType.BOOL, "tensor(int64)": DType.INT64}


def declared_type(role: str, info: onnx.ValueInfoProto) -> DType:
    """Of a graph's input or output."""
    if (element := info.type.tensor_type.elem_type) in DTYPES:
        return DTYPES[element]
    is_known = element in helper.get_all_tensor_dtypes()
    found = helper.tensor_dtype_to_np_dtype(element) if is_known else "no tensor"
    remedy = f"export the model with one of {', '.join(DTYPES.values())}"
    remedy += ", or give its values in weights=" * (role == "input")
    raise SpecError(f"the {role} {info.name!r} is {found}; {remedy}")


def cast_type(element: int) -> DType:
    if element not in DTYPES:
        raise SpecError(f"a cast to {TensorProto.DataType.Name(element)} is not supported")
    return DTYPES[element]


def result_type(writer: SpecWriter, schema: onnx.defs.OpSchema, inputs: list[Value | None]) -> DType:
    """Of an op's first result, by its schema. Where an attribute names it, the converter sets it."""
    symbol = schema.outputs[0].type_str
    allowed = next(
        (c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == symbol), [symbol]
    )
    if len(allowed) == 1 and allowed[0] in _FIXED:
        return _FIXED[allowed[0]]
    alike = (value for formal, value in zip(schema.inputs, inputs, strict=False) if formal.type_str == symbol)
    return next((writer.stated_type(value) for value in alike if value is not None), DType.FLOAT32)
