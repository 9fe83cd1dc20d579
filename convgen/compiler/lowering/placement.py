"""Where each node's value lies: in memory of its own, inside a concat, or in another node's."""

from dataclasses import replace

from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Input
from convgen.ir.shapes import FEW_CHANNELS, least, strides_of
from convgen.ir.views import Concat, Reshape, Slice, Transpose, View
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed


def place(graph: Graph) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    # A concat comes after the nodes that live in it, and a view after the node that it reads.
    for node in reversed(list(graph)):
        if node.home:
            name, start = node.home
            concat = graph[name].op
            assert isinstance(concat, Concat)
            tensors[node.name] = tensors[name].sliced(concat.axis, start, node.shape[concat.axis])
        elif not isinstance(node.op, View):
            tensors[node.name] = _own_memory(graph, node)
    for node in graph:
        if isinstance(node.op, View):
            tensors[node.name] = _view(node, tensors[node.inputs[0]])
    return tensors


def _own_memory(graph: Graph, node: Node) -> Tensor:
    if isinstance(node.op, Constant):
        strides = (0, *strides_of(node.shape, node.order)[1:])
        return Tensor(Packed(node.op.value, node.dtype), node.shape, node.dtype, strides)
    multiple = node.dtype.lanes if _pads_channels(graph, node) else 1
    return Tensor(node.name, node.shape, node.dtype, strides_of(node.shape, node.order, multiple))


def _pads_channels(graph: Graph, node: Node) -> bool:
    """A convolution's pixels start on 16 bytes where we are free to choose. Nothing reads the gaps."""
    if (
        isinstance(node.op, Input)
        or node.name in graph.outputs.values()
        or node.name in graph.reshaped_memory
    ):
        return False
    neighbours = (node, *(graph[name] for name in graph.flow.successors(node.name)))
    return (
        node.order[-1] == 1
        and least(node.shape[1]) > FEW_CHANNELS
        and any(n.op.mixes_channels for n in neighbours)
    )


def _view(node: Node, source: Tensor) -> Tensor:
    match node.op:
        case Transpose(axes):
            return source.transposed(axes)
        case Slice(axis, start, _, step):
            return source.sliced(axis, start, node.shape[axis], step)
    assert isinstance(node.op, Reshape)
    return replace(source, shape=node.shape, strides=strides_of(node.shape, node.order))
