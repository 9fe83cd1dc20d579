"""Fuse elementwise work with what produces its values, by substituting one expression into another.

A node takes in each elementwise node that it alone reads. So branches that part and meet again become one
expression, which then reads their common source alone, and can become that source's epilogue.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from convgen.ir.expr import CONDITIONS, Call, Expr, Operand, X, call
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise
from convgen.ir.pooling import AvgPool, MaxPool
from convgen.ir.quantization import is_scale, quantizes
from convgen.ir.reductions import Mean

# Each call may add a parameter to the kernel, and a copy of its code to every unrolled store.
LONGEST_EPILOGUE = 16
# Rounding to eight bits and back takes six calls, and a quantized net does that after every step.
LONGEST_IN_EIGHT_BITS = 32
# An elementwise kernel has one store.
LONGEST_ELEMENTWISE = 64
# Of integers and finite weights, these give no NaN.
_TAME = ("add", "sub", "mul", "round", "relu", "leaky_relu", "clip")


def fuse_through_eight_bits(graph: Graph) -> Graph:
    """A value that is quantized only to be dequantized is rounded in registers.

    This comes second, so that whatever must be stored after all is stored in eight bits.
    """
    return fuse_epilogues(graph, through_eight_bits=True) if any(map(quantizes, graph)) else graph


def fuse_epilogues(graph: Graph, through_eight_bits: bool = False) -> Graph:
    nodes: dict[str, Node] = {}
    readers = {name: set(graph.flow.successors(name)) for name in graph.nodes}
    outputs = set(graph.outputs.values())
    rounding = {layer for node in graph if graph.rounds(node) for layer in node.layers}

    def fusions(node: Node) -> Iterator[tuple[Node, Node]]:
        alone = [nodes[name] for name in node.reads if readers[name] == {node.name} and name not in outputs]
        for producer in sorted(alone, key=lambda each: not isinstance(each.op, Elementwise)):
            rounds = not rounding.isdisjoint(producer.layers)
            fused = None
            if through_eight_bits and quantizes(producer):
                fused = _fused(replace(producer, epilogue=_as_if_stored(producer, nodes)), node)
            elif _may_stay_in_float32(producer, node, rounds):
                fused = _fused(producer, node)
            if fused:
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
    if producer.dtype.saturates:
        last = producer.epilogue
        return isinstance(last, Call) and last.function in CONDITIONS and isinstance(producer.op, Elementwise)
    if producer.dtype.numpy == node.dtype.numpy:
        return True
    return not rounds and (quantizes(node) or not (node.dtype.is_integer and producer.dtype.is_half))


def _as_if_stored(node: Node, nodes: Mapping[str, Node]) -> Expr:
    """A quantizing node's epilogue, and then what storing does: it saturates, and an integer has no NaN."""
    value = node.epilogue
    if not node.dtype.is_integer:
        return call("round_float8", value)
    saturated = call("clip", value, *node.dtype.limits)
    if (
        (node.op.in_eight_bits or isinstance(node.op, Elementwise))
        and all(nodes[name].dtype.is_integer for name in node.reads)
        and all(each.function in _TAME or is_scale(each.arguments[-1]) for each in value.calls)
    ):
        return saturated
    return call("where", call("eq", value, value), saturated, 0)


def _can_give(producer: Node, node: Node) -> bool:
    """The node's type."""
    op, dtype = producer.op, node.dtype
    if isinstance(op, Elementwise):
        return True
    if dtype.saturates:
        return quantizes(node) and (op.in_eight_bits or isinstance(op, Mean | AvgPool | MaxPool))
    return op.in_eight_bits or (op.reads_any_type and op.output_dtype(dtype) is dtype)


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
            if not _can_give(producer, node):
                return None
            fused = replace(fused, dtype=node.dtype)
    else:
        return None
    if isinstance(fused.op, Elementwise):
        return replace(fused, epilogue=epilogue.substitute({Operand(fused.inputs[0]): X}))
    longest = LONGEST_IN_EIGHT_BITS if fused.op.in_eight_bits else LONGEST_EPILOGUE
    return fused if len(epilogue.calls) <= longest else None


def _by_name(elementwise: Node) -> Expr:
    """Its expression, with its input as one more operand."""
    return Operand(elementwise.inputs[0]).then(elementwise.epilogue)
