"""Fold a rearrangement of channels into the weights of the product before it, or of those after it.

A shuffle is a reshape, a transpose and a reshape, and a flip or a list of channels is slices and a concat.
Each is seen by doing it to the channels' numbers.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

import numpy as np

from convgen.compiler.passes.drop_dead_layers import drop_dead_layers
from convgen.ir.conv import Conv, ConvTranspose, Linear, Product
from convgen.ir.dtypes import Array
from convgen.ir.expr import Operand
from convgen.ir.graph import Graph, Node
from convgen.ir.shapes import is_open
from convgen.ir.views import Concat, Reshape, Slice, Transpose, View
from convgen.ir.weight import Weight

# Past these, a weight's recipe and the search for it would grow too long.
MOST_CHANNELS, MOST_STEPS = 2**14, 2**8


@dataclass(frozen=True)
class _Picks:
    """A value that is some of `source`'s channels, with their pixels as they were."""

    source: str
    numbers: Array  # in the shape of the value's axes between the batch and the pixels
    steps: frozenset[str] = frozenset()  # the nodes that lead to it


def fold_permutations(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    picks: dict[str, _Picks] = {}
    for node in graph:
        if isinstance(node.op, View | Concat):
            if found := _picks_of(node, nodes, picks):
                if folded := _into_producer(graph, nodes, node, found):
                    node = folded
                else:
                    picks[node.name] = found
        elif node.inputs and node.inputs[0] in picks:
            node = _into_reader(graph, nodes, node, picks) or node
        nodes[node.name] = node
    return drop_dead_layers(graph.with_nodes(nodes.values()))


def _picks_of(node: Node, nodes: dict[str, Node], known: dict[str, _Picks]) -> _Picks | None:
    """From as far back as they can be followed."""
    for earlier in (known, {}):
        parts = [earlier.get(name) or _all_channels(nodes[name]) for name in node.inputs]
        if len({part and part.source for part in parts}) != 1 or not (first := parts[0]):
            continue
        numbers = _rearranged(node, [part.numbers for part in parts if part])
        steps = frozenset([node.name]).union(*(part.steps for part in parts if part))
        keeps_batch = node.shape[0] == nodes[first.source].shape[0]
        if numbers is not None and keeps_batch and numbers.size <= MOST_CHANNELS and len(steps) <= MOST_STEPS:
            return _Picks(first.source, numbers, steps)
    return None


def _all_channels(node: Node) -> _Picks | None:
    if len(node.shape) < 2 or is_open(node.shape[1]) or node.shape[1] > MOST_CHANNELS:
        return None
    return _Picks(node.name, np.arange(node.shape[1]))


def _rearranged(node: Node, parts: list[Array]) -> Array | None:
    """None if it touches the pixels."""
    numbers, rank = parts[0], parts[0].ndim
    match node.op:
        case Reshape(shape) if numbers.size in (counts := list(accumulate(shape[1:], mul))):
            return numbers.reshape(shape[1 : counts.index(numbers.size) + 2])
        case Transpose(axes) if axes[rank + 1 :] == tuple(range(rank + 1, len(axes))):
            return numbers.transpose([axis - 1 for axis in axes[1 : rank + 1]])
        case Slice(axis, start, stop, step) if axis <= rank and not (is_open(start) or is_open(stop)):
            return np.asarray(numbers.take(range(start, stop, step), axis - 1))
        case Concat(axis) if axis <= rank and all(part.ndim == rank for part in parts):
            return np.concatenate(parts, axis - 1)
    return None


def _channels(node: Node, source: Node, picks: _Picks) -> list[int] | None:
    """If its channels are one axis again, and its pixels have the source's axes."""
    return picks.numbers.tolist() if picks.numbers.ndim == 1 and node.shape[2:] == source.shape[2:] else None


def _dense_product(node: Node) -> Product | None:
    """Its op, if each channel of its result is a sum over all those of its input."""
    if isinstance(node.op, Linear):
        return node.op if len(node.shape) == 2 else None
    return node.op if isinstance(node.op, Conv | ConvTranspose) and node.op.groups == 1 else None


def _into_producer(graph: Graph, nodes: dict[str, Node], node: Node, picks: _Picks) -> Node | None:
    producer = nodes[picks.source]
    op, channels = _dense_product(producer), _channels(node, producer, picks)
    if not op or not channels or len(channels) > producer.shape[1]:
        return None
    if channels == list(range(channels[0], channels[0] + len(channels))) and isinstance(node.op, View):
        return None  # that costs nothing as it is
    inner = {producer.name, *picks.steps} - {node.name}
    readers = {reader for name in inner for reader in graph.flow.successors(name)}
    if not readers <= picks.steps or not inner.isdisjoint(graph.outputs.values()):
        return None
    operands = {}
    for operand in producer.epilogue.leaves(Operand):
        if isinstance(operand.source, Weight):
            if operand.source.shape[1] != 1:
                operands[operand] = Operand(operand.source.take(channels, 1))
        elif nodes[operand.source].shape[1] != 1:
            return None
    weight = op.weight.take(channels, 1 if isinstance(op, ConvTranspose) else 0)
    bias, zero_point = (each and each.take(channels, 0) for each in (op.bias, op.weight_zero_point))
    steps = sorted(picks.steps, key=graph.positions.__getitem__)
    return replace(
        producer,
        name=node.name,
        op=replace(op, weight=weight, bias=bias, weight_zero_point=zero_point),
        shape=node.shape,
        epilogue=producer.epilogue.substitute(operands),
        layers=(*producer.layers, *(layer for name in steps for layer in graph[name].layers)),
    )


def _into_reader(graph: Graph, nodes: dict[str, Node], node: Node, known: dict[str, _Picks]) -> Node | None:
    """It reads the earliest value that has the same channels, in any order."""
    picks, op = known[node.inputs[0]], _dense_product(node)
    source = nodes[picks.source]
    if not op or not (wanted := _channels(nodes[node.inputs[0]], source, picks)):
        return None
    if not all(_dense_product(graph[reader]) for reader in graph.flow.successors(node.inputs[0])):
        return None  # the value is made anyway
    for name in (source.name, *sorted(picks.steps, key=graph.positions.__getitem__)):
        held = (
            list(range(source.shape[1]))
            if name == source.name
            else _channels(nodes[name], source, known[name])
        )
        if held and sorted(held) == sorted(wanted):
            if held != wanted:
                places = np.argsort(wanted, stable=True)[np.argsort(np.argsort(held, stable=True))]
                weight = op.weight.take(places.tolist(), 0 if isinstance(op, ConvTranspose) else 1)
                op = replace(op, weight=weight)
            return replace(node, op=op, inputs=(name, *node.inputs[1:]))
    return None
