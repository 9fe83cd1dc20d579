"""Remove what no output needs."""

import networkx as nx

from convgen.ir.graph import Graph
from convgen.ir.op import Input


def drop_dead_layers(graph: Graph) -> Graph:
    backwards = graph.flow.reverse(copy=False)
    needed = {name for layer in nx.bfs_layers(backwards, list(graph.outputs.values())) for name in layer}
    # An unused input stays, because the caller still passes it.
    return graph.with_nodes(node for node in graph if node.name in needed or isinstance(node.op, Input))
