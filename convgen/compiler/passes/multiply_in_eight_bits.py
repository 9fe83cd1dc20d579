"""Let a product of eight-bit numbers read them as they are stored. The spec's graph widens them first."""

from dataclasses import replace
from math import prod

from convgen.ir.conv import Product
from convgen.ir.dtypes import DType
from convgen.ir.graph import Graph, Node
from convgen.ir.quantization import stored_parts
from convgen.ir.weight import Weight


def multiply_in_eight_bits(graph: Graph) -> Graph:
    return graph.with_nodes(_narrowed(graph, node) for node in graph)


def _narrowed(graph: Graph, node: Node) -> Node:
    if not isinstance(node.op, Product) or not (parts := stored_parts(node.op.weight)):
        return node
    (weight, weight_zero_point), centered = parts, graph[node.inputs[0]]
    source, zero_point = graph[centered.inputs[0]], next(centered.weights(), None)
    dtype, terms = DType(weight.holds), prod(weight.shape) // node.op.out_channels
    largest = terms * _reach(source.dtype, zero_point) * _reach(dtype, weight_zero_point)
    if node.name in graph.unfolded or (dtype.is_integer and largest > DType.INT32.limits[1]):
        return replace(node, rewrites_weights=True)  # so that a check allows for a sum of floats
    op = replace(
        node.op,
        weight=weight,
        weight_dtype=dtype,
        input_zero_point=zero_point and zero_point.reshape(1),
        weight_zero_point=weight_zero_point,
    )
    return replace(node, op=op, inputs=(source.name,), layers=centered.layers + node.layers)


def _reach(dtype: DType, zero_point: Weight | None) -> int:
    return 128 if dtype is DType.INT8 and not zero_point else 255
