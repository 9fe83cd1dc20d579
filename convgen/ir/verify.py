"""The rules that every graph keeps. A breach is a bug in convgen, never in a spec."""

from convgen.ir.doubles import takes_doubles
from convgen.ir.dtypes import DType
from convgen.ir.expr import Operand
from convgen.ir.graph import Graph, Node
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, resized
from convgen.ir.views import Concat


class BrokenGraph(Exception):
    pass


def verify(graph: Graph) -> None:
    defined: set[str] = set()
    for node in graph:
        if late := [name for name in node.reads if name not in defined]:
            raise BrokenGraph(f"{node.name!r} reads {late} before they are computed")
        if fault := _fault(graph, node):
            raise BrokenGraph(f"{node.name!r} {fault}")
        defined.add(node.name)
    if lost := set(graph.outputs.values()) - defined:
        raise BrokenGraph(f"the outputs {sorted(lost)} are gone")


def _fault(graph: Graph, node: Node) -> str | None:
    # A rule may say that two open extents are equal, and the node then has the simpler one.
    if typical(node.op.output_shape(*(graph[name].shape for name in node.inputs))) != typical(node.shape):
        return "has a shape that its op does not give"
    if not (node.op.reads_any_type or node.op.in_eight_bits) and any(
        graph[name].dtype.numpy != node.dtype.numpy for name in node.inputs
    ):
        return "has an input of another type, which its op cannot read"
    if any(graph[name].dtype is DType.FLOAT64 for name in (node.name, *node.reads)) and (
        node.epilogue or not takes_doubles(node.op)
    ):
        return "would round float64 to float32"
    if node.epilogue and not node.op.takes_epilogue:
        return "has an epilogue that its op cannot apply"
    for operand in node.epilogue.leaves(Operand):
        source = graph[operand.source] if isinstance(operand.source, str) else operand.source
        if not _broadcasts(source.shape, node.shape):
            return "has an operand that does not broadcast to it"
    if node.order and (node.order[0] != 0 or sorted(node.order) != list(range(len(node.shape)))):
        return "has no valid memory order"
    if node.home:
        home = graph[node.home.concat]
        if not isinstance(home.op, Concat) or graph.positions[home.name] <= graph.positions[node.name]:
            return "lives in a node that is no later concat"
        if resized(node.shape, home.op.axis, home.shape[home.op.axis]) != home.shape:
            return "lives in a concat of another shape"
    return None


def _broadcasts(operand: Shape, shape: Shape) -> bool:
    return len(operand) == len(shape) and all(a in (1, b) for a, b in zip(operand, shape, strict=True))
