"""Where each node's value lies: in memory of its own, inside a concat, or in another node's."""

from collections import defaultdict
from dataclasses import replace
from math import prod

from convgen.base import limits
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant
from convgen.ir.open_extents import typical
from convgen.ir.shapes import FEW_CHANNELS, Shape, least, strides_of
from convgen.ir.views import Concat, Slice, View
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed


def place(graph: Graph) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    residents: dict[str, list[Node]] = defaultdict(list)
    for node in graph:
        residents[node.name].append(node)
        if node.home:
            residents[node.home.concat] += residents.pop(node.name)
    # A concat comes after the nodes that live in it, and a view after the node that it reads.
    for node in reversed(list(graph)):
        if node.home:
            concat = graph[node.home.concat].op
            assert isinstance(concat, Concat)
            whole = tensors[node.home.concat]
            tensors[node.name] = whole.sliced(concat.axis, node.home.start, node.shape[concat.axis])
        if not isinstance(node.op, View):
            if node.name not in tensors:
                tensors[node.name] = _own_memory(graph, node, residents[node.name])
        elif node.name in tensors:  # its source is written where the view must lie
            source = graph[node.inputs[0]]
            tensors[source.name] = before_view(node.op, source.shape, tensors[node.name])
    for node in graph:
        if isinstance(node.op, View) and node.name not in tensors:
            tensors[node.name] = _view(node.op, node.shape, tensors[node.inputs[0]])
    return tensors


def before_view(op: View, source: Shape, viewed: Tensor) -> Tensor:
    """The same memory, with the axes of the view's source."""
    inverse = op.inverse(source)
    assert inverse
    return _view(inverse, source, viewed)


def _own_memory(graph: Graph, node: Node, residents: list[Node]) -> Tensor:
    if isinstance(node.op, Constant):
        strides = (0, *strides_of(node.shape, node.order)[1:])
        return Tensor(Packed(node.op.value, node.dtype), node.shape, node.dtype, strides)
    multiple = node.dtype.lanes if _pads_channels(graph, node, residents) else 1
    strides = strides_of(node.shape, node.order, multiple)
    # An int has room for twice the limit, but padding can more than double a few channels of bytes.
    span = strides[0] * (node.shape[0] if graph.fixed_batch else 1)
    is_large = typical(prod(node.shape[1:])) > limits.LAUNCH_ELEMENTS or typical(span) >= 2**31
    return Tensor(node.name, node.shape, node.dtype, strides, is_large=is_large)


def _pads_channels(graph: Graph, node: Node, residents: list[Node]) -> bool:
    """A convolution's pixels start on 16 bytes where we are free to choose. Nothing reads the gaps."""
    if node.order[-1] != 1 or least(node.shape[1]) <= FEW_CHANNELS:
        return False
    neighbours = (name for each in residents for name in (each.name, *graph.flow.successors(each.name)))
    return any(graph[name].op.mixes_channels for name in neighbours) and all(
        graph.allows_gap(each, 1) for each in residents
    )


def _view(op: View, shape: Shape, source: Tensor) -> Tensor:
    assert typical(op).suits(typical(source.shape), typical(source.strides)), f"no strides give this {op}"
    offset = source.offset + (op.start * source.strides[op.axis] if isinstance(op, Slice) else 0)
    return replace(source, shape=shape, strides=op.strides(source.shape, source.strides), offset=offset)
