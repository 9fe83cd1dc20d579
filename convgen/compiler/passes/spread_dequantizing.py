"""Let the readers of a dequantized tensor read its eight bits, so that no floats are stored.

An elementwise one dequantizes for itself. A pool does so last, since one scale changes no maximum or mean.
"""

from dataclasses import replace

from convgen.ir.expr import Expr, Operand, X
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise, Op
from convgen.ir.pooling import AvgPool, MaxPool
from convgen.ir.quantization import Coding, decoded_by
from convgen.ir.reductions import Mean


def spread_dequantizing(graph: Graph) -> Graph:
    decoders = {node.name for node in graph if _is_needless(graph, node)}
    if not decoders:
        return graph
    return graph.with_nodes(_decoding(graph, node, decoders) for node in graph if node.name not in decoders)


def _is_needless(graph: Graph, node: Node) -> bool:
    coding = decoded_by(node, graph[node.inputs[0]]) if node.inputs else None
    if not coding or node.name in graph.outputs.values():
        return False
    return all(
        node.name not in reader.inputs or (_commutes(reader.op, coding) and not graph.rounds(reader))
        for reader in map(graph.__getitem__, graph.flow.successors(node.name))
    )


def _decoding(graph: Graph, node: Node, decoders: set[str]) -> Node:
    taken = [graph[name] for name in dict.fromkeys(node.reads) if name in decoders]
    leaves: dict[Expr, Expr] = {Operand(n.name): Operand(n.inputs[0]).then(n.epilogue) for n in taken}
    inputs = node.inputs
    if not decoders.isdisjoint(inputs):
        inputs, leaves[X] = graph[inputs[0]].inputs, graph[inputs[0]].epilogue
    layers = (*(layer for each in taken for layer in each.layers), *node.layers)
    return replace(node, inputs=inputs, epilogue=node.epilogue.substitute(leaves), layers=layers)


def _commutes(op: Op, coding: Coding) -> bool:
    if (
        isinstance(op, AvgPool)
        and op.count_include_pad
        and coding.zero_point
        and any(map(any, op.window.padding))
    ):
        return False  # it pads with zeros, which are no zero points
    pools = isinstance(op, MaxPool | AvgPool) or (isinstance(op, Mean) and op.keepdim)
    return isinstance(op, Elementwise) or (pools and coding.scale.size == 1)
