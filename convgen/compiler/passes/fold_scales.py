"""Work out early what only scales and zero points decide, so that requantizing is one multiply-add."""

from dataclasses import replace
from functools import partial

from convgen.ir.expr import Call, Expr, Number, Operand, call
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise
from convgen.ir.quantization import is_scale, is_zero_point
from convgen.ir.weight import Weight


def fold_scales(graph: Graph) -> Graph:
    return graph.with_nodes(
        replace(node, epilogue=node.epilogue.fold(lambda leaf: leaf, partial(_folded, node)))
        if any(source.holds for weight in node.weights() for source in weight.sources())
        else node
        for node in graph
    )


def _folded(node: Node, old: Call, arguments: list[Expr]) -> Expr:
    match old.function, *arguments:
        case "div", Expr() as value, Operand(Weight() as scale) as divisor if is_scale(divisor):
            if absorbed := _divided(value, scale, value):
                return absorbed
            # A pass over memory has time to divide, and then even a tie goes as ONNX says.
            if not isinstance(node.op, Elementwise):
                return call("mul", value, Operand(Weight.full((1,), 1) / scale))
        case "add", Call("round", (Expr() as value,)), Expr() as offset if is_zero_point(offset):
            return call("add", call("round_small", value), offset)
        case "clip", Call("round", (Expr() as value,)), Number(-128 | 0) as low, Number(127 | 255) as high:
            return call("clip", call("round_small", value), low, high)
        case (
            "sub",
            Call("clip", (Call("add", (Call("round_small") as whole, added)), Number(low), Number(high))),
            Operand(Weight() as zero_point) as taken,
        ) if taken == added:
            return call("clip", whole, *(Operand(Weight.full((1,), end) - zero_point) for end in (low, high)))
    return call(old.function, *arguments)


def _divided(part: Expr, scale: Weight, whole: Expr) -> Expr | None:
    """With no further call, if each of its terms has a weight that can take the division."""
    match part:
        case Operand(Weight() as weight):
            return Operand(weight / scale)
        case Call() if whole.uses[part] > 1:
            return None
        case Call("mul", (value, Operand(Weight() as weight))):
            return call("mul", value, Operand(weight / scale))
        case Call("relu" | "leaky_relu" as function, (value, *others)):
            inner = _divided(value, scale, whole)
            return inner and call(function, inner, *others)
        case Call("add" | "sub" as function, terms):
            left, right = (_divided(term, scale, whole) for term in terms)
            return left and right and call(function, left, right)
    return None
