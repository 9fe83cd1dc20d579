"""One run of a net: each fused group against the oracle, on the inputs that the device really gave it."""

import os
from collections.abc import Callable, Mapping
from math import prod

from convgen import oracle
from convgen.check.known import Known
from convgen.check.moments import as_a_layer
from convgen.check.report import GroupReport, Progress, Report
from convgen.checkpoint import Checkpoint
from convgen.errors import KernelFault, SpecError
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph, Node
from convgen.ir.matmul import Attention
from convgen.program.records import Group, Region
from convgen.runtime.executor import Executor

# The oracle's peak, in float64 values, bounds and steps on the way. tests/check/test_memory.py traces it.
_BYTES_AN_ELEMENT, _BYTES_A_SCORE = 112, 160

# Says how a group's result stands, from what the groups before it gave.
Judge = Callable[[Known, Group, Array], GroupReport]


def oracle_bytes(graph: Graph, batch: int) -> int:
    """For the largest layer. Unlike a kernel, the oracle holds all of an attention's scores."""

    def needed(node: Node) -> int:
        samples = batch if graph.follows_batch(node.name) else node.shape[0]
        own = _BYTES_AN_ELEMENT * prod(node.shape[1:])
        if isinstance(node.op, Attention):
            scores = node.op.scores_shape(*(graph[name].shape for name in node.inputs))
            own += _BYTES_A_SCORE * prod(scores[1:])
        return samples * own

    return max(map(needed, graph))


def require_memory(graph: Graph, batch: int) -> None:
    """The system would sooner kill the process than refuse it the memory."""
    needed, present = oracle_bytes(graph, batch), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise SpecError(
            f"the oracle would run out of host memory: it needs about {needed / 1e9:,.0f} GB of "
            f"{present / 1e9:,.0f}; check a smaller batch, or compile for a smaller input"
        )


def agrees(known: Known, group: Group, actual: Array) -> GroupReport:
    expected = known.expect(group.holds, group.rewrites_weights)
    return GroupReport.compared(group, oracle.compare(actual, expected))


def check(
    graph: Graph,
    executor: Executor,
    checkpoint: Checkpoint,
    inputs: Mapping[str, Array],
    progress: Progress = lambda group: None,
    judge: Judge = agrees,
) -> Report:
    """`graph` is the spec's own, before any pass. Each chunk of a large batch is checked in turn."""
    program = executor.program
    batch = len(next(iter(inputs.values())))
    step = batch if program.fixed_batch else program.max_batch
    reports: list[GroupReport] = []
    for first in range(0, batch, step):
        part = inputs if step >= batch else {name: x[first : first + step] for name, x in inputs.items()}
        reports = _check_chunk(Known(graph, checkpoint), executor, part, progress, judge)
        if not all(report.ok for report in reports):
            break
    return Report(executor.device.name, tuple(reports))


def _check_chunk(
    known: Known, executor: Executor, inputs: Mapping[str, Array], progress: Progress, judge: Judge
) -> list[GroupReport]:
    for name, value in inputs.items():
        known.learn(name, value)
    reports: list[GroupReport] = []

    waiting = list(executor.program.groups)

    def observe(group: Group, read: Callable[[Region], Array]) -> None:
        for each in group.results:
            basis, actual = as_a_layer(known, each, read(each.result))
            reports.append(judge(basis, each, actual))
            basis.learn(each.holds, actual)
        progress(waiting.pop(0))

    try:
        outputs = executor.run_host(inputs, observe)
    except KernelFault as fault:
        return [*reports, GroupReport.failed((waiting or executor.program.groups[-1:])[0], str(fault))]

    # A concat has no kernel, and a later kernel could have overwritten a result that was right.
    for name, actual in outputs.items():
        verdict = oracle.compare(actual, known.expect(known.graph.outputs[name]))
        if not verdict.ok:
            reports.append(GroupReport(name, (name,), "output", False, verdict.worst, str(verdict)))
    return reports
