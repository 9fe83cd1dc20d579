"""Move elementwise work into the epilogue of the node that produces its value.

The producer may be elementwise itself, so a chain of such layers becomes one kernel.
"""

from collections.abc import Iterator
from dataclasses import replace

from convgen.ir.epilogue import Binary, Step
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise

# Each step may add a parameter to the kernel, and a copy of its code to every unrolled store.
LONGEST_EPILOGUE = 16


def fuse_epilogues(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        nodes[node.name] = node
        for source, steps in _starting_points(node):
            producer = nodes[source]
            if graph.uses[source] == 1 and _can_absorb(producer, node):
                # The fused node runs where the later one did, when every operand is ready.
                del nodes[source]
                epilogue, layers = producer.epilogue + steps, producer.layers + node.layers
                nodes[node.name] = replace(producer, name=node.name, epilogue=epilogue, layers=layers)
                break
    return graph.with_nodes(nodes.values())


def _starting_points(node: Node) -> Iterator[tuple[str, tuple[Step, ...]]]:
    """Each way to write an elementwise node as one value followed by steps."""
    if not isinstance(node.op, Elementwise):
        return
    yield node.inputs[0], node.epilogue
    match node.epilogue:
        case (Binary(operator, str(other), swapped), *rest):
            commutes = operator in ("add", "mul")
            yield other, (Binary(operator, node.inputs[0], not (swapped or commutes)), *rest)


def _can_absorb(producer: Node, node: Node) -> bool:
    return (
        producer.op.takes_epilogue
        and (producer.shape, producer.dtype) == (node.shape, node.dtype)
        and len(producer.epilogue) + len(node.epilogue) <= LONGEST_EPILOGUE
    )
