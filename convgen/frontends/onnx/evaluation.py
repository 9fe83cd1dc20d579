"""One node's results from its inputs' values, with the meaning that the model's opset gives it.

onnx's reference evaluator does the work. It knows only the newest meaning of some ops, so those are restated.
"""

from collections.abc import Sequence
from math import prod

import ml_dtypes
import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# The evaluator would round each step of these to 16 bits, where ONNX Runtime rounds once.
_MANY_STEPS = ("Reduce", "CumSum", "Softmax", "Sigmoid", "Sum", "Mean")
_PAST_EVERY_CODE = 2**20


def evaluate(
    node: onnx.NodeProto, opset: int, inputs: dict[str, Array], shapes: Sequence[Shape]
) -> Sequence[Array]:
    """`shapes` are those of the results. A result may be of a wider type than the node's."""
    operands = [inputs.get(name) for name in node.input]
    # From opset 23, QuantizeLinear divides in the type of its scale.
    if node.op_type.startswith(_MANY_STEPS) or (node.op_type == "QuantizeLinear" and opset < 23):
        operands = [None if x is None else _widened(x) for x in operands]
    attributes, x = list(node.attribute), operands[0]
    assert x is not None
    if node.op_type in _RESHAPES:
        return [x.reshape(shapes[0])]
    if node.op_type == "Softmax" and opset < 13:  # it spans all axes from `axis` on
        axis = next((a.i for a in attributes if a.name == "axis"), 1)
        (rows,) = _run("Softmax", 13, [x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))], [], 1)
        return [rows.reshape(x.shape)]
    if node.op_type == "Slice" and opset >= 10:
        # Going backwards from before the first cell, ONNX takes that cell and the evaluator takes none.
        starts, axes = inputs[node.input[1]], (*operands, None)[3]
        sizes = np.take(x.shape, np.arange(len(starts)) if axes is None else axes)
        operands[1] = np.maximum(starts, -sizes)
    if node.op_type == "QuantizeLinear":  # the evaluator passes through int32, and would wrap around
        placing = [a for a in attributes if a.name in ("axis", "block_size")]
        steps = np.full(x.shape, _PAST_EVERY_CODE, np.int32)
        (edge,) = _run("DequantizeLinear", opset, [steps, inputs[node.input[1]]], placing, 1)
        operands[0] = np.clip(x, -edge, edge).astype(x.dtype)
    return _run(node.op_type, opset, operands, attributes, len(shapes))


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype in (np.float16, ml_dtypes.bfloat16) else x


def _run(
    op: str, opset: int, operands: Sequence[Array | None], attributes: list[onnx.AttributeProto], count: int
) -> list[Array]:
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    feeds = {name: x for name, x in zip(names, operands, strict=True) if name}
    results = [f"y{n}" for n in range(count)]
    node = onnx.NodeProto(op_type=op, input=names, output=results, attribute=attributes)
    # In a graph, since the evaluator gives a lone node the newest opset.
    first, last = ([helper.make_empty_tensor_value_info(name) for name in end] for end in (feeds, results))
    evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", first, last), opsets={"": opset})
    return [np.asarray(result) for result in evaluator.run(None, feeds)]
