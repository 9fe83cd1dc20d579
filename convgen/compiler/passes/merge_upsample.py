"""Turn nearest upsampling and the convolution after it into one transposed convolution.

Each input cell stands under several adjacent taps, so their weights are summed once, ahead of time.
The enlarged tensor is never written, and a 3x3 filter after a doubling takes 4 products a pixel, not 9.
"""

from dataclasses import replace

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.graph import Graph, Node
from convgen.ir.open_extents import open_extents, typical
from convgen.ir.resampling import AxisMap, Upsample
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight
from convgen.ir.window import Window

# The filter grows with the factor, and past this it costs more to read than the enlarged tensor would.
LARGEST_FACTOR = 8


def merge_upsample(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        nodes[node.name] = node
        if not isinstance(node.op, Conv) or not graph.unfolded.isdisjoint(node.layers):
            continue
        enlarged = nodes[node.inputs[0]]
        factors = _whole_factors(graph, enlarged)
        if factors and graph.uses[enlarged.name] == 1 and _can_merge(node.op, factors):
            del nodes[enlarged.name]
            nodes[node.name] = replace(
                node,
                op=_transposed(node.op, factors),
                inputs=enlarged.inputs,
                layers=enlarged.layers + node.layers,
                rewrites_weights=True,
            )
    return graph.with_nodes(nodes.values())


def _whole_factors(graph: Graph, node: Node) -> Shape | None:
    """How often the node repeats each cell on each axis, if that is all that it does."""
    if not isinstance(node.op, Upsample) or node.op.mode != "nearest" or node.op.crop or node.epilogue:
        return None
    if len(node.layers) > 1 or graph[node.inputs[0]].dtype.numpy != node.dtype.numpy:  # it holds a cast
        return None
    factors = []
    for size, grown, cells in zip(graph[node.inputs[0]].shape[2:], node.op.sizes, node.op.maps, strict=True):
        factor = typical(grown) // typical(size)
        if grown != factor * size or not isinstance(cells, AxisMap) or open_extents(cells):
            return None
        if cells.divisor != factor * cells.step or not 0 <= cells.start < cells.step:
            return None
        factors.append(factor)
    return tuple(factors)


def _can_merge(conv: Conv, factors: Shape) -> bool:
    window = conv.window
    # Taps further apart than the factor would leave zeros between them.
    axes = zip(factors, window.kernel, window.dilation, strict=True)
    dense = all(factor == 1 or taps == 1 or dilation <= factor for factor, taps, dilation in axes)
    plain = conv.groups == max(window.stride) == 1 and conv.padding_mode == "zeros"
    whole = any(source.holds for source in conv.weight.sources())  # sums of those would be rounded
    return (
        dense
        and plain
        and not whole
        and max(factors) <= LARGEST_FACTOR
        and conv.algorithm in ("auto", "implicit_gemm")
    )


def _transposed(conv: Conv, factors: Shape) -> ConvTranspose:
    window = conv.window
    weight = conv.weight.transpose(1, 0, *range(2, 2 + window.rank))
    dilations = []
    for axis, (factor, dilation) in enumerate(zip(factors, window.dilation, strict=True), 2):
        weight = _spread(weight, axis, factor, dilation if factor > 1 else 1)
        dilations.append(1 if factor > 1 else dilation)
    sides = zip(window.reach, window.padding, strict=True)
    crop = tuple((reach - 1 - before, reach - 1 - after) for reach, (before, after) in sides)
    grown = Window(weight.shape[2:], factors, tuple(dilations), crop)
    return ConvTranspose(grown, 1, weight, conv.bias, conv.algorithm)


def _spread(weight: Weight, axis: int, factor: int, dilation: int) -> Weight:
    """The taps of one axis, reversed, and summed over the `factor` copies of a cell."""
    taps = weight.shape[axis]
    reach = (taps - 1) * dilation + 1
    tap_at = {(taps - 1 - tap) * dilation: tap for tap in range(taps)}
    cells = range(reach + factor - 1)
    chosen = [tap_at.get(cell - copy, taps) for cell in cells for copy in range(factor)]  # `taps` is a zero
    copies = weight.pad(axis, 0, 1).take(chosen, axis)
    return copies.reshape(*weight.shape[:axis], len(cells), factor, *weight.shape[axis + 1 :]).sum(axis + 1)
