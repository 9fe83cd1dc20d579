"""Kernels against the oracle: each fused group, on the inputs that the device really gave it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from convgen import oracle
from convgen.checkpoint import Checkpoint
from convgen.dtypes import Array
from convgen.errors import KernelFault, SpecError
from convgen.ir.graph import Graph
from convgen.program import Group
from convgen.runtime.executor import Executor

# At the least, in float64: a value, its bound, the kernel's value and their difference.
_BYTES_AN_ELEMENT = 32


@dataclass(frozen=True)
class GroupReport:
    name: str
    layers: tuple[str, ...]
    family: str
    ok: bool
    error_over_bound: float | None  # the worst of any element; None if the kernel faulted
    detail: str


@dataclass(frozen=True)
class Report:
    device: str
    groups: tuple[GroupReport, ...]

    @property
    def first_failure(self) -> GroupReport | None:
        return next((group for group in self.groups if not group.ok), None)

    @property
    def ok(self) -> bool:
        return self.first_failure is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        where = "in the emulator" if self.device == "emulator" else f"on a GPU ({self.device})"
        if failure := self.first_failure:
            return f"FAILED {where}; the first group to go wrong is {failure.name!r}: {failure.detail}"
        return f"passed {where}: every element of every group agrees with the oracle"

    def __str__(self) -> str:
        lines = (f"{'ok' if g.ok else 'FAILED':6} {g.name} ({g.family}): {g.detail}" for g in self.groups)
        return "\n".join([*lines, self.verdict])


def require_memory(graph: Graph, batch: int) -> None:
    """The system would sooner kill the process than refuse it the memory."""
    first = 0 if graph.fixed_batch else 1
    largest = max(prod(node.shape[first:]) for node in graph) * (1 if graph.fixed_batch else batch)
    needed, present = _BYTES_AN_ELEMENT * largest, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise SpecError(
            f"the oracle would run out of host memory: it needs over {needed / 1e9:,.0f} GB of "
            f"{present / 1e9:,.0f}; check a smaller batch or input, with batch= or --batch"
        )


def seeded_inputs(graph: Graph, batch: int | None = None, seed: int = 0) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    shapes = {node.name: (batch or node.shape[0], *node.shape[1:]) for node in graph.inputs}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def check(
    graph: Graph,
    executor: Executor,
    checkpoint: Checkpoint,
    inputs: Mapping[str, Array],
    progress: Callable[[Group], None] = lambda group: None,
) -> Report:
    """`graph` is the spec's own, before any pass. Each chunk of a large batch is checked in turn."""
    program = executor.program
    batch = len(next(iter(inputs.values())))
    step = batch if program.fixed_batch else program.max_batch
    reports: list[GroupReport] = []
    for first in range(0, batch, step):
        part = inputs if step >= batch else {name: x[first : first + step] for name, x in inputs.items()}
        reports = _check_chunk(graph, executor, checkpoint, part, progress)
        if not all(report.ok for report in reports):
            break
    return Report(executor.device.name, tuple(reports))


def _check_chunk(
    graph: Graph,
    executor: Executor,
    checkpoint: Checkpoint,
    inputs: Mapping[str, Array],
    progress: Callable[[Group], None],
) -> list[GroupReport]:
    known = {name: graph.dtype.store(value) for name, value in inputs.items()}
    reports: list[GroupReport] = []

    def compare(group: Group, actual: Array) -> GroupReport:
        expected = oracle.expect(graph, group.holds, known, checkpoint, group.rewrites_weights)
        verdict = oracle.compare(actual, expected)
        return GroupReport(group.name, group.layers, group.family, verdict.ok, verdict.worst, str(verdict))

    def observe(group: Group, read: Callable[[], Array]) -> None:
        actual = read()
        reports.append(compare(group, actual))
        known.setdefault(group.holds, actual)
        progress(group)

    groups = executor.program.groups
    try:
        outputs = executor.run_host(inputs, observe)
    except KernelFault as fault:
        group = groups[min(len(reports), len(groups) - 1)]
        return [*reports, GroupReport(group.name, group.layers, group.family, False, None, str(fault))]

    # A concat has no kernel, and a later kernel could have overwritten a result that was right.
    for name, actual in outputs.items():
        verdict = oracle.compare(actual, oracle.expect(graph, graph.outputs[name], known, checkpoint, False))
        if not verdict.ok:
            reports.append(GroupReport(name, (name,), "output", False, verdict.worst, str(verdict)))
    return reports
