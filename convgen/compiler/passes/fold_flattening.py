"""Let linear layers read a flattened picture in the order in which it lies, by reordering their weights."""

from dataclasses import replace

from convgen.compiler.passes.drop_dead_layers import drop_dead_layers
from convgen.ir.conv import Linear
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.op import Constant, Elementwise
from convgen.ir.shapes import is_open
from convgen.ir.views import Reshape, Transpose, View


def fold_flattening(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        op = node.op
        if isinstance(op, Linear) and (picture := _flattened_picture(graph, node)):
            axes, rows = picture.order, op.weight.shape[0]
            turn, name = Transpose(axes), fresh_name(f"{node.name}:turned", nodes, graph.nodes)
            shape, row_major = turn.output_shape(picture.shape), tuple(sorted(axes))
            nodes[name] = Node(name, turn, (picture.name,), shape, picture.dtype, order=row_major)
            flat = replace(graph[node.inputs[0]], inputs=(name,), layers=())
            flat = replace(flat, name=fresh_name(f"{node.name}:flat", nodes, graph.nodes))
            nodes[flat.name] = flat
            weight = op.weight.reshape(rows, *picture.shape[1:]).transpose(*axes).reshape(rows, -1)
            node = replace(node, op=replace(op, weight=weight), inputs=(flat.name,))
        nodes[node.name] = node
    return drop_dead_layers(graph.with_nodes(nodes.values()))


def _flattened_picture(graph: Graph, linear: Node) -> Node | None:
    """The value that is copied to another layout only so that it can be flattened."""
    flat = graph[linear.inputs[0]]
    if not isinstance(flat.op, Reshape) or len(flat.shape) != 2:
        return None
    copy = graph[flat.inputs[0]]
    if copy.layers or not isinstance(copy.op, Elementwise) or copy.shape[0] != flat.shape[0]:
        return None
    picture = graph[copy.inputs[0]]
    is_plain = not copy.epilogue and (picture.shape, picture.dtype) == (copy.shape, copy.dtype)
    is_fixed = not any(map(is_open, picture.shape))
    return picture if is_plain and is_fixed and not isinstance(picture.op, View | Constant) else None
