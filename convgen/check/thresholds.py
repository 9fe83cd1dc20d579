"""The inputs at which an expression's comparisons turn. A draw of random numbers may never meet them."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import isfinite

from convgen.ir.expr import COMPARISONS, Call, Expr, Number, Operand, Variable
from convgen.ir.graph import Node
from convgen.ir.op import Elementwise

# Each `abs` doubles the inputs that give a value.
_MOST_STEPS = 256


def thresholds(layers: list[Node]) -> tuple[float, ...]:
    """For some fused layers: each such input, one on either side of it, and one between it and the next."""
    steps = {node.name: node for node in layers if isinstance(node.op, Elementwise)}
    found = sorted(
        {
            x
            for node in layers
            for call in node.epilogue.calls
            for side, value in _turns(call)
            for x in _inputs_that_give(value, side, node, steps)
            if isfinite(x)
        }
    )
    beside = (x + side * (abs(x) or 1) / 64 for x in found for side in (-1, 1))
    return (*found, *beside, *((a + b) / 2 for a, b in pairwise(found)))


def _turns(call: Call) -> Iterator[tuple[Expr, float]]:
    if call.function == "round":
        yield from ((call.arguments[0], tie) for tie in (-0.5, 0.5, 1.5))
    if call.function in (*COMPARISONS, "minimum", "maximum"):
        for side, other in (call.arguments, call.arguments[::-1]):
            if isinstance(other, Number):
                yield side, other.value


def _inputs_that_give(value: float, expr: Expr, node: Node, steps: Mapping[str, Node]) -> Iterator[float]:
    """It undoes arithmetic with numbers. Past anything else, the value itself is the best guess."""
    pending = [(value, expr, node)]
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        value, expr, node = pending.pop()
        source = expr.source if isinstance(expr, Operand) else None
        if isinstance(expr, Variable) and node.name in steps:
            source = node.inputs[0]
        if isinstance(source, str) and source in steps:
            pending.append((value, steps[source].epilogue, steps[source]))
        elif isinstance(expr, Call) and (earlier := _undone(expr, value)):
            inner = next(each for each in expr.arguments if not isinstance(each, Number))
            pending += [(each, inner, node) for each in earlier]
        else:
            yield value


def _undone(call: Call, y: float) -> list[float]:
    match call.function, *call.arguments:
        case _, *arguments if all(isinstance(each, Number) for each in arguments):
            return []
        case ("add", _, Number(c)) | ("add", Number(c), _):
            return [y - c]
        case "sub", _, Number(c):
            return [y + c]
        case "sub", Number(c), _:
            return [c - y]
        case ("mul", _, Number(c)) | ("mul", Number(c), _) if c:
            return [y / c]
        case "div", _, Number(c):
            return [y * c]
        case "div", Number(c), _ if y:
            return [c / y]
        case "mul", a, b if a is b and y >= 0:
            return [y**0.5, -(y**0.5)]
        case (("abs" | "neg"), _):
            return [y, -y]
    return []
