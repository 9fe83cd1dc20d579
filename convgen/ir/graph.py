"""Nodes and the graph that they form."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import networkx as nx

from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, Operand, X
from convgen.ir.named_sizes import NO_NAMES, NamedSizes
from convgen.ir.op import Constant, Elementwise, Input, Op
from convgen.ir.shapes import UNBOUNDED, Layout, Order, Range, Shape, resized, strides_of
from convgen.ir.views import View
from convgen.ir.weight import Weight


@dataclass(frozen=True)
class Home:
    """The concat in whose memory a value lies, and where on that one's axis."""

    concat: str
    start: int


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]  # ordered here, since a DiGraph merges the two edges of x + x
    shape: Shape
    dtype: DType
    epilogue: Expr = X
    layers: tuple[str, ...] = ()  # the nodes of the spec's graph that this one computes
    rewrites_weights: bool = False  # a pass did arithmetic on the op's weights
    order: Order = ()  # of its axes in memory, once layouts are chosen
    home: Home | None = None

    @property
    def operands(self) -> tuple[str, ...]:
        """The nodes that the epilogue reads."""
        return tuple(each.source for each in self.epilogue.leaves(Operand) if isinstance(each.source, str))

    @property
    def reads(self) -> tuple[str, ...]:
        return self.inputs + self.operands

    def weights(self) -> Iterator[Weight]:
        yield from self.op.weights()
        yield from (each.source for each in self.epilogue.leaves(Operand) if isinstance(each.source, Weight))

    def copy(self, name: str, order: Order) -> "Node":
        """A node that holds this one's value in memory of its own."""
        return Node(name, Elementwise(self.shape), (self.name,), self.shape, self.dtype, order=order)


@dataclass(frozen=True)
class Graph:
    name: str
    dtype: DType  # of the layers that name none
    layout: Layout  # of the inputs and outputs
    fixed_batch: bool  # then the first axis may differ from node to node
    nodes: Mapping[str, Node]  # in the order in which they run
    outputs: Mapping[str, str]  # the name that the caller sees, and its node
    unfolded: frozenset[str] = frozenset()  # layers on whose weights no pass may do arithmetic
    batches: Range = UNBOUNDED  # for which it means what its source does
    sizes: NamedSizes = NO_NAMES

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self if isinstance(node.op, Input)]

    @property
    def batch(self) -> int:
        return self.inputs[0].shape[0]

    @cached_property
    def unbatched(self) -> set[str]:
        """The sums over an open batch, and all that follows from them. Their shapes are final."""
        found = set[str]()
        for node in () if self.fixed_batch else self:
            if node.op.sums_batch or not found.isdisjoint(node.reads):
                found.add(node.name)
        return found

    def follows_batch(self, name: str) -> bool:
        """Whether the node's first axis is the batch of a call."""
        return not (self.fixed_batch or name in self.unbatched)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.nodes)}

    @cached_property
    def flow(self) -> "nx.DiGraph[str]":
        """An edge from each node to each that reads it."""
        flow: nx.DiGraph[str] = nx.DiGraph()
        flow.add_nodes_from(self.nodes)
        flow.add_edges_from((source, node.name) for node in self for source in node.reads)
        return flow

    @cached_property
    def uses(self) -> Counter[str]:
        """How often each node is read. Being an output counts."""
        return Counter([*(source for node in self for source in node.reads), *self.outputs.values()])

    @cached_property
    def stored_weights(self) -> dict[str, Weight]:
        """The tensors that a checkpoint must hold, by key."""
        return {s.key: s for node in self for weight in node.weights() for s in weight.sources()}

    @cached_property
    def delivered(self) -> set[str]:
        """The nodes whose memory is an array of the caller's."""
        return {self.owner(name).name for name in self.outputs.values()}

    def owner(self, name: str) -> Node:
        """The node whose memory a view reads. Any other node is its own."""
        while isinstance(self[name].op, View):
            name = self[name].inputs[0]
        return self[name]

    def allows_gap(self, node: Node, axis: int) -> bool:
        """Whether its memory may be longer on an axis than it is: padded, or a part of a concat's."""
        gapped = strides_of(resized(node.shape, axis, node.shape[axis] + 1), node.order)
        # A view can move only by taking along the value that it alone reads.
        owner, strides = node, gapped
        while isinstance(owner.op, View):
            source = self[owner.inputs[0]]
            inverse = owner.op.inverse(source.shape)
            if not (inverse and inverse.suits(owner.shape, strides)) or self.uses[source.name] > 1:
                return False
            owner, strides = source, inverse.strides(owner.shape, strides)
        if owner.name in self.delivered or isinstance(owner.op, Input | Constant):
            return False
        pending = [(node, gapped)]
        while pending:
            source, strides = pending.pop()
            for reader in map(self.__getitem__, self.flow.successors(source.name)):
                if isinstance(reader.op, View):
                    if not reader.op.suits(source.shape, strides):
                        return False
                    pending.append((reader, reader.op.strides(source.shape, strides)))
        return True

    def is_cast(self, node: Node) -> bool:
        """Whether all that it does is to change the type."""
        if not isinstance(node.op, Elementwise) or node.epilogue:
            return False
        source = self[node.inputs[0]]
        return source.shape == node.shape and source.dtype.numpy != node.dtype.numpy

    def rounds(self, node: Node) -> bool:
        """Whether it is a cast that may change a value."""
        return self.is_cast(node) and not node.dtype.holds(self[node.inputs[0]].dtype)

    def multiply_adds(self, node: Node) -> int:
        return node.op.multiply_adds(node.shape, *(self[name].shape for name in node.inputs))

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return replace(self, nodes={node.name: node for node in nodes})

    def __str__(self) -> str:
        return "\n".join(
            f"{node.name!r}: {node.shape} = {node.op} {node.inputs} {node.epilogue or ''}" for node in self
        )


def fresh_name(wanted: str, *taken: Container[str]) -> str:
    while any(wanted in names for names in taken):
        wanted += "'"
    return wanted
