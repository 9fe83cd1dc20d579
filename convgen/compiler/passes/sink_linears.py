"""Move a linear layer past the transpose that brings its features to the front, as a 1x1 convolution.

What follows the transpose, such as a scale and a residual, can then become its epilogue.
"""

from dataclasses import replace
from functools import cache

from convgen.compiler.passes.fuse_epilogues import fuse_epilogues
from convgen.ir.conv import Linear
from convgen.ir.expr import Expr, Operand
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.op import Elementwise
from convgen.ir.views import Transpose
from convgen.ir.weight import Weight

MOST_SPATIAL_AXES = 3


def sink_linears(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        if isinstance(node.op, Transpose) and _parts_a_linear_layer_from_its_epilogue(graph, node, node.op):
            node = _sunk(graph, nodes, node, node.op)
        nodes[node.name] = node
    return graph if nodes.keys() == graph.nodes.keys() else fuse_epilogues(graph.with_nodes(nodes.values()))


def _parts_a_linear_layer_from_its_epilogue(graph: Graph, view: Node, op: Transpose) -> bool:
    source, rank = graph[view.inputs[0]], len(view.shape)
    readers = [graph[name] for name in graph.flow.successors(view.name)]
    return (
        isinstance(source.op, Linear)
        and graph.uses[source.name] == 1
        and 1 <= rank - 2 <= MOST_SPATIAL_AXES
        and op.axes == (0, rank - 1, *range(1, rank - 1))
        and [type(reader.op) for reader in readers] == [Elementwise]
    )


def _sunk(graph: Graph, nodes: dict[str, Node], view: Node, op: Transpose) -> Node:
    """It takes the view's place. In `nodes`, views of all that it reads take its own."""
    linear = nodes.pop(view.inputs[0])
    assert isinstance(linear.op, Linear)

    @cache  # so that a layout copy serves every reader
    def transposed(source: str) -> str:
        name, node = fresh_name(f"{source}:transposed", nodes, graph.nodes), nodes[source]
        nodes[name] = Node(name, op, (source,), op.output_shape(node.shape), node.dtype)
        return name

    operands: dict[Expr, Expr] = {
        each: Operand(
            each.source.transpose(*op.axes) if isinstance(each.source, Weight) else transposed(each.source)
        )
        for each in linear.epilogue.leaves(Operand)
    }
    return replace(
        linear,
        name=view.name,
        op=linear.op.as_conv(len(view.shape) - 2),
        inputs=(transposed(linear.inputs[0]),),
        shape=view.shape,
        epilogue=linear.epilogue.substitute(operands),
        layers=(*linear.layers, *view.layers),
    )
