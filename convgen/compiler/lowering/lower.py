"""The walk over a graph that gives its program and its device code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from convgen.compiler.lowering.buffers import Buffers
from convgen.compiler.lowering.choice import Choice, Chooser, choose
from convgen.compiler.lowering.eight_bits import rewritten_for, why_in_floats
from convgen.compiler.lowering.grouping import Grouper
from convgen.compiler.lowering.piece import Piece
from convgen.compiler.lowering.placement import before_view, place
from convgen.compiler.lowering.pricing import Fusing
from convgen.compiler.lowering.rules import without_implied_rules
from convgen.compiler.lowering.source import Kernels
from convgen.compiler.passes.pipeline import ALL_PASSES, Pass
from convgen.emit.text import HOST_GUARD, cuda_text
from convgen.errors import SpecError
from convgen.frontends.spec.build import Spec
from convgen.ir.graph import Graph, Node
from convgen.ir.open_extents import with_extents
from convgen.ir.reductions import Moments
from convgen.ir.shapes import extent
from convgen.ir.size import Size
from convgen.ir.views import View
from convgen.kernels.core.family import Parameter, Plan
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Argument, Divisor, Group, Launch, Program, Region, TensorMap
from convgen.program.target import Target

T = TypeVar("T")


@dataclass(frozen=True)
class Compilation:
    """A spec, and all that the compiler made of it."""

    spec: Spec
    pieces: tuple[Piece, ...]  # the graph after the passes, group by group
    program: Program
    source: str  # the kernels, and then their C launcher

    @property
    def tasks(self) -> list[Task[Any]]:
        return [piece.task for piece in self.pieces]

    def task_of(self, group: Group) -> Task[Any] | None:
        """None in a folder from another version of convgen, if that one fused the layers differently."""
        alike = (p for p in self.pieces if p.name == group.name and p.layers == group.layers)
        return next((piece.task for piece in alike), None)

    @property
    def device_code(self) -> str:
        return self.source.partition(HOST_GUARD)[0]


def lower(
    spec: Spec,
    target: Target,
    chooser: Chooser = choose,
    passes: tuple[Pass, ...] = ALL_PASSES,
    fusing: Fusing = "cheapest",
) -> Compilation:
    graph = rewritten_for(target, spec.graph, passes)
    lowering = _Lowering(graph, target, chooser, [node.name for node in graph.inputs], graph.outputs)
    pieces = Grouper(graph, lowering.tensors, target).pieces(chooser, fusing)
    program, device_code = lowering.result(pieces)
    return Compilation(spec, pieces, program, cuda_text(program, device_code))


def pieces_of(
    graph: Graph, target: Target, program: Program | None = None, fusing: Fusing = "cheapest"
) -> tuple[Piece, ...]:
    """With no text written. A `program` that was made from this graph says how its nodes are grouped."""
    rewritten = rewritten_for(target, graph, ALL_PASSES)
    grouper = Grouper(rewritten, place(rewritten), target)
    if program:
        return grouper.ending_at({group.name for group in program.groups})
    return grouper.pieces(choose, fusing)


def fusions_in(compilation: Compilation) -> Iterator[Piece]:
    """Those that it made, and those that it passed over."""
    for piece in compilation.pieces[:1]:
        yield from Grouper(piece.graph, place(piece.graph), piece.task.target).fusions()


def lower_piece(piece: Piece, choice: Choice) -> tuple[Program, str]:
    """A program of one group, with the whole buffers that it touches as its edges, and its text."""
    return _lowering_of(piece, lambda _: choice).result([piece])


def lower_apart(piece: Piece, chooser: Chooser) -> tuple[Program, str]:
    """The same, with a group for each of its nodes."""
    return _lowering_of(piece, chooser).result(piece.parts or [piece])


def _lowering_of(piece: Piece, chooser: Chooser) -> "_Lowering":
    task = piece.task
    read = [tensor.storage for tensor in task.tensors[: -len(task.writes)]]
    inputs = [storage for storage in read if isinstance(storage, str)]
    outputs = {n.name: str(t.storage) for n, t in zip(piece.stored, task.writes.values(), strict=True)}
    # Under one name for every net, so that nets share their compiled trials and their verdicts.
    return _Lowering(replace(piece.graph, name="trial"), task.target, chooser, inputs, outputs)


class _Lowering:
    def __init__(
        self, graph: Graph, target: Target, chooser: Chooser, inputs: list[str], outputs: Mapping[str, str]
    ) -> None:
        self.graph, self.target, self.chooser = graph, target, chooser
        self.inputs, self.outputs = inputs, outputs
        self.tensors = place(graph)
        self.buffers = Buffers(graph, self.tensors, inputs, (graph.owner(n).name for n in outputs.values()))
        self.kernels = Kernels(graph.name)
        self.launch_count = 0

    def result(self, pieces: Sequence[Piece]) -> tuple[Program, str]:
        graph = self.graph
        groups = tuple(self._group(index, piece) for index, piece in enumerate(pieces))
        buffers, slots_end = self.buffers.lay_out()
        program = Program(
            name=graph.name,
            arch=self.target.name,
            layout=graph.layout,
            batch=graph.batch,
            fixed_batch=graph.fixed_batch,
            batches=graph.batches,
            max_batch=self.buffers.max_batch(),
            inputs={name: self._region(self.tensors[name]) for name in self.inputs},
            outputs={name: self._region(self.tensors[node]) for name, node in self.outputs.items()},
            buffers=buffers,
            weights=self.buffers.weights(),
            groups=groups,
            sizes=without_implied_rules(graph.sizes).with_rules(self.buffers.rules()),
            slots_end=slots_end,
        )
        return program, self.kernels.device_code(program, self.target)

    def _group(self, index: int, piece: Piece) -> Group:
        self.buffers.group, task, (*others, node) = index, piece.task, piece.stored
        try:
            choice = self.chooser(task)
        except SpecError as error:
            raise SpecError(f"layer {(*piece.layers, node.name)[0]!r}: {error}") from None
        holds, result = self._original(node, self.tensors[node.name])
        also = (self._original(each, self.tensors[each.name]) for each in others)
        notes = dict.fromkeys(
            filter(None, (why_in_floats(self.graph, each, self.target) for each in piece.nodes))
        )
        return Group(
            name=node.name,
            layers=piece.layers,
            holds=holds,
            gives_moments=isinstance(node.op, Moments),
            rewrites_weights=any(each.rewrites_weights for each in piece.nodes),
            family=choice.family.name,
            schedule=asdict(choice.schedule),
            reason="; ".join([choice.reason, *notes]),
            launches=tuple(map(self._launch, choice.family.plan(task, choice.schedule))),
            result=self._region(result),
            also={name: self._region(tensor) for name, tensor in also},
        )

    def _original(self, node: Node, tensor: Tensor) -> tuple[str, Tensor]:
        """The spec's node whose value it has, and its tensor with that node's axes. Passes add views too."""
        if isinstance(node.op, Moments):
            return self._norm_of(node), tensor
        if node.layers:
            return node.name, tensor
        source = self.graph[node.inputs[0]]
        if isinstance(node.op, View):
            tensor = before_view(node.op, source.shape, tensor)
        return self._original(source, tensor)

    def _norm_of(self, moments: Node) -> str:
        scale, _ = self.graph.flow.successors(moments.name)
        (applied,) = self.graph.flow.successors(scale)
        return self.graph[applied].layers[0]

    def _launch(self, plan: Plan) -> Launch:
        assert plan.shared_bytes <= self.target.shared_bytes, (
            f"{plan.template} does not fit {self.target.name}"
        )
        samples = plan.task.samples
        kernel, sizes = self.kernels.add(plan)
        parameters = (*plan.reads.values(), *plan.writes.values(), *sizes, samples)
        arguments = tuple(self._argument(parameter, samples(batch=1)) for parameter in parameters)
        # The first launch follows the caller's work, which may be what writes our weights.
        overlaps = self.target.features.dependent_launch and self.launch_count > 0
        self.launch_count += 1
        return Launch(kernel, plan.blocks.expanded, plan.threads, plan.shared_bytes, arguments, overlaps)

    def _argument(self, parameter: Parameter | Divisor, samples: int) -> Argument:
        if isinstance(parameter, Size):
            return parameter.expanded
        if isinstance(parameter, Divisor):
            return Divisor(parameter.divisor.expanded)
        if isinstance(parameter, TensorMap):
            mapped: TensorMap[Any] = parameter
            in_net = _in_net_sizes(replace(mapped, base=self.buffers.pointer(parameter.base, samples)))
            return replace(in_net, sizes=tuple(Size.of(size).expanded for size in mapped.sizes))
        return _in_net_sizes(self.buffers.pointer(parameter, samples))

    def _region(self, tensor: Tensor) -> Region:
        start, batched = self.buffers.pointer(tensor), tensor.storage not in self.graph.unbatched
        return _in_net_sizes(Region(start, tensor.shape, tensor.strides, tensor.dtype, batched))


def _in_net_sizes(record: T) -> T:
    """A program holds no aliases."""
    return with_extents(record, lambda size: extent(size.expanded))
