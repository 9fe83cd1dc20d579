"""Have each input of a concat written straight into it. One that cannot be is copied there."""

from dataclasses import replace

from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.op import Constant, Input
from convgen.ir.shapes import same_memory
from convgen.ir.views import Concat, View


def place_concats(graph: Graph, in_place: bool = True) -> Graph:
    whole = graph.reshaped_memory | set(graph.outputs.values())
    nodes: dict[str, Node] = {}
    for node in graph:
        if isinstance(node.op, Concat):
            parts: list[str] = []
            start = 0
            for name in node.inputs:
                part = nodes[name]
                if not (in_place and name not in whole and _can_move(part, node, node.op.axis, start)):
                    part = part.copy(fresh_name(f"{node.name}:{len(parts)}", nodes, graph.nodes), node.order)
                nodes[part.name] = replace(part, home=(node.name, start))
                parts.append(part.name)
                start += part.shape[node.op.axis]
            node = replace(node, inputs=tuple(parts))
        nodes[node.name] = node
    return graph.with_nodes(nodes.values())


def _can_move(part: Node, concat: Node, axis: int, start: int) -> bool:
    if part.home or isinstance(part.op, Input | Constant | View):
        return False
    if not same_memory(concat.shape, part.order, concat.order):
        return False
    # A convolution's fast kernels need evenly spaced pixels, aligned to 16 bytes. A copy costs less.
    aligned = axis == 1 and start % concat.dtype.lanes == concat.shape[1] % concat.dtype.lanes == 0
    return aligned or not part.op.mixes_channels
