"""Drop each cast that changes no value, if all of its readers can read its source as it is.

So a float32 norm or product of 16-bit tensors never writes their wider copies.
"""

from dataclasses import replace

from convgen.ir.expr import Operand
from convgen.ir.graph import Graph, Node


def skip_exact_casts(graph: Graph) -> Graph:
    sources: dict[str, str] = {}
    nodes: list[Node] = []
    for node in graph:
        if _is_needless(graph, node):
            sources[node.name] = sources.get(node.inputs[0], node.inputs[0])
            continue
        operands = {Operand(name): Operand(sources[name]) for name in node.operands if name in sources}
        inputs = tuple(sources.get(name, name) for name in node.inputs)
        nodes.append(replace(node, inputs=inputs, epilogue=node.epilogue.substitute(operands)))
    return graph.with_nodes(nodes) if sources else graph


def _is_needless(graph: Graph, node: Node) -> bool:
    if not graph.is_cast(node) or graph.rounds(node) or node.name in graph.outputs.values():
        return False
    return all(
        reader.op.reads_any_type
        and not any(
            reader.op.operand_type(place) for place, name in enumerate(reader.inputs) if name == node.name
        )
        for reader in map(graph.__getitem__, graph.flow.successors(node.name))
    )
