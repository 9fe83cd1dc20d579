"""Which layers of a 16-bit net give float32: those between elementwise steps, or on the way into a reduction.

A product stores 16 bits, and the steps that ride in its kernel save a pass over memory. So those stay narrow,
unless their arithmetic can leave the range of their operands, as a square does.
"""

from collections.abc import Container
from math import inf, isfinite

from convgen.ir.conv import BatchNorm
from convgen.ir.conv import Product as Weighted
from convgen.ir.expr import CONDITIONS, EXPONENTIALS, LOGARITHMS, POLES, Call, Number, Operand, Variable
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.pooling import AdaptivePool, AvgPool, MaxPool
from convgen.ir.quantization import quantizes, stored_parts
from convgen.ir.reductions import Cumsum, Maximum, Mean, Minimum, Product, Reduction, Sum, Variance
from convgen.ir.resampling import GridSample, Pad, PixelShuffle, Repeat, Upsample
from convgen.ir.views import Concat, Transpose, View

_ANGULAR = ("sin", "cos", "asin", "acos", "atan", "atan2")
_BOUNDED = (*_ANGULAR, *CONDITIONS, "sigmoid", "hardsigmoid", "tanh", "erf", "sign", "softsign", "erfc")
# Numbers that keep a value about as large as it was, or a little smaller.
_LEAST_FACTOR, _LARGEST_TERM = 1 / 16, 256


def widened(graph: Graph, typed: Container[str]) -> set[str]:
    """The `typed` layers say what type they give, and keep it."""
    free = _read_only_by_arithmetic(graph, typed)
    unstored = _only_quantized(graph)
    wide: set[str] = set()
    riding: set[str] = set()
    degrees: dict[str, float] = {}
    for node in graph:
        degree = _degree(node, degrees)
        is_step, is_view = _is_step(node), isinstance(node.op, Transpose)
        rides = not (is_step or _moves(node) or isinstance(node.op, Input | Constant)) or any(
            name in riding and (is_view or (is_step and graph[name].shape == node.shape))
            for name in node.reads
        )
        if is_step and node.name in free and node.name in unstored:
            wide.add(node.name)
        elif node.name in free and (degree > 1 or isinstance(node.op, Mean) or (is_step and not rides)):
            # The other parts of a concat would have to be converted, which only a square is worth.
            if degree > 1 or not any(isinstance(r.op, Concat) for r in _readers(graph, node)):
                wide.add(node.name)
        elif rides and all(_is_step(r) or isinstance(r.op, Transpose) for r in _readers(graph, node)):
            riding.add(node.name)
        degrees[node.name] = degree if node.name in wide else min(degree, 1)
    return wide | _coordinates(graph, typed)


def _coordinates(graph: Graph, typed: Container[str]) -> set[str]:
    """The 16-bit steps that lead to a grid. In bfloat16, it could not tell 512 pixels apart."""
    leading = {node.inputs[1] for node in graph if isinstance(node.op, GridSample)}
    found, outputs = set[str](), set(graph.outputs.values())
    for node in reversed(list(graph)):
        is_plain = _is_step(node) or _moves(node) or isinstance(node.op, Constant)
        if node.name in leading and is_plain and node.name not in typed and node.name not in outputs:
            leading.update(node.reads)
            found.update([node.name] * node.dtype.is_half)
    return found


def _read_only_by_arithmetic(graph: Graph, typed: Container[str]) -> set[str]:
    """The 16-bit nodes whose values reach no product and no output, however they are moved."""
    found, outputs = set[str](), set(graph.outputs.values())
    for node in reversed(list(graph)):
        if not node.dtype.is_half or node.name in typed or node.name in outputs:
            continue
        if all(
            reader.name in found
            if _moves(reader)
            else isinstance(reader.op, Elementwise | BatchNorm | Reduction | AvgPool | MaxPool | AdaptivePool)
            for reader in _readers(graph, node)
        ):
            found.add(node.name)
    return found


def _only_quantized(graph: Graph) -> set[str]:
    """The nodes on the way from an eight-bit product to a `quantize`, which share its kernel."""
    before, after = set[str](), set[str]()
    for node in reversed(list(graph)):
        if all(quantizes(reader) or reader.name in before for reader in _readers(graph, node)):
            before |= {node.name} if _is_step(node) else set()
    for node in graph:
        sums = isinstance(node.op, Weighted) and stored_parts(node.op.weight)
        if sums or (node.name in before and not after.isdisjoint(node.reads)):
            after.add(node.name)
    return after


def _degree(node: Node, degrees: dict[str, float]) -> float:
    """The power of a 16-bit value that its result grows as. It is infinite where nothing limits that."""
    keepers = Elementwise | BatchNorm | Mean | Maximum | Minimum | AvgPool | MaxPool | AdaptivePool | Upsample
    own = inf if isinstance(node.op, Sum | Product | Variance | Cumsum) else 1
    if _moves(node) or isinstance(node.op, keepers):
        own = max(degrees[name] for name in node.inputs)

    def of_leaf(leaf: Number | Operand | Variable) -> float:
        if isinstance(leaf, Variable):
            return own
        return degrees[leaf.source] if isinstance(leaf, Operand) and isinstance(leaf.source, str) else 0

    return node.epilogue.fold(of_leaf, _degree_of_call)


def _degree_of_call(call: Call, degrees: list[float]) -> float:
    numbers = [abs(each.value) for each in call.arguments if isinstance(each, Number)]
    match call.function, numbers:
        case name, _ if name in _BOUNDED:
            return 0
        case "clip", [low, high] if isfinite(low + high):
            return 0
        case "div", [number] if isinstance(call.arguments[1], Number):
            return degrees[0] if 1 <= number <= 1 / _LEAST_FACTOR else inf
        case "mul", [number] if sum(degrees) or number > _LARGEST_TERM:
            return sum(degrees) if _LEAST_FACTOR <= number <= 1 else inf
        case "add" | "sub", [number] if number > _LARGEST_TERM:
            return inf
        case "mul" | "prelu", _:
            return sum(degrees)
        case name, _ if name in (*POLES, *EXPONENTIALS) and name not in LOGARITHMS:
            return inf
    return max(degrees)


def _is_step(node: Node) -> bool:
    return isinstance(node.op, BatchNorm) or (isinstance(node.op, Elementwise) and bool(node.epilogue))


def _moves(node: Node) -> bool:
    movers = View | Concat | Elementwise | Pad | PixelShuffle | Repeat | Upsample
    return isinstance(node.op, movers) and not node.epilogue


def _readers(graph: Graph, node: Node) -> list[Node]:
    return [graph[name] for name in graph.flow.successors(node.name)]
