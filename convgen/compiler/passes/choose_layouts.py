"""Give each node its order in memory, and add a copy wherever a reader needs another.

Convolutions work channels-last, and other nodes follow their input. So a net converts only at its edges,
and before a reshape that joins axes which do not lie together.
"""

from dataclasses import replace

from convgen.ir.conv import Conv, ConvTranspose, Linear
from convgen.ir.expr import Operand
from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.open_extents import typical
from convgen.ir.reductions import Collapse
from convgen.ir.shapes import FEW_CHANNELS, Layout, Order, Shape, most, same_memory, strides_of
from convgen.ir.sliding import Unfold
from convgen.ir.views import Concat, Reshape, Slice, Transpose, View


def choose_layouts(graph: Graph) -> Graph:
    return _Layouts(graph).result()


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: dict[str, Node] = {}
        self.copies: dict[tuple[str, Order], str] = {}
        self.view_strides: dict[str, Shape] = {}  # if no memory were padded or shared
        self.wanted: dict[str, Order | None] = {}  # by all of a node's readers that care
        for node in reversed(list(graph)):
            self.wanted[node.name] = self._wanted_order(node)

    def result(self) -> Graph:
        for node in self.graph:
            placed = self._place(node)
            self.nodes[node.name] = placed
        results = [self.nodes[name] for name in dict.fromkeys(self.graph.outputs.values())]
        delivered: dict[str, str] = {}
        for node in sorted(results, key=lambda node: isinstance(node.op, View)):
            delivered[node.name] = self._deliver(node, {self._whole(name) for name in delivered.values()})
        outputs = {name: delivered[node] for name, node in self.graph.outputs.items()}
        return replace(self.graph, nodes=self.nodes, outputs=outputs)

    def _place(self, node: Node) -> Node:
        match node.op:
            case Input():
                return replace(node, order=self._edge_order(node))
            case Constant():
                return replace(node, order=_row_major(node))
            case View():
                return self._view(node, node.op)
            case Concat(axis):
                return replace(node, order=self._concat_order(node, axis))
        source = self.nodes[node.inputs[0]]
        whole = [self.nodes[name] for name in node.operands if self.nodes[name].shape == node.shape]
        ordered = [self.nodes[name] for name in _ordered_inputs(node)]
        writes = self._write_order(node, source, whole)
        inputs = tuple(self._in_order(each, self._read_order(node, each) or source.order) for each in ordered)
        inputs += node.inputs[len(inputs) :]
        epilogue = node.epilogue.substitute(
            {Operand(n.name): Operand(self._in_order(n, writes)) for n in whole}
        )
        return replace(node, inputs=inputs, epilogue=epilogue, order=writes)

    def _view(self, node: Node, op: View) -> Node:
        source = self.nodes[node.inputs[0]]
        if not (op.order(source.shape, source.order) and op.suits(source.shape, self._strides(source))):
            # The copy may as well give the order that is needed next.
            channels_last = Layout.CHANNELS_LAST.order(len(node.shape))
            choices = (self.wanted[node.name], channels_last if source.order[1] != 1 else None)
            orders = (self._source_order(node, choice) for choice in choices if choice)
            usable = (order for order in orders if order and op.order(source.shape, order))
            source = self.nodes[self._copy(source, next(usable, _row_major(source)))]
        order = op.order(source.shape, source.order)
        assert order
        self.view_strides[node.name] = op.strides(source.shape, self._strides(source))
        return replace(node, inputs=(source.name,), order=order)

    def _concat_order(self, node: Node, axis: int) -> Order:
        """That for which the fewest cells are copied."""
        parts, wanted = [self.nodes[name] for name in node.inputs], self.wanted[node.name]
        movable = [part for part in parts if self._can_move(part)]

        def copied(order: Order) -> int:
            others = [part for part in movable if not same_memory(node.shape, part.order, order)]
            others += [node] if wanted and not same_memory(node.shape, wanted, order) else []
            return sum(typical(each.shape[axis]) for each in others)

        return min(dict.fromkeys([*(part.order for part in parts), wanted or parts[0].order]), key=copied)

    def _can_move(self, part: Node) -> bool:
        whole = self.nodes[self._whole(part.name)]
        return not isinstance(whole.op, Input | Constant) and (whole is part or not whole.op.mixes_channels)

    def _read_order(self, node: Node, source: Node) -> Order | None:
        """That in which a node needs one of its `_ordered_inputs`, if it cares."""
        if isinstance(node.op, Linear):
            return _row_major(source)
        if _follows_input(node) or most(source.shape[1]) <= FEW_CHANNELS:
            return None
        return Layout.CHANNELS_LAST.order(len(source.shape))

    def _write_order(self, node: Node, source: Node, operands: list[Node]) -> Order:
        op, rank = node.op, len(node.shape)
        if op.sums_batch:
            return self.wanted[node.name] or _row_major(node)
        if isinstance(op, Collapse) and len(source.shape) != rank:
            kept = [axis for axis in range(len(source.shape)) if axis not in op.axes]
            return tuple(kept.index(axis) for axis in source.order if axis in kept)
        if isinstance(op, Linear) or len(source.shape) != rank:
            return _row_major(node)
        if isinstance(op, Matmul | Attention):
            # It stores in any order. Heads that were cut from one tensor may well be joined as they lay.
            follows = source.order[-1] == rank - 1 or (isinstance(op, Attention) and not op.transposed)
            return self.wanted[node.name] or (source.order if follows else _row_major(node))
        # It changes the layout as cheaply as a copy does, but its operands would each need one.
        if isinstance(op, Elementwise) and (not operands or source.dtype.numpy != node.dtype.numpy):
            wanted = self.wanted[node.name] or source.order
            return source.order if same_memory(node.shape, source.order, wanted) else wanted
        if _follows_input(node) and not _is_direct(node):
            return source.order
        if node.name in self.graph.outputs.values() and (
            _is_direct(node) or most(node.shape[1]) <= FEW_CHANNELS
        ):
            return self._edge_order(node)
        return Layout.CHANNELS_LAST.order(rank)

    def _wanted_order(self, node: Node) -> Order | None:
        if node.name in self.graph.outputs.values():
            return self._edge_order(node)
        orders = set()
        for reader in map(self.graph.__getitem__, self.graph.flow.successors(node.name)):
            if isinstance(reader.op, View):
                orders.add((order := self.wanted[reader.name]) and self._source_order(reader, order))
            elif node.name in _ordered_inputs(reader):
                orders.add(self._read_order(reader, node))
        orders.discard(None)
        return orders.pop() if len(orders) == 1 else None

    def _source_order(self, view: Node, order: Order) -> Order | None:
        """That in which its source must lie, for a view to have `order`."""
        assert isinstance(view.op, View)
        inverse = view.op.inverse(self.graph[view.inputs[0]].shape)
        return inverse.order(view.shape, order) if inverse else order

    def _deliver(self, node: Node, taken: set[str]) -> str:
        """The node that the caller's array can stand for. `taken` have an array already."""
        order, whole = self._edge_order(node), self.nodes[self._whole(node.name)]
        if isinstance(whole.op, Input | Constant | Slice) or whole.name in taken:
            return self._copy(node, order)
        return self._in_order(node, order)

    def _whole(self, name: str) -> str:
        """The earliest node that has the same cells in the same memory."""
        while isinstance(self.nodes[name].op, Reshape | Transpose):
            name = self.nodes[name].inputs[0]
        return name

    def _in_order(self, node: Node, order: Order) -> str:
        return node.name if same_memory(node.shape, node.order, order) else self._copy(node, order)

    def _copy(self, node: Node, order: Order) -> str:
        if (node.name, order) not in self.copies:
            name = fresh_name(f"{node.name}:copy", self.nodes, self.graph.nodes)
            self.nodes[name] = node.copy(name, order)
            self.copies[node.name, order] = name
        return self.copies[node.name, order]

    def _strides(self, node: Node) -> Shape:
        dense = strides_of(node.shape, node.order)
        return (0, *dense[1:]) if isinstance(node.op, Constant) else self.view_strides.get(node.name, dense)

    def _edge_order(self, node: Node) -> Order:
        return self.graph.layout.order(len(node.shape))


def _ordered_inputs(node: Node) -> tuple[str, ...]:
    return node.inputs if isinstance(node.op, ConvWeightGrad) else node.inputs[:1]


def _row_major(node: Node) -> Order:
    return Layout.CHANNELS_FIRST.order(len(node.shape))


def _is_direct(node: Node) -> bool:
    return isinstance(node.op, Conv | ConvTranspose) and node.op.algorithm == "direct"


def _follows_input(node: Node) -> bool:
    """Whether it reads any layout well."""
    if isinstance(node.op, Unfold):
        return node.op.run == 1  # longer runs are for a product
    op = node.op
    is_depthwise = (
        op.depthwise
        if isinstance(op, Conv)
        else isinstance(op, ConvWeightGrad) and node.shape[:2] == (op.groups, 1)
    )
    return not op.mixes_channels or (is_depthwise and len(node.shape) == 3) or _is_direct(node)
