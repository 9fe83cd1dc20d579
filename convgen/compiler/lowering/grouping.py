"""Which nodes share their launches.

Any run of nodes that follow one another may become one task, if a family takes that. Of all the ways to cut
the graph into such runs, the one that saves most wins, by its timing or else by its estimate.
So a new fusion needs a kernel, and no pass.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from convgen.compiler.lowering.aliases import with_local_names
from convgen.compiler.lowering.choice import Chooser, families_fusing
from convgen.compiler.lowering.piece import Piece
from convgen.compiler.lowering.pricing import Fusing, offers_for
from convgen.compiler.lowering.tasks import task_of
from convgen.compiler.passes.split_norms import joined
from convgen.ir.conv import Linear
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.quantization import quantizes
from convgen.ir.reductions import Moments
from convgen.ir.views import Concat, View
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.target import Target

LONGEST_RUN = 6


class Grouper:
    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor], target: Target) -> None:
        self._graph, self._tensors, self._target = graph, tensors, target
        self._all = list(graph)
        self._nodes = [node for node in graph if not isinstance(node.op, Input | Constant | View | Concat)]
        self._alone: dict[str, Piece] = {}

    def pieces(self, chooser: Chooser, fusing: Fusing = "cheapest") -> tuple[Piece, ...]:
        alone = [self.alone(node) for node in self._nodes]
        if fusing == "none":
            return tuple(alone)
        offers = offers_for(self.fusions(), chooser, fusing)
        # For the first so many nodes: what fusing saves at best, and the last piece of that cut.
        best: list[tuple[float, Piece | None]] = [(0, None)]
        for single in alone:
            fused = ((best[-len(piece.nodes)][0] + saved, piece) for piece, saved, _ in offers[single.name])
            best.append(max([(best[-1][0], single), *fused], key=lambda option: option[0]))
        chosen, end = [], len(alone)
        while last := best[end][1]:
            chosen.append(last)
            end -= len(last.nodes)
        return tuple(reversed(chosen))

    def ending_at(self, names: Container[str]) -> tuple[Piece, ...]:
        """The cut that was once chosen, by the last node of each group."""
        pieces, start = list[Piece](), 0
        for end, node in enumerate(self._nodes, 1):
            if node.name in names:
                fused = (piece for piece in self._fused_pieces(end) if len(piece.nodes) == end - start)
                pieces.append(next(fused, None) or self.alone(node))
                start = end
        return tuple(pieces)

    def alone(self, node: Node) -> Piece:
        if node.name not in self._alone:
            task = task_of(self._graph, node, self._tensors, self._target)
            self._alone[node.name] = self._piece([node], [node], task)
        return self._alone[node.name]

    def fusions(self) -> Iterator[Piece]:
        """Every run that a family might take."""
        return (piece for end in range(len(self._nodes)) for piece in self._fused_pieces(end + 1))

    def _fused_pieces(self, end: int) -> Iterator[Piece]:
        for start in range(end - 2, max(end - LONGEST_RUN, 0) - 1, -1):
            run = self._nodes[start:end]
            if len(run) == 2 and isinstance(run[0].op, Moments):
                norm = task_of(self._graph, joined(*run), self._tensors, self._target)
                yield self._piece(run, run[1:], norm)
            kinds = " ".join("conv" if isinstance(node.op, Linear) else node.op.kind for node in run)
            if families_fusing(kinds) and (piece := self._fused(run)):
                yield piece

    def _fused(self, run: Sequence[Node]) -> Piece | None:
        names = {node.name for node in run}
        if len({getattr(node.op, "algorithm", None) for node in run} - {None}) > 1:
            return None
        first, last = (self._graph.positions[node.name] for node in (run[0], run[-1]))
        if any(isinstance(node.op, Concat) for node in self._all[first:last]):
            return None  # a stage might read another's output through it
        stored = [node for node in run if node is run[-1] or self._is_read_outside(node.name, names)]
        stages: list[Task[Any]] = []
        before = None
        for node, following in zip(run, (*run[1:], None), strict=True):
            if following and node not in stored and self._can_be_prologue(node, following):
                before = node
                continue
            prefix = f"stage{len(stages) + 1}_" if stages else ""
            task = task_of(self._graph, node, self._tensors, self._target, prefix, before)
            stages.append(replace(task, stored=node in stored))
            before = None
        task = replace(stages[0], later=tuple(stages[1:]))
        # A stage may still see another's output in a way that is no link, as when it is broadcast.
        outputs = {node.name for node in run[:-1]}
        reads = sum(self._viewed(name) in outputs for node in run for name in node.reads)
        return self._piece(run, stored, task) if reads - (len(run) - len(stages)) == len(task.links) else None

    def _viewed(self, name: str) -> str:
        node = self._graph[name]
        return self._viewed(node.inputs[0]) if isinstance(node.op, View) else name

    def _piece(self, run: Sequence[Node], stored: Sequence[Node], task: Task[Any]) -> Piece:
        task = with_local_names(task) if self._graph.sizes else task
        parts = tuple(map(self.alone, run)) if len(run) > 1 else ()
        return Piece(self._graph, tuple(run), task, tuple(stored), parts)

    def _can_be_prologue(self, node: Node, reader: Node) -> bool:
        graph = self._graph
        if (
            not isinstance(node.op, Elementwise)
            or isinstance(reader.op, Elementwise)
            or (node.dtype.saturates and not (reader.op.in_eight_bits and quantizes(node)))
        ):
            return False
        is_own_input = reader.inputs[0] == node.name and graph.uses[node.name] == 1
        return is_own_input and graph[node.inputs[0]].shape == node.shape and bool(node.layers)

    def _is_read_outside(self, name: str, run: Container[str]) -> bool:
        graph = self._graph
        return name in graph.outputs.values() or any(
            self._is_read_outside(reader, run) if isinstance(graph[reader].op, View) else reader not in run
            for reader in graph.flow.successors(name)
        )
