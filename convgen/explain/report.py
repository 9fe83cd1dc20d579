"""The figures of each layer and each kernel. All are counted or estimated; nothing here is timed."""

import json
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from convgen.compiler.lowering.choice import offered
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.tuning import Tuning
from convgen.explain.receptive_field import Field, receptive_fields
from convgen.explain.tuning import TuningReport, tuning_report
from convgen.ir.graph import Graph, Node
from convgen.ir.named_sizes import NamedSize, NamedSizes
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, is_open
from convgen.ir.views import Concat, View
from convgen.kernels.core import cost, traffic
from convgen.kernels.core.task import Task
from convgen.nvrtc import Binary
from convgen.program.records import Group
from convgen.program.target import target_named


@dataclass(frozen=True)
class LayerReport:
    name: str
    op: str
    reads: tuple[str, ...]
    shape: Shape  # at the typical sizes, like every figure
    named_shape: tuple[int | str, ...]  # with a formula for each extent that a call decides
    parameters: int
    multiply_adds: int
    least_bytes: int  # if it ran alone: each input, weight and output once
    receptive_field: Field | None  # None where no axis of the layer follows the input's
    group: int | None  # None if it needs no kernel, or no output needs it


@dataclass(frozen=True)
class KernelReport:
    name: str
    blocks: int
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class GroupReport:
    name: str
    layers: tuple[str, ...]
    family: str
    schedule: dict[str, int]
    reason: str
    # None for a group that only another version of convgen makes, in a folder that it built.
    multiply_adds: int | None
    least_bytes: int | None
    floor_us: float | None  # on the target's typical card, by its data sheet
    tensor_bytes: int | None  # for each launch, every input, operand, weight, partial result and output once
    l2_bytes: int | None  # what its blocks ask of L2, every repeat included
    estimated_us: float | None  # by the cost model
    kernels: tuple[KernelReport, ...]


@dataclass(frozen=True)
class RuleReport:
    rule: str
    why: str


@dataclass(frozen=True)
class Explanation:
    name: str
    arch: str
    dtype: str
    batch: int
    fixed_batch: bool
    sizes: dict[str, dict[str, int]]  # as a spec's [sizes]; empty if none is named
    rules: tuple[RuleReport, ...]  # that a call must keep beside those promises
    parameters: int
    multiply_adds: int
    weights_bytes: int
    workspace_bytes: int
    # The sums of the groups', if all have them.
    tensor_bytes: int | None
    l2_bytes: int | None
    estimated_us: float | None
    layers: tuple[LayerReport, ...]
    groups: tuple[GroupReport, ...]
    tuning: TuningReport | None  # None if there is no file, or an empty one

    @property
    def setting(self) -> str:
        """The call that the figures are for."""
        sizes = "".join(f", {name} {size['typical']}" for name, size in self.sizes.items())
        return f"{'its fixed ' * self.fixed_batch}batch {self.batch}{sizes}"

    @property
    def demands(self) -> list[tuple[str, str]]:
        """Each size with its promises, and each rule with its reason."""
        promises = [
            (name, NamedSize(name, size["typical"], size["min"], size["max"], size["multiple_of"]).promises)
            for name, size in self.sizes.items()
        ]
        return promises + [(rule.rule, rule.why) for rule in self.rules]

    def as_dict(self) -> dict[str, Any]:
        """In JSON's own types, so that it equals what a reader of `explain --json` gets."""
        return dict(json.loads(json.dumps(asdict(self))))


