"""Interleave the parts of a concat in one kernel, where a shuffle of it cannot be folded into weights.

The shuffle must move every cell anyway. So it picks each from its own part, and the concat is never made.
"""

from dataclasses import replace

from convgen.compiler.passes.drop_dead_layers import drop_dead_layers
from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, Operand, X, call
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.op import Elementwise
from convgen.ir.shapes import resized
from convgen.ir.views import Concat, Reshape, Transpose
from convgen.ir.weight import Weight

MOST_PARTS = 4  # each cell reads them all


def interleave(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        if steps := _shuffle_of_concat(graph, node):
            concat, split, axis = steps
            count, shape = len(concat.inputs), resized(node.shape, axis + 1, 1)
            columns = [fresh_name(f"{node.name}:{number}", nodes, graph.nodes) for number in range(count)]
            for name, part in zip(columns, concat.inputs, strict=True):
                nodes[name] = Node(name, Reshape(shape), (part,), shape, node.dtype)
            epilogue: Expr = X
            for number, name in list(enumerate(columns))[1:]:
                mask = Weight.full((1,) * len(shape), 1).pad(axis + 1, number, count - 1 - number)
                epilogue = call("where", Operand(mask), Operand(name), epilogue)
            layers = concat.layers + split.layers + node.layers
            node = replace(
                node, op=Elementwise(node.shape), inputs=(columns[0],), epilogue=epilogue, layers=layers
            )
        nodes[node.name] = node
    return drop_dead_layers(graph.with_nodes(nodes.values()))


def _shuffle_of_concat(graph: Graph, node: Node) -> tuple[Node, Node, int] | None:
    """If it swaps an axis that counts a concat's parts with theirs: the concat, its split and the axis."""
    if not isinstance(node.op, Transpose) or not isinstance((split := graph[node.inputs[0]]).op, Reshape):
        return None
    concat = graph[split.inputs[0]]
    if not isinstance(concat.op, Concat) or not 1 < len(concat.inputs) <= MOST_PARTS:
        return None
    if node.dtype.is_integer or node.dtype is DType.FLOAT64:
        return None
    axis, axes, part = concat.op.axis, range(len(node.shape)), graph[concat.inputs[0]].shape
    if split.shape[: axis + 2] != (*part[:axis], len(concat.inputs), part[axis]):
        return None
    swaps = node.op.axes == (*axes[:axis], axis + 1, axis, *axes[axis + 2 :])
    is_even = all(graph[name].shape == part for name in concat.inputs)
    is_joined = any(isinstance(graph[name].op, Reshape) for name in graph.flow.successors(node.name))
    is_alone = graph.uses[concat.name] == graph.uses[split.name] == 1
    return (concat, split, axis) if swaps and is_even and is_joined and is_alone else None
