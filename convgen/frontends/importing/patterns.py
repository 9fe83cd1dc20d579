"""Ops that exporters spell out, put together again. The layers that this leaves unread are dropped later."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from convgen.frontends.importing.windows import pairs_of, written_padding
from convgen.frontends.importing.writer import SpecWriter, Table
from convgen.ir.dtypes import FLOATS

# A coefficient for each power of x and of the gate.
Polynomial = dict[tuple[int, int], float]
X, GATE, X_GATE, ONE = (1, 0), (0, 1), (1, 1), (0, 0)

_ARITHMETIC = ("add", "sub", "mul", "div")
# The longest spelling, GELU's tanh form, has five steps from x to its gate.
_REACH = 6


@dataclass(frozen=True)
class Spelling:
    """activation(x) = outer(x, gate(inner(x))). As polynomials, the order of the steps does not matter."""

    activation: Table
    outer: Polynomial
    gate: Table
    inner: Polynomial


_HARDSIGMOID = {"op": "hardsigmoid", "alpha": 1 / 6, "beta": 0.5}
_GELU_SLOPE = math.sqrt(2 / math.pi)
SPELLINGS = (
    Spelling({"op": "silu"}, {X_GATE: 1}, {"op": "sigmoid"}, {X: 1}),
    Spelling({"op": "hardswish"}, {X_GATE: 1}, _HARDSIGMOID, {X: 1}),
    Spelling({"op": "hardswish"}, {X_GATE: 1 / 6}, {"op": "relu6"}, {X: 1, ONE: 3}),
    Spelling({"op": "hardsigmoid"}, {GATE: 1 / 6}, {"op": "relu6"}, {X: 1, ONE: 3}),
    Spelling({"op": "gelu"}, {X: 0.5, X_GATE: 0.5}, {"op": "erf"}, {X: math.sqrt(0.5)}),
    Spelling(
        {"op": "gelu", "approximate": "tanh"},
        {X: 0.5, X_GATE: 0.5},
        {"op": "tanh"},
        {X: _GELU_SLOPE, (3, 0): _GELU_SLOPE * 0.044715},
    ),
)


def recognise_patterns(writer: SpecWriter) -> dict[str, Table]:
    patterns = _Patterns(writer)
    layers = dict(writer.layers)
    for name in layers:
        layers[name] = (
            patterns.activation(name)
            or patterns.layer_norm(name)
            or patterns.padded_conv(name)
            or layers[name]
        )
    return layers


class _Patterns:
    def __init__(self, writer: SpecWriter) -> None:
        self.writer, self.layers = writer, writer.layers
        # The constants of a spelling were rounded to the model's own type.
        self.tolerance = 1e-3 if any(writer.type_of(name).is_half for name in self.layers) else 1e-6

    def activation(self, name: str) -> Table | None:
        if not self._sources(name, *_ARITHMETIC):
            return None
        for gate, spelling in product(self._upstream(name), SPELLINGS):
            if not self._is(gate, spelling.gate):
                continue
            (argument,) = self.layers[gate]["from"]
            for x in self._upstream(argument):
                if self._equal(self._polynomial(argument, {x: X}), spelling.inner) and self._equal(
                    self._polynomial(name, {x: X, gate: GATE}), spelling.outer
                ):
                    return {**spelling.activation, "from": [x]}
        return None

    def layer_norm(self, name: str) -> Table | None:
        """(x - mean) / sqrt(mean((x - mean)^2) + eps), as opsets before 17 have it."""
        try:
            centred, deviation = self._sources(name, "div")
            x, mean = self._sources(centred, "sub")
            (padded,) = self._sources(deviation, "sqrt")
            variance, eps = sorted(self._sources(padded, "add"), key=lambda n: self._number(n) is not None)
            (square,) = self._sources(variance, "mean")
        except ValueError:
            return None
        if self._sources(mean, "mean") != [x] or self._sources(square, "mul") != [centred, centred]:
            return None
        shape, axes = self.writer.shape_of(x), self.layers[mean]["axis"]
        trailing = {"axis": list(range(len(shape) - len(axes), len(shape))), "keepdim": True}
        if not (self._is(mean, trailing) and self._is(variance, trailing) and (self._number(eps) or 0) > 0):
            return None
        keys = {
            "normalized_shape": list(shape[axes[0] :]),
            "eps": self._number(eps),
            "elementwise_affine": False,
        }
        return {"op": "layer_norm", "from": [x], **keys}

    def padded_conv(self, name: str) -> Table | None:
        sources = self._sources(name, "conv")
        if not sources or not self._sources(sources[0], "pad") or "axis" in self.layers[sources[0]]:
            return None
        conv, pad, rank = self.layers[name], self.layers[sources[0]], len(self.writer.shape_of(name)) - 2
        own, added = pairs_of(conv["padding"], rank), pairs_of(pad["padding"], rank)
        mode = pad["mode"]
        if (
            pad.get("value", 0) != 0
            or not all(isinstance(amount, int) for pair in (*own, *added) for amount in pair)
            or min(map(min, added)) < 0
            or (mode != "constant" and any(map(any, own)))
        ):
            return None
        both = written_padding([(a + c, b + d) for (a, b), (c, d) in zip(own, added, strict=True)])
        return {
            **conv,
            "from": pad["from"],
            "padding": both,
            "padding_mode": mode.replace("constant", "zeros"),
        }

    def _sources(self, name: str, *ops: str) -> list[str]:
        """What a layer reads, if it is one of these ops on floats. Near enough is not so in float64."""
        table = self.layers.get(name, {})
        return table["from"] if table.get("op") in ops and self.writer.type_of(name) in FLOATS else []

    def _number(self, name: str) -> float | None:
        table = self.layers.get(name, {})
        return table.get("value") if table.get("op") == "constant" else None

    def _is(self, name: str, wanted: Table) -> bool:
        table = self.layers.get(name, {})
        return all(
            math.isclose(table.get(key, math.nan), value, rel_tol=self.tolerance)
            if isinstance(value, float)
            else table.get(key) == value
            for key, value in wanted.items()
        )

    def _upstream(self, name: str) -> Iterator[str]:
        """A layer, and those that lead to it by arithmetic alone."""
        level = [name]
        for _ in range(_REACH):
            yield from level
            level = list(dict.fromkeys(source for n in level for source in self._sources(n, *_ARITHMETIC)))

    def _polynomial(
        self, name: str, variables: dict[str, tuple[int, int]], reach: int = _REACH
    ) -> Polynomial:
        """Empty if the layer is no polynomial of the variables."""
        if name in variables:
            return {variables[name]: 1.0}
        if (number := self._number(name)) is not None:
            return {ONE: number}
        if not reach or not (sources := self._sources(name, *_ARITHMETIC)):
            return {}
        left, right = (self._polynomial(source, variables, reach - 1) for source in sources)
        return _combined(self.layers[name]["op"], left, right) if left and right else {}

    def _equal(self, found: Polynomial, wanted: Polynomial) -> bool:
        return found.keys() == wanted.keys() and all(
            math.isclose(found[term], wanted[term], rel_tol=self.tolerance) for term in wanted
        )


def _combined(op: str, left: Polynomial, right: Polynomial) -> Polynomial:
    if op == "div":
        divisible = right.keys() == {ONE} and right[ONE] != 0
        return _combined("mul", left, {ONE: 1 / right[ONE]}) if divisible else {}
    result: Polynomial = defaultdict(float, {} if op == "mul" else left)
    for (i, j), b in right.items():
        if op != "mul":
            result[i, j] += b if op == "add" else -b
            continue
        for (k, m), a in left.items():
            result[i + k, j + m] += a * b
    return dict(result)
