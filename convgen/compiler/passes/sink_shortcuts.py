"""Run a convolution just before the one in whose epilogue alone it is read, so that the two can fuse."""

from convgen.ir.conv import Conv, Linear
from convgen.ir.graph import Graph, Node


def sink_shortcuts(graph: Graph) -> Graph:
    readers = {
        name: node.name
        for node in graph
        for name in node.operands
        if isinstance(node.op, Conv | Linear) and _is_shortcut(graph, graph[name])
    }

    def place(node: Node) -> tuple[int, bool]:
        return graph.positions[readers.get(node.name, node.name)], node.name not in readers

    return graph.with_nodes(sorted(graph, key=place)) if readers else graph


def _is_shortcut(graph: Graph, node: Node) -> bool:
    """One that reads a residual itself stays, since a chain of those would keep all their inputs alive."""
    return (
        isinstance(node.op, Conv | Linear)
        and graph.uses[node.name] == 1
        and not node.operands
        and (node.op.in_eight_bits or all(call.function == "add" for call in node.epilogue.calls))
    )
