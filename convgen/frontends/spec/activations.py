"""Activations, as a spec writes them."""

import math
from collections.abc import Mapping
from typing import Literal

from convgen.frontends.spec.tables import (
    BadKey,
    Finite,
    Keyword,
    Number,
    Table,
    lower_keys,
    parse,
    suggestion,
)
from convgen.ir.epilogue import Activation


class Plain(Table):
    op: Keyword[str]

    def step(self) -> Activation:
        return Activation(self.op)


class Relu6(Plain):
    def step(self) -> Activation:
        return Activation("clip", (0.0, 6.0))


class Clip(Plain):
    min: Number = -math.inf
    max: Number = math.inf

    def step(self) -> Activation:
        return Activation("clip", (self.min, self.max))


class LeakyRelu(Plain):
    negative_slope: Finite = 0.01

    def step(self) -> Activation:
        return Activation("leaky_relu", (self.negative_slope,))


class Elu(Plain):
    alpha: Finite = 1.0

    def step(self) -> Activation:
        return Activation("elu", (self.alpha,))


class Gelu(Plain):
    approximate: Keyword[Literal["none", "tanh"]] = "none"

    def step(self) -> Activation:
        return Activation("gelu" if self.approximate == "none" else "gelu_tanh")


class HardSigmoid(Plain):
    alpha: Finite = 1 / 6
    beta: Finite = 0.5

    def step(self) -> Activation:
        return Activation("hardsigmoid", (self.alpha, self.beta))


ACTIVATIONS: dict[str, type[Plain]] = {
    **dict.fromkeys(("relu", "sigmoid", "tanh", "silu", "hardswish"), Plain),
    **dict.fromkeys(("softplus", "erf", "exp", "sqrt"), Plain),
    "elu": Elu,
    "relu6": Relu6,
    "clip": Clip,
    "leaky_relu": LeakyRelu,
    "gelu": Gelu,
    "hardsigmoid": HardSigmoid,
}


def activation_step(written: object) -> Activation:
    """From a name, or from a table with `op` and its parameters."""
    table = lower_keys(written) if isinstance(written, Mapping) else {"op": written}
    if not isinstance(table.get("op"), str):
        raise BadKey("activation", 'give a name, or a table as in { op = "elu", alpha = 0.5 }')
    name = str(table["op"]).lower()
    if name not in ACTIVATIONS:
        raise BadKey("activation", f"{name!r:.80} is unknown; {suggestion(name, ACTIVATIONS)}")
    return parse(ACTIVATIONS[name], table).step()
