"""Give an elementwise node a whole tensor as its input, so that `gate * x` fares as `x * gate` does.

Its layout follows its input, and only a node whose input is not broadcast can be a prologue.
"""

from dataclasses import replace

from convgen.ir.expr import Operand, X
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Elementwise


def lead_with_whole(graph: Graph) -> Graph:
    return graph.with_nodes(_turned(graph, node) for node in graph)


def _turned(graph: Graph, node: Node) -> Node:
    if not isinstance(node.op, Elementwise) or graph[node.inputs[0]].shape == node.shape:
        return node
    for name in node.operands:
        if graph[name].shape == node.shape and not isinstance(graph.owner(name).op, Constant):
            epilogue = node.epilogue.substitute({X: Operand(node.inputs[0]), Operand(name): X})
            return replace(node, inputs=(name,), epilogue=epilogue) if epilogue else node
    return node
