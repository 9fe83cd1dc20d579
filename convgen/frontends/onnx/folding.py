"""Nodes whose inputs are all known, worked out by onnx's reference evaluator."""

from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from convgen import limits
from convgen.dtypes import Array
from convgen.errors import SpecError
from convgen.frontends.onnx.file import read_tensor
from convgen.frontends.writing.refusals import TooLarge
from convgen.frontends.writing.writer import Tensor, Value
from convgen.shapes import Shape

# Their work is in proportion to their inputs and results. A random op or a loop is never folded.
FOLDABLE = frozenset(
    """Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Concat ConstantOfShape Cos CumSum DequantizeLinear
    Div Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual
    Identity IsInf IsNaN Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pad Pow QuantizeLinear Range
    Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round
    ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Split Sqrt Squeeze Sub Sum Tanh Tile
    Transpose Trilu Unsqueeze Where Xor""".split()  # noqa: SIM905
)
# Shape inference reads the values of inputs that hold sizes or axes, and those are short.
_SHORT = 64


class Folding:
    def __init__(self, opset: int, folder: Path | None) -> None:
        self.opset, self.folder = opset, folder
        self.allowance = limits.FOLDED_ELEMENTS

    def allow_for(self, stored: Array) -> None:
        """An exporter may leave a weight to be cast, scaled and transposed."""
        self.allowance += limits.FOLDS_OF_A_WEIGHT * stored.size

    def constant(self, node: onnx.NodeProto) -> Array:
        (attribute,) = node.attribute
        if attribute.name == "value":
            return read_tensor(attribute.t, self.folder)
        if not attribute.name.startswith(("value_float", "value_int")):
            raise SpecError(f"the attribute {attribute.name} is not supported")
        dtype = np.float32 if "float" in attribute.name else np.int64
        return np.array(helper.get_attribute_value(attribute), dtype)

    def fold(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> list[Array]:
        if any(a.t.data_location == onnx.TensorProto.EXTERNAL for a in node.attribute):
            raise SpecError("an attribute in external data is not supported")
        shapes = self.shapes(node, inputs)
        if None in shapes:
            raise SpecError("the size of its result is not known beforehand")
        self.allowance -= sum(prod(shape or ()) for shape in shapes)
        if self.allowance < 0:
            raise TooLarge(f"its folded constants pass the limit of {limits.FOLDED_ELEMENTS:,} elements")
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator(node, inputs).run(None, inputs)
        except Exception as error:  # each op of the evaluator raises what it likes
            raise SpecError(f"onnx cannot work it out: {error}") from None
        return [np.asarray(result) for result in results]

    def shapes(self, node: onnx.NodeProto, inputs: dict[str, Array] | dict[str, Value]) -> list[Shape | None]:
        """Of a node's results, where onnx's shape inference knows them."""
        types, data = {}, {}
        for name, value in inputs.items():
            dtype = np.dtype(np.float32) if isinstance(value, Tensor) else value.dtype
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), value.shape)
            if not isinstance(value, Tensor) and value.size <= _SHORT:
                data[name] = numpy_helper.from_array(value, name)
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        opsets = [helper.make_opsetid("", self.opset)]
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        return [_static(found[name].tensor_type) if name in found else None for name in node.output]

    def _evaluator(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> ReferenceEvaluator:
        # In a graph, since the evaluator gives a lone node the newest opset.
        sources, results = (
            [helper.make_empty_tensor_value_info(n) for n in ns] for ns in (inputs, node.output)
        )
        return ReferenceEvaluator(
            helper.make_graph([node], "fold", sources, results), opsets={"": self.opset}
        )


def _static(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    known = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    return tuple(dim.dim_value for dim in tensor.shape.dim) if known else None
