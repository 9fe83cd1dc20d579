"""Eight bits that stand for real numbers, with ONNX's arithmetic: real = (stored - zero point) * scale.

Both directions are ordinary expressions, so they fuse as any other does. What tells them apart is that their
weights say what they hold.
"""

from typing import NamedTuple

from convgen.ir.dtypes import EIGHT_BITS, DType
from convgen.ir.expr import Call, Expr, Operand, X, call
from convgen.ir.graph import Node
from convgen.ir.op import Elementwise
from convgen.ir.weight import SCALE, Weight


class Coding(NamedTuple):
    """Its weights have the rank of the tensor that it describes."""

    dtype: DType
    scale: Weight
    zero_point: Weight | None

    @property
    def quantizing(self) -> Expr:
        """Storing the result saturates it, and rounds a float8."""
        steps = call("div", X, Operand(self.scale))
        if not self.dtype.is_integer:
            return steps
        whole = call("round", steps)
        return call("add", whole, Operand(self.zero_point)) if self.zero_point else whole

    @property
    def centering(self) -> Expr:
        return call("sub", X, Operand(self.zero_point)) if self.zero_point else X

    @property
    def dequantizing(self) -> Expr:
        return call("mul", self.centering, Operand(self.scale))


def decoded_by(node: Node, source: Node) -> Coding | None:
    """The coding of a node's input, if all that the node does is to dequantize that."""
    if not isinstance(node.op, Elementwise) or source.dtype not in EIGHT_BITS or source.shape != node.shape:
        return None
    weights = [each.source for each in node.epilogue.leaves(Operand) if isinstance(each.source, Weight)]
    if not weights or not is_scale(Operand(weights[-1])):
        return None
    coding = Coding(source.dtype, weights[-1], weights[0] if len(weights) > 1 else None)
    return coding if coding.dequantizing == node.epilogue else None


def quantizes(node: Node) -> bool:
    """Whether it ends by rounding to the nearest value of eight bits."""
    match node.epilogue:
        case Call("round"):
            return node.dtype in EIGHT_BITS
        case Call("add", (Call("round" | "round_small"), offset)) if is_zero_point(offset):
            return node.dtype in EIGHT_BITS
    return node.dtype is DType.FLOAT8_E4M3FN


def is_scale(part: Expr) -> bool:
    """Then it is positive and finite."""
    return _held_by(part) == SCALE


def is_zero_point(part: Expr) -> bool:
    return _held_by(part) in EIGHT_BITS


def stored_parts(weight: Weight) -> tuple[Weight, Weight | None] | None:
    """If a product's weight is eight-bit numbers less their zero points: each of those, as it is stored."""
    stored, *others = list(weight.sources()) or [weight]
    if stored.holds not in EIGHT_BITS or any(other.holds != stored.holds for other in others):
        return None
    return stored, next(iter(others), None)


def _held_by(part: Expr) -> str:
    if not isinstance(part, Operand) or not isinstance(weight := part.source, Weight):
        return ""
    while weight.step in ("reshape", "transpose", "take"):
        (weight,) = weight.operands
    return weight.holds
