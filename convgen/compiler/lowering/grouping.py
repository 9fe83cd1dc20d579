"""Which nodes share their launches.

Any run of nodes that follow one another may become one task, if a family takes that. Of all the ways to cut
the graph into such runs, the one that saves most wins, by its timing or else by its estimate.
So a new fusion needs a kernel, and no pass.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Literal, NamedTuple

from convgen.compiler.lowering.aliases import with_local_names
from convgen.compiler.lowering.choice import Choice, Chooser, families_fusing
from convgen.compiler.lowering.ranking import bid_of
from convgen.compiler.lowering.tasks import task_of
from convgen.compiler.passes.split_norms import joined
from convgen.errors import SpecError
from convgen.ir.conv import Linear
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.quantization import quantizes
from convgen.ir.reductions import GroupNorm, Moments
from convgen.ir.views import Concat, View
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.target import Target

LONGEST_RUN = 6
_A_TRIFLE_US = 1e-3
_NEARLY = 1.3  # how far an estimate may be off
# The tuner asks what is "nearly" cheapest too. Only tests and trials ask for the last two.
Fusing = Literal["cheapest", "nearly", "most", "none"]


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


class _Offer(NamedTuple):
    piece: Piece
    saved: float
    timed: bool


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
        offers = _offers(self.fusions(), chooser, fusing)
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


def _offers(fusions: Iterable[Piece], chooser: Chooser, fusing: Fusing) -> Mapping[str, list[_Offer]]:
    """By their last nodes. No estimate takes a node from a fusion that was found fastest."""
    offers = [offer for piece in fusions if (offer := _offer(piece, chooser, fusing))]
    won = {node.name for offer in offers if offer.timed for node in offer.piece.nodes}
    by_end = defaultdict(list)
    for offer in offers:
        piece = offer.piece
        if offer.timed or not piece.task.is_fused or won.isdisjoint(node.name for node in piece.nodes):
            by_end[piece.name].append(offer)
    return by_end


def _offer(piece: Piece, chooser: Chooser, fusing: Fusing) -> _Offer | None:
    try:
        choice = chooser(piece.task)
    except SpecError:  # no kernel takes it, or it was found faster apart
        return None
    if choice.timed:
        return _Offer(piece, max(choice.saved_us, _A_TRIFLE_US), timed=True)
    if _overrules_a_timing(piece, choice, chooser):
        return None
    apart = sum(_estimate_us(part, chooser) for part in piece.parts) * (_NEARLY if fusing == "nearly" else 1)
    saved = apart - bid_of(piece.task, choice.family, choice.schedule).us
    if isinstance(piece.task.op, GroupNorm):  # only a neighbour is worth splitting it for
        return _Offer(piece, max(0 if fusing == "most" else saved, _A_TRIFLE_US), timed=False)
    return _Offer(piece, len(piece.nodes) - 1 if fusing == "most" else saved, timed=False)


def _overrules_a_timing(piece: Piece, fused: Choice, chooser: Chooser) -> bool:
    """Whether it takes a layer from the family that was found fastest for it."""
    with suppress(SpecError):
        choices = (chooser(part.task) for part in piece.parts)
        return any(each.timed and each.family is not fused.family for each in choices)
    return False


def _estimate_us(piece: Piece, chooser: Chooser) -> float:
    """Infinite if no kernel takes it."""
    try:
        choice = chooser(piece.task)
    except SpecError:
        return inf
    return bid_of(piece.task, choice.family, choice.schedule).us
