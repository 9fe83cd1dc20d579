"""All that `Net.check` does, in order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce

from convgen.check.overflow import agrees_and_fits, fits, overflowing_inputs
from convgen.check.probes import FEWEST_IN_A_ROUND, probes_of
from convgen.check.probing import failed_probes
from convgen.check.report import Progress, Report
from convgen.check.sizes import sizes_to_try
from convgen.check.values import probing_checkpoint, seeded_inputs
from convgen.check.whole_net import agrees, check, require_memory
from convgen.checkpoint import Checkpoint, pack_weights, seeded_checkpoint
from convgen.errors import SpecError
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph
from convgen.ir.named_sizes import Values
from convgen.program.records import Program
from convgen.runtime.executor import Executor


def examine(
    graph_at: Callable[[Values], Graph],
    program: Program,
    load: Callable[[Array], Executor],
    weights: Checkpoint | Array | None = None,
    inputs: Mapping[str, Array] | None = None,
    batch: int | None = None,
    progress: Progress = lambda group: None,
) -> Report:
    """`graph_at` gives the spec's graph in plain numbers. `load` puts the program and weights on a device.

    `progress` hears of each group twice at each size: those of the inputs, or else `sizes_to_try`.
    `weights` and `inputs` are the user's own, and a folder's weights are packed. What is missing is seeded.
    """
    if inputs:
        batch = len(next(iter(inputs.values())))
        tried = [program.sizes_in({name: array.shape for name, array in inputs.items()})]
    else:
        tried = sizes_to_try(program)
    if batch == 0:
        raise SpecError("a batch of 0 checks nothing; give at least one sample")
    sized = [(values, graph_at(values), program.at(values)) for values in tried]
    for _, graph, fixed in sized:
        samples = min(batch or 1, fixed.max_batch) if inputs else batch or graph.batch
        require_memory(graph, max(samples, min(FEWEST_IN_A_ROUND, fixed.max_batch)))
    reports = []
    for values, graph, fixed in sized:
        load_sized = partial(_load_at, load, values)
        report = _examine(_as_stored(graph, fixed), fixed, load_sized, weights, inputs, batch, progress)
        reports.append(report.at(values))
        if not report.ok:
            break
    return reduce(Report.followed_by, reports)


def _load_at(load: Callable[[Array], Executor], values: Values, packed: Array) -> Executor:
    return load(packed).at(values)


def _examine(
    graph: Graph,
    program: Program,
    load: Callable[[Array], Executor],
    weights: Checkpoint | Array | None,
    inputs: Mapping[str, Array] | None,
    batch: int | None,
    progress: Progress,
) -> Report:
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
    types = {group.holds: group.result.dtype for group in program.groups if group.result.dtype.is_half}
    return graph.with_nodes(replace(node, dtype=types.get(node.name, node.dtype)) for node in graph)
