"""Ops on quantized operands, spelt as an ordinary op between DequantizeLinear and QuantizeLinear."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convgen.frontends.onnx.file import STANDARD_DOMAINS
from convgen.frontends.onnx.quantization import CONVERSIONS

WHOLE_SUMS = "its sums can be read only by a Cast to floats"
_UNARY = ("GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu", "Softmax")
_TO_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def spelt_out(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], opset: int
) -> Iterator[onnx.NodeProto]:
    """Each new node has the name of the one that it stands for, which errors then give."""
    readers = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[name].append(node)
    for node in nodes:
        spelling = _Spelling(node)
        if len(node.output) == 1:
            is_widened = node.output[0] not in outputs and all(map(_casts_to_floats, readers[node.output[0]]))
            spelling.spell(opset, is_widened)
        yield from spelling.nodes or [node]


def _casts_to_floats(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(a.name == "to" and a.i in _TO_FLOATS for a in node.attribute)


class _Spelling:
    def __init__(self, node: onnx.NodeProto) -> None:
        self._node = node
        self.nodes: list[onnx.NodeProto] = []

    def spell(self, opset: int, is_widened: bool) -> None:
        """It adds no nodes for any other op. A sum of integers is taken only if it `is_widened` to floats."""
        node, given = self._node, [*self._node.input, *[""] * 9]
        op, first, second = str(node.op_type).removeprefix("QLinear"), given[:3], given[3:6]
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        match "" if node.domain in STANDARD_DOMAINS else node.domain, node.op_type:
            case "" | "com.microsoft", "QLinearConv":
                bias = self._bias(given[8], given[1], given[4])
                y = self._op(op, self._real(*first), self._real(*second, axis=0), *bias)
                self._quantize(y, given[6:8], like=given[0])
            case "", "QLinearMatMul":
                y = self._op(op, self._real(*first, axis=-2), self._real(*second, axis=-1))
                self._quantize(y, given[6:8], like=given[0])
            case "", "ConvInteger" | "MatMulInteger" if is_widened:
                one, op = self._constant(np.ones((), np.float32)), op.removesuffix("Integer")
                x = self._real(given[0], one, given[2], axis=-2)
                self._op(op, x, self._real(given[1], one, given[3], axis=0 if op == "Conv" else -1))
            case "com.microsoft", "QGemm":
                alpha = next((a.f for a in node.attribute if a.name == "alpha"), 1.0)
                b = self._real(*second, axis=0 if numbers.get("transB") else 1)
                y = self._op(
                    "Gemm", self._real(*first), b, *self._bias(given[6], given[1], given[4]), beta=alpha
                )
                if given[7]:
                    self._quantize(y, given[7:9], like=given[0])
            case "com.microsoft", "QLinearAdd" | "QLinearMul":
                self._quantize(
                    self._op(op, self._real(*first), self._real(*second)), given[6:8], like=given[0]
                )
            case "com.microsoft", "QLinearWhere":
                y = self._op(op, given[0], self._real(*given[1:4]), self._real(*given[4:7]))
                self._quantize(y, given[7:9], like=given[1])
            case "com.microsoft", "QLinearConcat":
                parts = (self._real(*given[start : start + 3]) for start in range(2, len(node.input), 3))
                self._quantize(self._op(op, *parts), given[:2], like=given[2])
            case "com.microsoft", name if name != op and op in _UNARY:
                if op == "Softmax" and (numbers.get("opset", opset) < 13) != (opset < 13):
                    return  # its axis would mean something else
                axis = {"axis": -1} if op == "Softmax" and "axis" not in numbers else {}
                self._quantize(self._op(op, self._real(*first), **axis), given[3:5], like=given[0])
            case "com.microsoft", name if name in CONVERSIONS:
                self._op(name, *node.input)
            case "trt", "TRT_FP8QuantizeLinear":
                zero = self._constant(np.zeros((), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)))
                self._op("QuantizeLinear", *given[:2], zero)
            case "trt", "TRT_FP8DequantizeLinear":
                self._op("DequantizeLinear", *given[:2])
        if self.nodes:
            self.nodes[-1].output[0] = node.output[0]

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        node = self._node
        result = f"{node.output[0]}\n{len(self.nodes)}"  # no exporter writes such a name
        self.nodes.append(helper.make_node(op, inputs, [result], node.name or node.output[0], **attributes))
        return result

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        """With the node's own attributes, but for those that say what the op does anyway."""
        result = self._add(op, *inputs, **attributes)
        own = (a for a in self._node.attribute if a.name != "opset" and (a.name != "channels_last" or a.i))
        self.nodes[-1].attribute.extend(own)
        return result

    def _constant(self, array: np.ndarray[Any, Any]) -> str:
        return self._add("Constant", value=numpy_helper.from_array(array))

    def _real(self, *operands: str, axis: int = 1) -> str:
        return self._add("DequantizeLinear", *(operands if operands[-1] else operands[:-1]), axis=axis)

    def _bias(self, name: str, input_scale: str, weight_scale: str) -> list[str]:
        return [self._real(name, self._add("Mul", input_scale, weight_scale), "", axis=-1)] if name else []

    def _quantize(self, y: str, coding: Sequence[str], like: str) -> None:
        scale, zero_point = coding
        zero_point = zero_point or self._add("CastLike", self._constant(np.zeros((), np.float32)), like)
        self._add("QuantizeLinear", y, scale, zero_point)
