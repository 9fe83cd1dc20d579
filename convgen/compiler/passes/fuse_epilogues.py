"""Fuse elementwise work with what produces its values, by substituting one expression into another.

A node takes in each elementwise node that it alone reads. So branches that part and meet again become one
expression, which then reads their common source alone, and can become that source's epilogue.
"""

from collections.abc import Iterator
from dataclasses import replace

from convgen.ir.dtypes import DType
from convgen.ir.expr import CONDITIONS, Call, Expr, Operand, X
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
    rounding = {layer for node in graph if graph.rounds(node) for layer in node.layers}

    def fusions(node: Node) -> Iterator[tuple[Node, Node]]:
        alone = [nodes[name] for name in node.reads if readers[name] == {node.name} and name not in outputs]
        for producer in sorted(alone, key=lambda each: not isinstance(each.op, Elementwise)):
            rounds = not rounding.isdisjoint(producer.layers)
            if _may_stay_in_float32(producer, node, rounds) and (fused := _fused(producer, node)):
                yield producer, fused

    for node in graph:
        while found := next(fusions(node), None):
            producer, node = found
            del nodes[producer.name]
            for name in producer.reads:
                readers[name].discard(producer.name)
                readers[name].add(node.name)
        # The fused node runs where the last of its parts did, when every operand is ready.
        nodes[node.name] = node
    return graph.with_nodes(nodes.values())


def _may_stay_in_float32(producer: Node, node: Node, rounds: bool) -> bool:
    """A fused value is never stored in its type. That must not undo a cast, or move a truncation."""
    if producer.dtype.is_integer:
        last = producer.epilogue
        return isinstance(last, Call) and last.function in CONDITIONS and isinstance(producer.op, Elementwise)
    if producer.dtype.numpy == node.dtype.numpy:
        return True
    return not rounds and not (node.dtype.is_integer and producer.dtype.bytes == 2)


def _can_give(producer: Node, dtype: DType) -> bool:
    if isinstance(producer.op, Elementwise):
        return True
    return producer.op.reads_any_type and producer.op.output_dtype(dtype) is dtype and not dtype.is_integer


def _fused(producer: Node, node: Node) -> Node | None:
    if not (producer.op.takes_epilogue and node.op.takes_epilogue) or producer.shape != node.shape:
        return None
    if len(producer.epilogue.calls) + len(node.epilogue.calls) > LONGEST_ELEMENTWISE:
        return None
    value = Operand(producer.name)
    if isinstance(producer.op, Elementwise) and producer.name not in node.inputs:
        epilogue = node.epilogue.substitute({value: _by_name(producer)})
        fused = replace(
            node, epilogue=epilogue, layers=(*node.layers[:-1], *producer.layers, *node.layers[-1:])
        )
    elif isinstance(node.op, Elementwise):
        epilogue = _by_name(node).substitute({value: producer.epilogue})
        fused = replace(producer, name=node.name, epilogue=epilogue, layers=producer.layers + node.layers)
        if producer.dtype.numpy != node.dtype.numpy:
            if not _can_give(producer, node.dtype):
                return None
            fused = replace(fused, dtype=node.dtype)
    else:
        return None
    if isinstance(fused.op, Elementwise):
        return replace(fused, epilogue=epilogue.substitute({Operand(fused.inputs[0]): X}))
    return fused if len(epilogue.calls) <= LONGEST_EPILOGUE else None


def _by_name(elementwise: Node) -> Expr:
    """Its expression, with its input as one more operand."""
    return Operand(elementwise.inputs[0]).then(elementwise.epilogue)
