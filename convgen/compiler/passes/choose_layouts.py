"""Give each node its order in memory, and add a copy wherever a reader needs another.

Convolutions work channels-last, and other nodes follow their input. So a net converts only at its edges,
and before a reshape.
"""

from dataclasses import replace

from convgen.ir.conv import Conv, ConvTranspose, Linear
from convgen.ir.expr import Operand
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.shapes import FEW_CHANNELS, Layout, Order, same_memory
from convgen.ir.views import Reshape, Slice, Transpose, View


def choose_layouts(graph: Graph) -> Graph:
    return _Layouts(graph).result()


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: dict[str, Node] = {}
        self.copies: dict[tuple[str, Order], str] = {}

    def result(self) -> Graph:
        for node in self.graph:
            placed = self._place(node)
            self.nodes[node.name] = placed
        outputs = {name: self._deliver(self.nodes[node]) for name, node in self.graph.outputs.items()}
        return replace(self.graph, nodes=self.nodes, outputs=outputs)

    def _place(self, node: Node) -> Node:
        row_major = Layout.CHANNELS_FIRST.order(len(node.shape))
        match node.op:
            case Input():
                return replace(node, order=self._edge_order(node))
            case Constant():
                return replace(node, order=row_major)
        source = self.nodes[node.inputs[0]]
        match node.op:
            case Reshape():
                flat = self._in_order(source, Layout.CHANNELS_FIRST.order(len(source.shape)), dense=True)
                return replace(node, inputs=(flat,), order=row_major)
            case Transpose(axes):
                return replace(node, order=tuple(axes.index(axis) for axis in source.order))
            case Slice():
                return replace(node, order=source.order)
        reads, writes = self._orders(node, source)
        inputs = (self._in_order(source, reads), *node.inputs[1:])
        whole = [self.nodes[name] for name in node.operands if self.nodes[name].shape == node.shape]
        epilogue = node.epilogue.substitute(
            {Operand(n.name): Operand(self._in_order(n, writes)) for n in whole}
        )
        return replace(node, inputs=inputs, epilogue=epilogue, order=writes)

    def _orders(self, node: Node, source: Node) -> tuple[Order, Order]:
        """The orders in which a node best reads its first input and writes its result."""
        op, rank = node.op, len(node.shape)
        row_major, channels_last = Layout.CHANNELS_FIRST.order(rank), Layout.CHANNELS_LAST.order(rank)
        if isinstance(op, Linear):
            return row_major, row_major
        if isinstance(op, Elementwise) and source.dtype.numpy != node.dtype.numpy:
            return source.order, self._wanted_order(node) or source.order
        if not op.mixes_channels:
            return source.order, source.order if len(source.shape) == rank else row_major

        is_output = node.name in self.graph.outputs.values()
        edge_or_last = self._edge_order(node) if is_output else channels_last
        if isinstance(op, Conv | ConvTranspose) and op.algorithm == "direct":
            return source.order, edge_or_last
        if isinstance(op, Conv) and op.depthwise and rank == 3:
            return source.order, source.order
        return (
            source.order if source.shape[1] <= FEW_CHANNELS else channels_last,
            edge_or_last if node.shape[1] <= FEW_CHANNELS else channels_last,
        )

    def _wanted_order(self, node: Node) -> Order | None:
        """That in which its readers want it. A change of type at a net's edge so makes the copy needless."""
        if node.name in self.graph.outputs.values():
            return self._edge_order(node)
        readers = [self.graph[name] for name in self.graph.flow.successors(node.name)]
        placed = replace(node, order=self.nodes[node.inputs[0]].order)
        wanted = {self._orders(reader, placed)[0] for reader in readers if reader.op.mixes_channels}
        return wanted.pop() if len(wanted) == 1 else None

    def _deliver(self, node: Node) -> str:
        """The node that the caller's array can stand for."""
        if isinstance(node.op, Input | Constant | View):
            return self._copy(node, self._edge_order(node))
        return self._in_order(node, self._edge_order(node))

    def _in_order(self, node: Node, order: Order, dense: bool = False) -> str:
        if same_memory(node.shape, node.order, order) and not (dense and self._has_gaps(node)):
            return node.name
        return self._copy(node, order)

    def _copy(self, node: Node, order: Order) -> str:
        if (node.name, order) not in self.copies:
            name = fresh_name(f"{node.name}:copy", self.nodes, self.graph.nodes)
            self.nodes[name] = node.copy(name, order)
            self.copies[node.name, order] = name
        return self.copies[node.name, order]

    def _has_gaps(self, node: Node) -> bool:
        while isinstance(node.op, Transpose):
            node = self.nodes[node.inputs[0]]
        return isinstance(node.op, Slice | Constant)

    def _edge_order(self, node: Node) -> Order:
        return self.graph.layout.order(len(node.shape))
