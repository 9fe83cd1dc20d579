"""What a pass asks the cost model: how long these nodes would take, each on its best kernel."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any

from convgen.compiler.lowering.aliases import with_aliases, with_local_names
from convgen.compiler.lowering.choice import choose
from convgen.compiler.lowering.ranking import bid_of
from convgen.compiler.lowering.tasks import task_of
from convgen.errors import SpecError
from convgen.ir.conv import Linear
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Input
from convgen.ir.shapes import FEW_CHANNELS, Layout, strides_of
from convgen.ir.views import Concat, View
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.target import Target


def pays(graph: Graph, fused: Sequence[Node], parts: Sequence[Node], target: Target) -> bool:
    """Whether kernels take the `fused` nodes, and are estimated to beat those of the `parts` they replace."""
    joined = nodes_us(graph, fused, target)
    return joined < inf and joined < nodes_us(graph, parts, target)


def nodes_us(graph: Graph, nodes: Sequence[Node], target: Target) -> float:
    """The nodes need not be in the graph yet. They may read one another, and any node that is."""
    own = {node.name: node for node in nodes}
    read = (graph[name] for node in nodes for name in node.reads if name not in own)
    part = with_aliases(graph.with_nodes([*read, *nodes]))

    def task(node: Node) -> Task[Any]:
        tensors = {name: _likely_tensor(graph, part[name], node) for name in (*node.reads, node.name)}
        found = task_of(graph, node, tensors, target)
        return with_local_names(found) if graph.sizes else found

    return tasks_us(
        task(part[node.name]) for node in nodes if not isinstance(node.op, Input | Constant | View | Concat)
    )


def tasks_us(tasks: Iterable[Task[Any]]) -> float:
    """Infinite if no kernel takes one of them."""
    try:
        choices = [(task, choose(task)) for task in tasks]
    except SpecError:
        return inf
    return sum(bid_of(task, choice.family, choice.schedule).us for task, choice in choices)


def _likely_tensor(graph: Graph, node: Node, user: Node) -> Tensor:
    """Before layouts are chosen, a value is taken to lie as its user would have it."""
    layout = Layout.CHANNELS_FIRST if isinstance(user.op, Linear) else Layout.CHANNELS_LAST
    order = node.order or layout.order(len(node.shape))
    at_edge = isinstance(node.op, Input) or node.name in graph.outputs.values()
    pads = user.op.mixes_channels and not at_edge and order[-1] == 1 and node.shape[1] > FEW_CHANNELS
    return Tensor(
        node.name, node.shape, node.dtype, strides_of(node.shape, order, node.dtype.lanes if pads else 1)
    )
