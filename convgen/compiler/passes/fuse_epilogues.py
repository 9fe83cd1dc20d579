"""Fuse elementwise work with what produces its values, by substituting one expression into another.

A node takes in each elementwise node that it alone reads. So branches that part and meet again become one
expression, which then reads their common source alone, and can become that source's epilogue.
"""

from collections.abc import Iterator
from dataclasses import replace

from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, Operand, X
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise

# Each call may add a parameter to the kernel, and a copy of its code to every unrolled store.
LONGEST_EPILOGUE = 16
# An elementwise kernel has one store.
LONGEST_ELEMENTWISE = 64


def fuse_epilogues(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    readers = {name: set(graph.flow.successors(name)) for name in graph.nodes}
    outputs = set(graph.outputs.values())

    def fusions(node: Node) -> Iterator[tuple[Node, Node]]:
        alone = [nodes[name] for name in node.reads if readers[name] == {node.name} and name not in outputs]
        for producer in sorted(alone, key=lambda each: not isinstance(each.op, Elementwise)):
            if fused := _fused(producer, node):
                yield producer, fused

    for node in graph:
        while found := next(fusions(node), None):
            producer, node = found
            del nodes[producer.name]
            for name in producer.reads:
                readers[name] = readers[name] - {producer.name} | {node.name}
        # The fused node runs where the last of its parts did, when every operand is ready.
        nodes[node.name] = node
    return graph.with_nodes(nodes.values())


def _fused(producer: Node, node: Node) -> Node | None:
    if not (producer.op.takes_epilogue and producer.shape == node.shape):
        return None
    # The producer's rounding is lost, which only the node's own can stand for.
    if producer.dtype is not node.dtype and (producer.dtype is not DType.FLOAT32 or node.dtype.is_integer):
        return None
    value = Operand(producer.name)
    if isinstance(producer.op, Elementwise) and producer.name not in node.inputs:
        epilogue = node.epilogue.substitute({value: _by_name(producer)})
        fused = replace(
            node, epilogue=epilogue, layers=(*node.layers[:-1], *producer.layers, *node.layers[-1:])
        )
    elif isinstance(node.op, Elementwise) and _can_give(producer, node.dtype):
        epilogue = _by_name(node).substitute({value: producer.epilogue})
        layers = producer.layers + node.layers
        fused = replace(producer, name=node.name, dtype=node.dtype, epilogue=epilogue, layers=layers)
    else:
        return None
    if not isinstance(fused.op, Elementwise):
        return fused if len(epilogue.calls) <= LONGEST_EPILOGUE else None
    fused = replace(fused, epilogue=epilogue.substitute({Operand(fused.inputs[0]): X}))
    return fused if len(fused.epilogue.calls) <= LONGEST_ELEMENTWISE else None


def _can_give(producer: Node, dtype: DType) -> bool:
    return dtype is producer.dtype or (
        producer.op.reads_any_type and producer.op.output_dtype(dtype) is dtype
    )


def _by_name(elementwise: Node) -> Expr:
    """Its expression, with its input as one more operand."""
    return Operand(elementwise.inputs[0]).then(elementwise.epilogue)
