"""Have the inputs of each concat written where it needs them. One that cannot be is copied there.

Values that lie side by side form a *block*, and a concat lays whole blocks end to end. So concats that
grow, nest or overlap share one buffer, and the slices of a value are joined where they already are.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod

from convgen.base import limits
from convgen.ir.graph import Graph, Home, Node, fresh_name
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Order, resized, same_memory
from convgen.ir.views import Concat, Slice


def place_concats(graph: Graph, in_place: bool = True) -> Graph:
    placer = _Placer(graph, in_place)
    for node in graph:
        placer.add(node)
    return graph.with_nodes(placer.nodes.values())


@dataclass(frozen=True)
class _Block:
    """What the values in one node's memory ask of the place that they move to."""

    gaps: frozenset[int]  # the axes on which they can have neighbours
    # A convolution's fast kernels need evenly spaced pixels, aligned to 16 bytes. A copy costs less.
    convolved: bool


@dataclass(frozen=True)
class _Stretch:
    """Some consecutive inputs of a concat, which lie side by side in one block."""

    block: str
    start: int
    end: int
    parts: tuple[str, ...]


class _Placer:
    def __init__(self, graph: Graph, in_place: bool) -> None:
        self.graph, self.in_place = graph, in_place
        self.nodes: dict[str, Node] = {}
        self.blocks: dict[str, _Block] = {}  # by the node that spans each
        self.copies: dict[str, str] = {}  # the latest of each value
        self.last_seen: dict[tuple[str, int], tuple[str, int]] = {}

    def add(self, node: Node) -> None:
        if isinstance(node.op, Concat):
            self._join(node, node.op.axis)
        else:
            self.nodes[node.name] = node

    def _join(self, concat: Node, axis: int) -> None:
        stretches: list[_Stretch] = []
        parts: list[str] = []
        while len(parts) < len(concat.inputs):
            name = concat.inputs[len(parts)]
            holders = self._holders(name) if self.in_place else []
            found = (self._stretch(holder, concat.inputs[len(parts) + 1 :], axis) for holder in holders)
            fitting = (each for each in found if self._fits(each, stretches, concat, axis))
            stretches.append(next(fitting, None) or self._copy(name, concat, len(parts), axis))
            parts += stretches[-1].parts
        self.nodes[concat.name] = whole = replace(concat, inputs=tuple(parts))

        names = [stretch.block for stretch in stretches]
        *starts, width = accumulate((self.nodes[name].shape[axis] for name in names), initial=0)
        blocks = [self._block(name) for name in (*names, concat.name)]
        if width != concat.shape[axis] or stretches[0].start != 0:
            name, shape = self._fresh(f"{concat.name}:whole"), resized(concat.shape, axis, width)
            self.nodes[concat.name] = replace(whole, home=Home(name, stretches[0].start))
            self.nodes[name] = whole = replace(whole, name=name, inputs=tuple(names), shape=shape, layers=())
        for name, start in zip(names, starts, strict=True):
            self.nodes[name] = replace(self.nodes[name], home=Home(whole.name, start))
        gaps = frozenset.intersection(*(block.gaps for block in blocks))
        # An axis of one cell may lie anywhere in each order, but not once it has neighbours.
        orders = {self.nodes[name].order for name in names}
        gaps = frozenset(a for a in gaps if all(_alike(whole, order, axis, a) for order in orders))
        self.blocks[whole.name] = _Block(gaps, any(block.convolved for block in blocks))

    def _stretch(self, first: str, following: tuple[str, ...], axis: int) -> _Stretch:
        block, start = self._locate(first, axis)
        parts, end = [first], start + self.nodes[first].shape[axis]
        for name in following:
            holders = self._holders(name)
            if not (part := next((h for h in holders if self._locate(h, axis) == (block, end)), None)):
                break
            parts.append(part)
            end += self.nodes[part].shape[axis]
        return _Stretch(block, start, end, tuple(parts))

    def _holders(self, name: str) -> list[str]:
        return [name, self.copies[name]] if name in self.copies else [name]

    def _locate(self, name: str, axis: int) -> tuple[str, int]:
        """The block that a value lies in, and where. A long chain of homes is walked once."""
        block, start = self.last_seen.get((name, axis), (name, 0))
        while True:
            node = self.nodes[block]
            if isinstance(node.op, Slice) and (node.op.axis, node.op.step) == (axis, 1):
                block, start = node.inputs[0], start + node.op.start
            elif node.home and self.nodes[node.home.concat].op == Concat(axis):
                block, start = node.home.concat, start + node.home.start
            else:
                self.last_seen[name, axis] = block, start
                return block, start

    def _fits(self, stretch: _Stretch, before: list[_Stretch], concat: Node, axis: int) -> bool:
        """Whether its block can come next. Only at the concat's ends may one reach past what is used."""
        node = self.nodes[stretch.block]
        if node.home or any(each.block == node.name for each in before):
            return False
        block, own = self._block(node.name), self._block(concat.name)
        if axis not in block.gaps or not _alike(concat, node.order, axis):
            return False
        is_last = sum(len(each.parts) for each in (*before, stretch)) == len(concat.inputs)
        lead, tail = stretch.start, node.shape[axis] - stretch.end
        if (lead != 0 and before) or (tail != 0 and not is_last):
            return False

        def aligned(cells: int) -> bool:
            return axis == 1 and cells % concat.dtype.lanes == 0

        if lead != 0 or tail != 0:
            if axis not in own.gaps or (own.convolved and not aligned(lead)):
                return False
            if (before or not is_last) and not self._may_overhang(lead + tail, concat, axis):
                return False
        start = sum(self.nodes[each.block].shape[axis] for each in before)
        has_pitch = axis in own.gaps or aligned(concat.shape[axis])  # with gaps, it is padded
        return not block.convolved or (aligned(start) and has_pitch)

    def _may_overhang(self, cells: int, concat: Node, axis: int) -> bool:
        """Else a chain of overlapping concats would keep all that it ever held, in one vast buffer."""
        shape = typical(concat.shape)
        elements = prod(shape if self.graph.fixed_batch else shape[1:])
        return typical(cells) <= shape[axis] and 3 * elements <= limits.LAUNCH_ELEMENTS

    def _block(self, name: str) -> _Block:
        if name not in self.blocks:
            graph, node = self.graph, self.graph[name]
            owner = graph.owner(name)
            # Through a view, neither a concat's parts nor a convolution's pixels would lie as they need to.
            stays = owner is not node and (isinstance(owner.op, Concat) or owner.op.mixes_channels)
            axes = range(0) if stays else range(1, len(node.shape))
            readers = graph.flow.successors(name) if isinstance(node.op, Concat) else ()
            self.blocks[name] = _Block(
                frozenset(axis for axis in axes if graph.allows_gap(node, axis)),
                any(graph[each].op.mixes_channels for each in (name, *readers)),
            )
        return self.blocks[name]

    def _copy(self, name: str, concat: Node, position: int, axis: int) -> _Stretch:
        copy = self.nodes[name].copy(self._fresh(f"{concat.name}:{position}"), concat.order)
        self.nodes[copy.name] = copy
        self.blocks[copy.name] = _Block(frozenset(range(1, len(copy.shape))), convolved=False)
        self.copies[name] = copy.name
        return _Stretch(copy.name, 0, copy.shape[axis], (copy.name,))

    def _fresh(self, wanted: str) -> str:
        return fresh_name(wanted, self.nodes, self.graph.nodes)


def _alike(concat: Node, order: Order, *long_axes: int) -> bool:
    shape = tuple(2 if axis in long_axes else size for axis, size in enumerate(concat.shape))
    return same_memory(shape, order, concat.order)
