"""The walk over a graph that gives its program and its device code."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from convgen.compiler.lowering.aliases import with_aliases, with_local_names
from convgen.compiler.lowering.buffers import Buffers
from convgen.compiler.lowering.choice import Choice, Chooser, choose
from convgen.compiler.lowering.placement import place
from convgen.compiler.lowering.rules import without_implied_rules
from convgen.compiler.lowering.source import Kernels
from convgen.compiler.lowering.tasks import task_of
from convgen.compiler.passes.pipeline import Pass, all_passes, run_passes
from convgen.emit.text import HOST_GUARD, cuda_text
from convgen.errors import SpecError
from convgen.frontends.spec.build import Spec
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Input
from convgen.ir.open_extents import with_extents
from convgen.ir.shapes import extent
from convgen.ir.size import Size
from convgen.ir.views import Concat, View
from convgen.kernels.core.family import Parameter, Plan
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Argument, Divisor, Group, Launch, Program, Region, TensorMap
from convgen.program.target import Target

T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    """One group of a net, which can be lowered alone, so that schedules can be tried on it."""

    graph: Graph  # after the passes
    name: str
    task: Task[Any]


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
        alike = (p for p in self.pieces if p.name == group.name and p.graph[p.name].layers == group.layers)
        return next((piece.task for piece in alike), None)

    @property
    def device_code(self) -> str:
        return self.source.partition(HOST_GUARD)[0]


def lower(
    spec: Spec, target: Target, chooser: Chooser = choose, passes: tuple[Pass, ...] | None = None
) -> Compilation:
    graph = with_aliases(run_passes(spec.graph, all_passes(target) if passes is None else passes))
    lowering = _Lowering(graph, target, chooser, [node.name for node in graph.inputs], graph.outputs)
    pieces = _pieces(graph, lowering.tensors, target)
    program, device_code = lowering.result(pieces)
    return Compilation(spec, pieces, program, cuda_text(program, device_code))


def pieces_of(graph: Graph, target: Target) -> tuple[Piece, ...]:
    """The passes alone, with no schedule chosen and no text written."""
    rewritten = with_aliases(run_passes(graph, all_passes(target)))
    return _pieces(rewritten, place(rewritten), target)


def lower_piece(piece: Piece, choice: Choice) -> tuple[Program, str]:
    """A program of one group, whose inputs and output are the whole buffers that it touches, and its text."""
    task = piece.task
    read = [tensor.storage for tensor in (*task.inputs, *task.operands.values())]
    inputs = [storage for storage in read if isinstance(storage, str)]
    outputs = {piece.name: str(task.output.storage)}
    # Under one name for every net, so that nets share their compiled trials and their verdicts.
    graph = replace(piece.graph, name="trial")
    return _Lowering(graph, task.target, lambda _: choice, inputs, outputs).result([piece])


def _pieces(graph: Graph, tensors: dict[str, Tensor], target: Target) -> tuple[Piece, ...]:
    computed = (node for node in graph if not isinstance(node.op, Input | Constant | View | Concat))
    tasks = {node.name: task_of(graph, node, tensors, target) for node in computed}
    return tuple(Piece(graph, name, with_local_names(t) if graph.sizes else t) for name, t in tasks.items())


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
        groups = tuple(self._group(index, graph[p.name], p.task) for index, p in enumerate(pieces))
        buffers, slots_end = self.buffers.lay_out()
        program = Program(
            name=graph.name,
            arch=self.target.name,
            layout=graph.layout,
            batch=graph.batch,
            fixed_batch=graph.fixed_batch,
            batches=graph.batches,
            max_batch=self.buffers.max_batch(),
            inputs={name: self._region(name) for name in self.inputs},
            outputs={name: self._region(node) for name, node in self.outputs.items()},
            buffers=buffers,
            weights=self.buffers.weights(),
            groups=groups,
            sizes=without_implied_rules(graph.sizes).with_rules(self.buffers.rules()),
            slots_end=slots_end,
        )
        return program, self.kernels.device_code(program, self.target)

    def _group(self, index: int, node: Node, task: Task[Any]) -> Group:
        self.buffers.group = index
        try:
            choice = self.chooser(task)
        except SpecError as error:
            raise SpecError(f"layer {(*node.layers, node.name)[0]!r}: {error}") from None
        return Group(
            name=node.name,
            layers=node.layers,
            holds=self._original(node).name,
            rewrites_weights=node.rewrites_weights,
            family=choice.family.name,
            schedule=asdict(choice.schedule),
            reason=choice.reason,
            launches=tuple(map(self._launch, choice.family.plan(task, choice.schedule))),
            result=self._region(node.name),
        )

    def _original(self, node: Node) -> Node:
        return node if node.layers else self._original(self.graph[node.inputs[0]])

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

    def _region(self, node: str) -> Region:
        tensor = self.tensors[node]
        return _in_net_sizes(Region(self.buffers.pointer(tensor), tensor.shape, tensor.strides, tensor.dtype))


def _in_net_sizes(record: T) -> T:
    """A program holds no aliases."""
    return with_extents(record, lambda size: extent(size.expanded))
