"""Elementwise steps. A node applies a tuple of them to its result, in order, before it rounds."""

from dataclasses import dataclass
from typing import Literal

from convgen.ir.weight import Weight

Operator = Literal["add", "sub", "mul", "div", "prelu"]


@dataclass(frozen=True)
class Activation:
    """relu, clip (low, high), leaky_relu (slope), sigmoid, tanh, silu, gelu, gelu_tanh, hardswish,
    hardsigmoid (alpha, beta), elu (alpha), softplus, erf, exp or sqrt."""

    name: str
    parameters: tuple[float, ...] = ()


@dataclass(frozen=True)
class Binary:
    """`value OPERATOR operand`, or the other way round when swapped.

    The operand is a node's name, a weight of the value's rank, or a number. It broadcasts.
    """

    operator: Operator
    operand: str | Weight | float
    swapped: bool = False


Step = Activation | Binary
