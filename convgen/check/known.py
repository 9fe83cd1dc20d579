"""The values that a device holds, and what the oracle expects of a layer from them."""

from collections.abc import Container, Iterable

import numpy as np

from convgen import oracle
from convgen.checkpoint import Checkpoint
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph, Node
from convgen.ir.views import Concat, View


def ancestry(graph: Graph, names: Iterable[str], ends: Container[str]) -> list[Node]:
    """Nodes and those that they are computed from, back to `ends` and with them, in the graph's order."""
    found = set(pending := list(names))
    while pending:
        if (reader := pending.pop()) not in ends:
            pending += (fresh := set(graph[reader].reads) - found)
            found |= fresh
    return [graph[each] for each in sorted(found, key=graph.positions.__getitem__)]


class Known:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        """`graph` is the spec's own, before any pass."""
        self.graph, self.checkpoint = graph, checkpoint
        self.values: dict[str, Array] = {}

    def learn(self, name: str, value: Array) -> None:
        if name not in self.values:
            # In NumPy's own order, a slice costs only what it takes.
            self.values[name] = np.ascontiguousarray(self.graph[name].dtype.store(value))

    def branch(self, graph: Graph | None = None) -> "Known":
        """What this one knows so far. What either learns later stays its own."""
        branch = Known(graph or self.graph, self.checkpoint)
        branch.values = dict(self.values)
        return branch

    def expect(self, name: str, rewrites_weights: bool = False, may_overflow: bool = True) -> oracle.Expected:
        self._learn_rearrangements(name)
        return oracle.expect(self.graph, name, self.values, self.checkpoint, rewrites_weights, may_overflow)

    def _learn_rearrangements(self, name: str) -> None:
        """Views and concats of known values are known too. Many layers may read one, so it is made once."""
        graph, exact = self.graph, set()
        for node in ancestry(graph, [name], self.values):
            if node.name in self.values:
                exact.add(node.name)
            elif isinstance(node.op, View | Concat) and exact.issuperset(node.inputs):
                exact.add(node.name)
                readers = [graph[reader].op for reader in graph.flow.successors(node.name)]
                if len(readers) != 1 or not isinstance(readers[0], Concat):  # else only the whole is kept
                    self.learn(node.name, oracle.rearranged(graph, node.name, self.values))
