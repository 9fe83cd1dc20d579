"""A run of nodes, and the task that computes it."""

from dataclasses import dataclass
from typing import Any

from convgen.ir.graph import Graph, Node
from convgen.kernels.core.task import Task


@dataclass(frozen=True)
class Piece:
    """One group of a net, which can be lowered alone, so that schedules can be tried on it."""

    graph: Graph  # after the passes
    nodes: tuple[Node, ...]
    task: Task[Any]
    stored: tuple[Node, ...]  # the last of them, and any other that the rest of the net reads
    parts: tuple["Piece", ...] = ()  # if it has several nodes, each alone

    @property
    def name(self) -> str:
        return self.nodes[-1].name

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer for node in self.nodes for layer in node.layers)
