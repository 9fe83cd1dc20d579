"""ONNX's ops that make a tensor from sizes alone. They are folded, unless one of those is named."""

import operator
from typing import Any

import numpy as np

from convgen.frontends.importing import rearranging
from convgen.frontends.importing.elementwise import binary
from convgen.frontends.importing.reals import Real
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.onnx.file import read_tensor
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import Array, DType
from convgen.ir.size import Size

_LAYERS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div"}


@converts("ConstantOfShape", "value", symbolic=[0])
def _constant_of_shape(node: Node) -> Value:
    value = np.zeros((), np.float32) if node.get("value") is None else read_tensor(node.get("value"))
    return node.writer.repeated(value.reshape(()), tuple(node.weight("input").tolist()))


@converts("Range", symbolic=[0, 1])
def _range(node: Node) -> Value:
    start, limit, delta = (_whole(node, node.weight(name).item()) for name in ("start", "limit", "delta"))
    return node.writer.cast(rearranging.counted(node.writer, start, limit, delta))


def as_tensor(writer: SpecWriter, symbols: Array, dtype: DType) -> Value:
    """For sizes that are an operand, as in `x / x.shape[-1]`."""

    def element(each: Any) -> Value:
        if not isinstance(each, Size | Real):
            return dtype.store(each)
        size = writer.symbols.unbatched(each.source if isinstance(each, Real) else each)
        value: Value = writer.number(size)
        for operation, number, is_first in each.steps if isinstance(each, Real) else ():
            value = binary(writer, _LAYERS[operation], *((number, value) if is_first else (value, number)))
        return writer.cast(value)

    with writer.giving(dtype, pinned=True):
        parts = [element(each).reshape((1,)) for each in symbols.flat]
        return rearranging.concat(writer, parts, 0).reshape(symbols.shape)


def _whole(node: Node, number: Any) -> Any:
    return number.whole(node.writer.symbols) if isinstance(number, Real) else number
