"""Nodes whose inputs are all known, worked out beforehand and within a limit on size."""

from collections.abc import Container, Mapping
from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.importing.refusals import TooLarge
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.onnx.evaluation import evaluate
from convgen.frontends.onnx.file import read_tensor
from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape, is_open

# Their work is in proportion to their inputs and results. A random op or a loop is never folded.
FOLDABLE = frozenset(
    """Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Concat ConstantOfShape Cos CumSum DequantizeLinear
    Div Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual
    Identity IsInf IsNaN Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pad Pow QuantizeLinear Range
    Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round
    ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Split Sqrt Squeeze Sub Sum Tanh Tile
    Transpose Trilu Unsqueeze Where Xor Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh""".split()  # noqa: SIM905
)
# Before these opsets, onnx cannot evaluate the op or find its shape. They only add to what it meant.
_WHOLE_FROM = {"Concat": 11, "Squeeze": 11, "Unsqueeze": 11}
_WHOLE_FROM |= {"GreaterOrEqual": 16, "LessOrEqual": 16, "CastLike": 15}
_WHOLE_FROM |= {"QuantizeLinear": 19, "DequantizeLinear": 19}
# Shape inference reads the values of inputs that hold sizes or axes, and those are short.
SHORT = 64
_BATCH = "batch"


class Folding:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.allowance = limits.FOLDED_ELEMENTS

    def allow_for(self, stored: Array) -> None:
        """An exporter may leave a weight to be cast, scaled and transposed."""
        self.allowance += limits.FOLDS_OF_A_WEIGHT * stored.size

    def constant(self, node: onnx.NodeProto) -> Array:
        (attribute,) = node.attribute
        if attribute.name == "value":
            return read_tensor(attribute.t)
        if not attribute.name.startswith(("value_float", "value_int")):
            raise SpecError(f"the attribute {attribute.name} is not supported")
        dtype = np.float32 if "float" in attribute.name else np.int64
        return np.array(helper.get_attribute_value(attribute), dtype)

    def fold(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> list[Array]:
        types = self._result_types(node, inputs)
        shapes = [shape for shape in map(_static, types) if shape is not None]
        if len(shapes) < len(types):
            raise SpecError("the size of its result is not known beforehand")
        self.allowance -= sum(map(prod, shapes))
        if self.allowance < 0:
            raise TooLarge(f"its folded constants pass the limit of {limits.FOLDED_ELEMENTS:,} elements")
        dtypes = [helper.tensor_dtype_to_np_dtype(tensor.elem_type) for tensor in types]
        try:
            with np.errstate(all="ignore"):
                found = evaluate(node, self._opset_for(node), inputs, shapes)
                results = [y.astype(dtype, copy=False) for y, dtype in zip(found, dtypes, strict=True)]
        except Exception as error:  # each op of the evaluator raises what it likes
            raise SpecError(f"onnx cannot work it out: {error}") from None
        if [result.shape for result in results] != shapes:
            raise SpecError("onnx's evaluator and its shape inference disagree on it; upgrade onnx")
        return results

    def shapes(self, node: onnx.NodeProto, inputs: Mapping[str, Value]) -> list[Shape | None]:
        """Of a node's results, where onnx's shape inference knows them."""
        return list(map(_static, self._result_types(node, inputs)))

    def keeps_batch(self, node: onnx.NodeProto, inputs: Mapping[str, Value], batched: Container[str]) -> bool:
        """Whether each result has the batch on axis 0 and nowhere else, if the `batched` inputs have."""
        shapes = (tensor.shape.dim for tensor in self._result_types(node, inputs, batched))
        return all(
            dims and dims[0].dim_param == _BATCH and all(d.dim_value for d in dims[1:]) for dims in shapes
        )

    def _result_types(
        self, node: onnx.NodeProto, inputs: Mapping[str, Value], batched: Container[str] = ()
    ) -> list[onnx.TypeProto.Tensor]:
        types, data = {}, {}
        for name, value in inputs.items():
            dtype = np.dtype(np.float32) if isinstance(value, Tensor) else value.dtype
            sizes = [None if is_open(size) else size for size in value.shape]
            shape = (_BATCH, *sizes[1:]) if name in batched else sizes
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)
            if not isinstance(value, Tensor) and name not in batched and value.size <= SHORT:
                data[name] = numpy_helper.from_array(value, name)
        opset = self._opset_for(node)
        schema, opsets = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        return [found.get(name, onnx.TypeProto()).tensor_type for name in node.output]

    def _opset_for(self, node: onnx.NodeProto) -> int:
        return max(self.opset, _WHOLE_FROM.get(node.op_type, 0))


def _static(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    known = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    return tuple(dim.dim_value for dim in tensor.shape.dim) if known else None
