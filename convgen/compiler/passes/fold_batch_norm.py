"""Fold a batch norm into the weights and bias of the layer before it."""

from dataclasses import replace

from convgen.ir.conv import BatchNorm, Conv, ConvTranspose, Linear
from convgen.ir.graph import Graph, Node


def fold_batch_norm(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        nodes[node.name] = node
        if not isinstance(node.op, BatchNorm) or not graph.unfolded.isdisjoint(nodes[node.inputs[0]].layers):
            continue
        producer = nodes[node.inputs[0]]
        op = producer.op
        # A linear layer's features are its last axis, and batch norm's are axis 1.
        on_channels = isinstance(op, Conv | ConvTranspose) or len(producer.shape) == 2
        alone = graph.uses[producer.name] == 1 and not producer.epilogue
        same_type = producer.dtype.numpy == node.dtype.numpy
        if isinstance(op, Conv | ConvTranspose | Linear) and on_channels and alone and same_type:
            del nodes[producer.name]
            nodes[node.name] = replace(
                node,
                op=_folded(op, node.op),
                inputs=producer.inputs,
                dtype=producer.dtype,
                layers=producer.layers + node.layers,
                rewrites_weights=True,
            )
    return graph.with_nodes(nodes.values())


def _folded(op: Conv | ConvTranspose | Linear, norm: BatchNorm) -> Conv | ConvTranspose | Linear:
    shape = op.weight.shape
    if isinstance(op, ConvTranspose):
        grouped = op.weight.reshape(op.groups, shape[0] // op.groups, shape[1], -1)
        scaled = grouped * norm.scale.reshape(op.groups, 1, -1, 1)
    else:
        scaled = op.weight.reshape(shape[0], -1) * norm.scale.reshape(-1, 1)
    bias = norm.shift if op.bias is None else op.bias * norm.scale + norm.shift
    return replace(op, weight=scaled.reshape(*shape), bias=bias)
