"""Write each batch norm that was not folded as a scale and a shift."""

from dataclasses import replace

from convgen.ir.conv import BatchNorm
from convgen.ir.expr import Operand, X, call
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise


def expand_batch_norm(graph: Graph) -> Graph:
    return graph.with_nodes(map(_expanded, graph))


def _expanded(node: Node) -> Node:
    if not isinstance(node.op, BatchNorm):
        return node
    per_channel = (1, -1, *[1] * (len(node.shape) - 2))
    scale, shift = node.op.scale.reshape(*per_channel), node.op.shift.reshape(*per_channel)
    epilogue = call("add", call("mul", X, Operand(scale)), Operand(shift)).then(node.epilogue)
    return replace(node, op=Elementwise(node.shape), epilogue=epilogue)