def explain(compilation: Compilation, binary: Binary, tuning: Tuning) -> Explanation:
    named, program = compilation.spec.graph, compilation.program
    graph = named.with_nodes(map(typical, named)) if named.sizes else named
    fields = receptive_fields(graph)
    group_of = {layer: index for index, group in enumerate(program.groups) for layer in group.layers}
    layers = tuple(_layer(graph, node, fields[node.name], group_of.get(node.name)) for node in named)
    groups = tuple(_group(compilation, group, binary) for group in program.typical.groups)
    return Explanation(
        name=graph.name,
        arch=program.arch,
        dtype=graph.dtype,
        batch=program.batch,
        fixed_batch=program.fixed_batch,
        sizes=program.sizes.as_table(),
        rules=_rules(program.sizes),
        parameters=sum(weight.size for weight in graph.stored_weights.values()),
        multiply_adds=sum(layer.multiply_adds for layer in layers),
        weights_bytes=program.weights_bytes,
        workspace_bytes=program.typical.workspace_bytes(program.batch),
        tensor_bytes=_total([group.tensor_bytes for group in groups]),
        l2_bytes=_total([group.l2_bytes for group in groups]),
        estimated_us=_total([group.estimated_us for group in groups]),
        layers=layers,
        groups=groups,
        tuning=tuning_report(tuning, compilation),
    )


def _rules(sizes: NamedSizes) -> tuple[RuleReport, ...]:
    rules = [RuleReport(str(rule), rule.why) for rule in sizes.all_rules if not rule.limits_indices]
    limit = RuleReport("at most 2^30 elements in a sample's tensor, with its padding", "indices have 32 bits")
    return (*rules, limit) if len(rules) < len(sizes.all_rules) else tuple(rules)


def _layer(graph: Graph, named: Node, field: Field | None, group: int | None) -> LayerReport:
    """`graph` is at the typical sizes."""
    node = graph[named.name]
    parameters = sum({s.key: s.size for weight in node.weights() for s in weight.sources()}.values())
    tensors = (node, *(graph[name] for name in set(node.reads)))
    moved = parameters * node.dtype.bytes + sum(prod(each.shape) * each.dtype.bytes for each in tensors)
    steps = [call.function for call in node.epilogue.calls]
    is_only_steps = isinstance(node.op, Elementwise) and steps
    return LayerReport(
        name=node.name,
        op=", ".join(steps if is_only_steps else [str(named.op), *steps]),
        reads=node.reads,
        shape=node.shape,
        named_shape=tuple(str(size) if is_open(size) else size for size in named.shape),
        parameters=parameters,
        multiply_adds=graph.multiply_adds(node),
        least_bytes=0 if isinstance(node.op, Input | Constant | View | Concat) else moved,
        receptive_field=field,
        group=group,
    )


def _group(compilation: Compilation, group: Group, binary: Binary) -> GroupReport:
    program, task, kernels = compilation.program.typical, compilation.task_of(group), []
    for launch in group.launches:
        usage = binary.usage(launch.kernel)
        blocks = launch.grid(batch=program.launch_batch, sm_count=target_named(program.arch).sm_count)
        shared = launch.shared_bytes + usage.static_shared_bytes
        kernels.append(
            KernelReport(launch.kernel, blocks, launch.threads, usage.registers, usage.spill_bytes, shared)
        )
    tensor_bytes, l2_bytes, estimated_us = group_figures(task, group)
    return GroupReport(
        name=group.name,
        layers=group.layers,
        family=group.family,
        schedule=group.schedule,
        reason=group.reason,
        multiply_adds=task.typical.multiply_adds if task else None,
        least_bytes=traffic.least_bytes(task.typical) if task else None,
        floor_us=cost.floor_us(task.typical) if task else None,
        tensor_bytes=tensor_bytes,
        l2_bytes=l2_bytes,
        estimated_us=estimated_us,
        kernels=tuple(kernels),
    )


def group_figures(task: Task[Any] | None, group: Group) -> tuple[int, int, float] | tuple[None, None, None]:
    choice = task and offered(task, group.family, group.schedule)
    if not task or not choice:
        return None, None, None
    family, schedule = choice.family, choice.schedule
    launches = family.work(task.typical, schedule)
    return (
        sum(map(traffic.tensor_bytes, family.plan(task.typical, schedule))),
        sum(work.l2_bytes(task.target) for work in launches),
        cost.estimate_us(task.target, launches),
    )


def _total(figures: list[Any]) -> Any:
    return None if None in figures else sum(figures)


def short(count: float) -> str:
    """As in 1.81G."""
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return f"{count:g}"
