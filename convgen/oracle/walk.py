"""Running a graph: node by node through each op's rule, then its epilogue."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from convgen.ir.conv import BatchNorm
from convgen.ir.doubles import DoubleMap
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph, Node
from convgen.ir.integers import IntegerMap
from convgen.ir.op import Constant, Elementwise
from convgen.ir.pooling import AvgPool
from convgen.ir.reductions import Mean
from convgen.ir.resampling import Pad, PixelShuffle, Repeat, Upsample
from convgen.ir.sliding import Unfold
from convgen.ir.views import Concat, View
from convgen.oracle.comparison import Expected
from convgen.oracle.expressions import apply
from convgen.oracle.integers import as_float, as_integer
from convgen.oracle.quantization import as_float8, off_center_error
from convgen.oracle.rounding import half_step, largest, stored_error
from convgen.oracle.rule import Context, rule
from convgen.oracle.specials import all_together, settled, turnouts


def evaluate(graph: Graph, inputs: Mapping[str, Array], checkpoint: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs in float64, but integers in their own type."""
    values = _walk(graph, graph.outputs.values(), inputs, checkpoint, bounded=False)
    return {name: np.array(values[node].value) for name, node in graph.outputs.items()}


def expect(
    graph: Graph,
    name: str,
    known: Mapping[str, Array],
    checkpoint: Mapping[str, Array],
    rewrites_weights: bool = False,
    may_overflow: bool = True,
) -> Expected:
    """One node with its bound, from the nearest nodes whose values are known exactly.

    Unless `may_overflow`, it does not allow for what an overflow on the way to the node would do to it.
    """
    return _walk(graph, [name], known, checkpoint, True, rewrites_weights, may_overflow)[name]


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
    may_overflow: bool = True,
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

    batch = next((len(value) for name, value in known.items() if name not in graph.unbatched), 1)
    values: dict[str, Expected] = {}
    with np.errstate(all="ignore"):
        for node in (graph[name] for name in sorted(uses, key=graph.positions.__getitem__)):
            if node.name in known:
                value = known[node.name]
                values[node.name] = Expected.exactly(_widened(node, value) if widen else value)
                continue
            context = Context(graph, node, batch, checkpoint, rewrites_weights, may_overflow)
            result = _compute(context, values, bounded)
            values[node.name] = _stored(result, node, graph) if bounded else _cast(result, node, graph)
            for source in node.reads:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
    return values


def _widened(node: Node, array: Array) -> Array:
    return np.asarray(array).astype(node.dtype.numpy if node.dtype.is_integer else np.float64)


def _compute(context: Context, values: Mapping[str, Expected], bounded: bool) -> Expected:
    node, stored = context.node, values
    if not (_on_integers(context.graph, node) or isinstance(node.op, DoubleMap)):
        values = {name: as_float(values[name]) for name in node.reads}
    run = partial(rule, node.op, context)
    inputs = [(stored if node.op.reads_integers else values)[name] for name in node.inputs]
    x = settled(run, inputs, _other_inputs(context, inputs)) if bounded else Expected.exactly(run(*inputs)[0])
    if bounded and isinstance(node.op, Mean | AvgPool):
        x = replace(x, bound=x.bound + off_center_error(context))
    return apply(node.epilogue, x, context, values, bounded)


def _other_inputs(context: Context, inputs: Sequence[Expected]) -> Iterator[Sequence[Expected]]:
    """An op that can be fused as a step gets its input in float32. Any other gets it as it is stored."""
    unstored = isinstance(context.node.op, Elementwise | BatchNorm | View | Concat)
    options = [turnouts(x, context.limit() if unstored else context.limit(x.largest)) for x in inputs]
    yield from all_together(inputs, options)


def _on_integers(graph: Graph, node: Node) -> bool:
    """Whether it takes integers to integers with no float between them."""
    movers = IntegerMap | View | Concat | Elementwise | PixelShuffle | Pad | Repeat | Upsample | Unfold
    moves = isinstance(node.op, movers)
    return (
        moves and not node.epilogue and all(graph[name].dtype.is_integer for name in (node.name, *node.reads))
    )


def _cast(x: Expected, node: Node, graph: Graph) -> Expected:
    """With no bounds, only integers and what a cast gives are rounded."""
    if node.dtype.saturates or graph.is_cast(node):
        return Expected.exactly(_widened(node, node.dtype.store(x.value)))
    return x


def _stored(x: Expected, node: Node, graph: Graph) -> Expected:
    """Allow for one rounding to the node's dtype."""
    if node.dtype.is_integer:
        return as_integer(x, node.dtype)
    if node.dtype.saturates:
        return as_float8(x)
    moves = not node.epilogue and isinstance(node.op, View | Concat | Constant | Elementwise)
    if moves and all(node.dtype.holds(graph[name].dtype) for name in node.inputs):
        return replace(x, largest=largest(node.dtype))
    rounding = np.where(x.bound > 0, half_step(x.size, node.dtype), stored_error(x.value, node.dtype))
    return replace(x, bound=x.bound + rounding, largest=largest(node.dtype))
