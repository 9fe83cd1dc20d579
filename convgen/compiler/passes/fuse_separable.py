"""Join a depthwise convolution and the 1x1 that alone reads it, where the cost model says that it pays."""

from dataclasses import replace

from convgen.compiler.lowering.estimate import pays
from convgen.ir.conv import Conv
from convgen.ir.expr import Operand
from convgen.ir.graph import Graph, Node
from convgen.ir.separable import Separable
from convgen.ir.window import Window
from convgen.program.target import Target


def fuse_separable(graph: Graph, target: Target) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        nodes[node.name] = node
        if not _is_pointwise(node) or graph.uses[node.inputs[0]] > 1:
            continue
        producer = nodes[node.inputs[0]]
        if not (op := _joined(producer, node)):
            continue
        fused = replace(
            node,
            op=op,
            inputs=producer.inputs,
            layers=producer.layers + node.layers,
            rewrites_weights=producer.rewrites_weights or node.rewrites_weights,
        )
        if pays(graph, [fused], [producer, node], target):
            del nodes[producer.name]
            nodes[node.name] = fused
    return graph.with_nodes(nodes.values())


def _is_pointwise(node: Node) -> bool:
    op = node.op
    return isinstance(op, Conv) and op.groups == 1 and op.window == Window.pointwise(2)


def _joined(producer: Node, node: Node) -> Separable | None:
    first, second = producer.op, node.op
    if not (isinstance(first, Conv) and isinstance(second, Conv) and first.depthwise):
        return None
    if producer.epilogue.leaves(Operand) or {first.algorithm, second.algorithm} != {"auto"}:
        return None
    return Separable(first, producer.epilogue, second)
