"""All that `Net.check` does, in order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from convgen.check.overflow import agrees_and_fits, fits, overflowing_inputs
from convgen.check.probes import probes_of
from convgen.check.probing import failed_probes
from convgen.check.report import Progress, Report
from convgen.check.values import probing_checkpoint, seeded_inputs
from convgen.check.whole_net import agrees, check
from convgen.checkpoint import Checkpoint, pack_weights, seeded_checkpoint
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph
from convgen.program.records import Program
from convgen.runtime.executor import Executor


def examine(
    graph: Graph,
    program: Program,
    load: Callable[[Array], Executor],
    weights: Checkpoint | Array | None = None,
    inputs: Mapping[str, Array] | None = None,
    batch: int | None = None,
    progress: Progress = lambda group: None,
) -> Report:
    """`load` puts the program on a device with packed weights. `progress` hears of each group twice.

    `weights` and `inputs` are the user's own, and a folder's weights are packed. What is missing is seeded.
    """
    graph = _as_stored(graph, program)
    checkpoint = (
        weights if isinstance(weights, Mapping) else seeded_checkpoint(graph.stored_weights, graph.dtype)
    )
    judge = agrees_and_fits if inputs and checkpoint is weights else agrees
    given = inputs or seeded_inputs(graph, batch)
    report = check(graph, load(pack_weights(program, checkpoint)), checkpoint, given, progress, judge)
    report = replace(report, groups=(*overflowing_inputs(graph, given), *report.groups))
    if report.ok:
        probes, probing = probes_of(graph, program), probing_checkpoint(graph)
        executor = load(pack_weights(program, probing))
        report = report.amended(failed_probes(probes, graph, executor, probing, progress))
    if report.ok and inputs and not (weights is None or isinstance(weights, Mapping)):
        own = check(graph, load(weights), checkpoint, inputs, judge=partial(fits, program, weights))
        report = report if own.ok else own
    return report


def _as_stored(graph: Graph, program: Program) -> Graph:
    """A folder from 0.1.0 stores in 16 bits what now stays float32 between elementwise steps."""
    types = {group.holds: group.result.dtype for group in program.groups if group.result.dtype.bytes == 2}
    return graph.with_nodes(replace(node, dtype=types.get(node.name, node.dtype)) for node in graph)
