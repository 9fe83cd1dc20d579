"""Which products of eight-bit numbers are done in floats after all, and why."""

from dataclasses import replace

from convgen.compiler.lowering.aliases import with_aliases
from convgen.compiler.lowering.choice import has_fast_kernel
from convgen.compiler.lowering.grouping import Grouper
from convgen.compiler.lowering.placement import place
from convgen.compiler.passes.pipeline import Pass, run_passes
from convgen.ir.conv import Product
from convgen.ir.dtypes import EIGHT_BITS
from convgen.ir.graph import Graph, Node
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.quantization import is_scale, stored_parts
from convgen.program.target import Target


def rewritten_for(target: Target, graph: Graph, passes: tuple[Pass, ...]) -> Graph:
    """After the passes. Only their layouts show whether a kernel takes a product, so they may run again."""
    while True:
        rewritten = with_aliases(run_passes(graph, passes))
        if not (products := [node for node in rewritten if node.op.in_eight_bits]):
            return rewritten
        grouper = Grouper(rewritten, place(rewritten), target)
        unserved = [node for node in products if not has_fast_kernel(grouper.alone(node).task)]
        if not unserved:
            return rewritten
        layers = (name for node in unserved for name in node.layers if isinstance(graph[name].op, Product))
        graph = replace(graph, unfolded=graph.unfolded.union(layers))


def why_in_floats(graph: Graph, node: Node, target: Target) -> str | None:
    """For a product of quantized operands that widens them."""
    op = node.op
    if not isinstance(op, Product | Matmul | Attention) or op.in_eight_bits:
        return None
    reads_quantized = any(_is_dequantized(graph.owner(name)) for name in node.inputs[:2])
    if not isinstance(op, Product):
        cause = reads_quantized and "both of its operands are computed"
    elif stored_parts(op.weight):
        cause = f"no kernel for {target.name} takes this layer in eight bits"
    elif any(source.holds in EIGHT_BITS for source in op.weight.sources()):
        cause = "its input is no dequantize with one scale, of its weight's kind"
    else:
        cause = reads_quantized and "its weight is not in eight bits, with a scale for each output channel"
    return f"it multiplies in floats, since {cause}" if cause else None


def _is_dequantized(node: Node) -> bool:
    return any(last.function == "mul" and is_scale(last.arguments[1]) for last in node.epilogue.calls[-1:])
