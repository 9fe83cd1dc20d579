"""A transposed convolution of stride 1 is a plain one with its filter flipped, which more families take."""

from dataclasses import replace

from convgen.ir.conv import ConvTranspose
from convgen.ir.graph import Graph, Node
from convgen.ir.shapes import least


def flip_transposed(graph: Graph) -> Graph:
    return graph.with_nodes(map(_flipped, graph))


def _flipped(node: Node) -> Node:
    op = node.op
    if (
        not isinstance(op, ConvTranspose)
        or max(op.window.stride) > 1
        or op.algorithm == "depthwise_transposed"
    ):
        return node
    sides = zip(op.window.reach, op.window.padding, strict=True)
    padding = tuple((reach - 1 - before, reach - 1 - after) for reach, (before, after) in sides)
    if any(least(amount) < 0 for pair in padding for amount in pair):  # it crops, as no convolution does
        return node

    weight = op.weight.reshape(op.groups, -1, op.weight.shape[1], op.window.taps)
    weight = weight.take(range(op.window.taps)[::-1], 3).transpose(0, 2, 1, 3)
    weight = weight.reshape(op.out_channels, -1, *op.window.kernel)
    return replace(node, op=op.as_conv(replace(op.window, padding=padding), weight))
