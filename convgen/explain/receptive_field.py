"""Which cells of the input each layer's outputs depend on.

Transposed layers and upsampling give neighbouring outputs fields of different sizes, so no formula
covers every net. Instead, a run of outputs is traced back through the layers, one axis at a time, as if the
input had no edges.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from math import prod

import numpy as np

from convgen.ir.conv import Conv, ConvTranspose, Linear
from convgen.ir.detection import Nms, NmsIndices, YoloDecode
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph, Node
from convgen.ir.indexing import Argsort, Gather, MaxIndices, Scatter
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.pooling import AdaptivePool, MaxUnpool, Pool
from convgen.ir.reductions import Collapse, Reduction
from convgen.ir.resampling import RADII, AxisMap, GridSample, Pad, PixelShuffle, Repeat, Upsample
from convgen.ir.shapes import Shape
from convgen.ir.sliding import Columns, Correlation, DeformedUnfold, Unfold
from convgen.ir.views import Concat, Reshape, Slice, Transpose

# Enough outputs to meet every phase of a net that enlarges up to this many times.
TRACED_OUTPUTS = 256
# By input: the rows of the queries and of the mask, and the columns of the values.
_OWN_AXES_OF_ATTENTION = ((0, -2), (2, -1), (3, -2))


@dataclass(frozen=True)
class Field:
    """For each spatial axis of the input, in its cells. With a jump of 0, a layer sees the whole axis."""

    size: Shape  # of the widest output's field
    jump: tuple[float, ...]  # from one output's field to the next one's
    offset: tuple[float, ...]  # the centre of the first output's field; the first input cell is at 0

    def __str__(self) -> str:
        def numbers(values: tuple[float, ...]) -> str:
            return "x".join(f"{value:.6g}" for value in (values[:1] if len(set(values)) == 1 else values))

        if not any(self.jump):
            return "whole input"
        return f"size {numbers(self.size)}, jump {numbers(self.jump)}, offset {numbers(self.offset)}"


@dataclass(frozen=True)
class _Link:
    """How an axis of a node follows an axis of one of its sources."""

    axis: int
    jump: Fraction = Fraction(1)
    # From a column of output cells to a row of source cells for each, with NaN where a tap reads nothing.
    cells: Callable[[Array], Array] = lambda outputs: outputs


def receptive_fields(graph: Graph) -> dict[str, Field | None]:
    """Each on the first input with spatial axes that the node depends on."""
    fields: dict[str, Field | None] = dict.fromkeys(graph.nodes)
    for source in reversed(graph.inputs):
        axes = [_along(graph, source, axis) for axis in range(2, len(source.shape))]
        for name in axes[0] if axes else ():
            size, jump, offset = zip(*(axis[name] for axis in axes), strict=True)
            fields[name] = Field(size, jump, offset)
    return fields


def _along(graph: Graph, source: Node, source_axis: int) -> dict[str, tuple[int, float, float]]:
    """Size, jump and offset for each node that depends on the source."""
    extent = source.shape[source_axis]
    results: dict[str, tuple[int, float, float]] = {source.name: (1, 1.0, 0.0)}
    axis_of, jumps = {source.name: source_axis}, {source.name: Fraction(1)}
    links: dict[str, list[tuple[str, _Link]]] = {}
    for node in graph:
        reads = [(place, name) for place, name in enumerate(node.reads) if name in results]
        if not reads:
            continue
        results[node.name] = (extent, 0.0, (extent - 1) / 2)
        found = [(n, _link(node, place, graph[n].shape, axis_of[n])) for place, n in reads if n in axis_of]
        followed = [(name, link) for name, link in found if link]
        if len(followed) == len(reads) and len({link.axis for _, link in followed}) == 1:
            links[node.name], axis_of[node.name] = followed, followed[0][1].axis
            jumps[node.name] = max(jumps[name] * link.jump for name, link in followed)

    def own_cells(name: str) -> Array:
        return np.arange(min(graph[name].shape[axis_of[name]], TRACED_OUTPUTS), dtype=float)

    # Backwards, the cells of each node that are needed; forwards, the first and last input cell under each.
    needed: dict[str, Array] = defaultdict(lambda: np.zeros(0))
    for name in reversed(links):
        needed[name] = np.union1d(needed[name], own_cells(name))
        for read, link in links[name]:
            cells = link.cells(needed[name][:, None])
            needed[read] = np.union1d(needed[read], cells[~np.isnan(cells)])
    first, last = {source.name: needed[source.name]}, {source.name: needed[source.name]}
    for name, node_links in links.items():
        first[name], last[name] = np.full(len(needed[name]), np.inf), np.full(len(needed[name]), -np.inf)
        for read, link in node_links:
            where = np.searchsorted(needed[read], link.cells(needed[name][:, None]))  # NaN falls past the end
            first[name] = np.minimum(first[name], np.append(first[read], np.inf)[where].min(1))
            last[name] = np.maximum(last[name], np.append(last[read], -np.inf)[where].max(1))
        own = np.searchsorted(needed[name], own_cells(name))
        results[name] = _summary(first[name][own], last[name][own], float(jumps[name]))
    return results


def _summary(first: Array, last: Array, jump: float) -> tuple[int, float, float]:
    (seeing,) = np.nonzero(first <= last)
    if not len(seeing):
        return 0, jump, 0.0
    lead = seeing[0]
    return int((last - first).max()) + 1, jump, float((first[lead] + last[lead]) / 2 - lead * jump)


def _spanning(axis: int, line: AxisMap, *shifts: int) -> _Link:
    """Each output reads from the cell under one shifted position to that under another."""
    ends = [replace(line, start=line.start + shift) for shift in shifts]
    return _Link(axis, line.jump, lambda i: np.hstack([end.cells(i) for end in ends]))


def _link(node: Node, place: int, source: Shape, axis: int) -> _Link | None:
    """None if each output mixes the whole of that axis of the node's `place`-th read, or the axis is lost."""
    op = node.op.pool if isinstance(node.op, MaxIndices) else node.op
    if op.sums_batch:
        return None
    if place >= len(node.inputs):
        return _Link(axis) if source[axis] == node.shape[axis] else None
    match op:
        case Conv() | ConvTranspose() | PixelShuffle() if axis == 1:
            return None
        case Columns() | Correlation() if axis == 1:
            return None
        case DeformedUnfold():
            return _Link(axis) if place > 0 else None
        case Correlation() if place > 0:
            return None
        case Conv() | Pool() | ConvTranspose() | MaxUnpool() | Columns() | Correlation() if axis > 1:
            window = op.window
            stride, at = window.stride[axis - 2], axis - 2
            taps = np.arange(window.kernel[at]) * window.dilation[at] - window.before[at]
            if isinstance(op, Conv | Pool | Unfold) or (isinstance(op, Correlation) and not op.transposed):
                return _Link(axis, Fraction(stride), lambda i: i * stride + taps)
            return _Link(
                axis,
                Fraction(1, stride),
                lambda i: np.where((i - taps) % stride, np.nan, (i - taps) / stride),
            )
        case Upsample(mode, _, maps) if axis > 1:
            m = maps[axis - 2]
            if mode == "nearest" or not isinstance(m, AxisMap) or m.keeps_cells:
                return _Link(axis, m.jump, m.cells)
            reach = RADII[mode] * m.width
            return _spanning(axis, m, -reach + m.divisor, reach - 1)
        case AdaptivePool(_, sizes) if axis > 1:
            m = AxisMap(source[axis], 0, sizes[axis - 2], sizes[axis - 2])
            return _spanning(axis, m, 0, m.step - 1)
        case GridSample() if axis > 1 or place > 0:
            return _Link(axis + 1) if place > 0 and axis < len(source) - 1 else None
        case PixelShuffle(factor):
            return _Link(axis, Fraction(1, factor), lambda i: i // factor)
        case Repeat(counts, interleaved=True):
            return _Link(axis, Fraction(1, counts[axis]), lambda i: i // counts[axis])
        case Pad(padding):
            return _Link(axis, cells=lambda i: i - padding[axis][0])
        case Slice(sliced, start, _, step) if sliced == axis:
            return _Link(axis, Fraction(step), lambda i: start + i * step)
        case Transpose(axes):
            return _Link(axes.index(axis))
        case Reshape(shape):
            kept = (
                a
                for a in range(1, len(shape))
                if (prod(shape[:a]), shape[a]) == (prod(source[:axis]), source[axis])
            )
            return next(map(_Link, kept), None)
        case Reduction(axes) if axis in axes:
            return None
        case Collapse(axes, keepdim=False):
            return _Link(axis - sum(reduced < axis for reduced in axes))
        case Linear() if axis == len(source) - 1:
            return None
        case Matmul() if axis == len(source) - 1 - place:
            return None
        case Attention() if (
            axis >= len(source) - 2 and (place, axis - len(source)) not in _OWN_AXES_OF_ATTENTION
        ):
            return None
        case Concat(joined) if joined == axis:
            return None
        case Gather(axes) if axis in axes and place == 0:
            return None
        case Scatter(axes) if axis in axes and place > 0:
            return None
        case Argsort(along) if along == axis:
            return None
        case YoloDecode() | Nms() | NmsIndices():
            return None
    return _Link(axis) if source[axis] == node.shape[axis] else None
