"""Running a graph: node by node through each op's rule, then its epilogue."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from convgen.dtypes import Array, DType
from convgen.ir.epilogue import Activation
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Elementwise
from convgen.ir.views import Concat, View
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import half_step, largest, stored_error
from convgen.oracle.rule import Context, Result, rule
from convgen.oracle.steps import activate, combine


def evaluate(graph: Graph, inputs: Mapping[str, Array], checkpoint: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs in float64, or int32 for indices."""
    values = _walk(graph, graph.outputs.values(), inputs, checkpoint, bounded=False)
    return {name: np.array(values[node].value) for name, node in graph.outputs.items()}


def expect(
    graph: Graph,
    name: str,
    known: Mapping[str, Array],
    checkpoint: Mapping[str, Array],
    rewrites_weights: bool = False,
) -> Expected:
    """One node with its bound, from the nearest nodes whose values are known exactly."""
    return _walk(graph, [name], known, checkpoint, bounded=True, rewrites_weights=rewrites_weights)[name]


def rearranged(graph: Graph, name: str, known: Mapping[str, Array]) -> Array:
    """A node that views and concats make from known values, in the type that those have."""
    return _walk(graph, [name], known, {}, bounded=False, widen=False)[name].value


def _walk(
    graph: Graph,
    wanted: Iterable[str],
    known: Mapping[str, Array],
    checkpoint: Mapping[str, Array],
    bounded: bool,
    rewrites_weights: bool = False,
    widen: bool = True,
) -> dict[str, Expected]:
    uses = Counter(wanted)
    pending = list(uses)
    while pending:
        name = pending.pop()
        for source in () if name in known else graph[name].reads:
            uses[source] += 1
            if uses[source] == 1:
                pending.append(source)

    batch = len(next(iter(known.values())))
    values: dict[str, Expected] = {}
    with np.errstate(all="ignore"):
        for node in (graph[name] for name in sorted(uses, key=graph.positions.__getitem__)):
            if node.name in known:
                value = known[node.name]
                values[node.name] = Expected.exactly(_widened(node, value) if widen else value)
                continue
            context = Context(graph, node, batch, checkpoint, rewrites_weights)
            result = _compute(context, values, _with_bound if bounded else _without_bound)
            values[node.name] = _stored(result, node) if bounded else result
            for source in node.reads:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
    return values


def _widened(node: Node, array: Array) -> Array:
    return np.asarray(array).astype(np.int32 if node.dtype is DType.INT32 else np.float64)


def _compute(
    context: Context, values: Mapping[str, Expected], settle: Callable[[Result], Expected]
) -> Expected:
    node = context.node
    x = settle(rule(node.op, context, *(values[name] for name in node.inputs)))
    for step in node.epilogue:
        if isinstance(step, Activation):
            x = settle(activate(step, x))
        else:
            other = values[step.operand] if isinstance(step.operand, str) else context.parameter(step.operand)
            x = settle(combine(step.operator, *((other, x) if step.swapped else (x, other))))
    return x


def _with_bound(result: Result) -> Expected:
    value, bound = result[0], result[1]()
    # An infinity must match, and one that leaves a finite result, as in 1 / inf, leaves an exact one.
    return Expected(value, np.where(np.isfinite(value) & ~np.isnan(bound), bound, 0.0))


def _without_bound(result: Result) -> Expected:
    return Expected.exactly(result[0])


def _stored(x: Expected, node: Node) -> Expected:
    """Allow for one rounding to the node's dtype."""
    if node.dtype is DType.INT32:
        return x
    if not node.epilogue and isinstance(node.op, View | Concat | Constant | Elementwise):
        return Expected(x.value, x.bound, largest(node.dtype))
    rounding = np.where(x.bound > 0, half_step(x.size, node.dtype), stored_error(x.value, node.dtype))
    return Expected(x.value, x.bound + rounding, largest(node.dtype))
