"""Activations, as a spec writes them."""

from collections.abc import Collection, Mapping
from math import isfinite
from typing import Any, Literal

from pydantic import create_model

from convgen.errors import SpecError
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
from convgen.ir import activations
from convgen.ir.expr import Expr, X
from convgen.ir.formulas import applied, parameters_of, parse_expr


class Named(Table):
    op: Keyword[str]

    def expr(self) -> Expr:
        return applied(self.op, X, *(getattr(self, key) for key in parameters_of(self.op)[1:]))


class Gelu(Named):
    approximate: Keyword[Literal["none", "tanh"]] = "none"

    def expr(self) -> Expr:
        return applied("gelu" if self.approximate == "none" else "gelu_tanh", X)


class Written(Table):
    expr: str


def _table(defaults: Mapping[str, float]) -> type[Named]:
    keys: dict[str, Any] = {key: (Finite if isfinite(x) else Number, x) for key, x in defaults.items()}
    return create_model("Activation", __base__=Named, **keys) if keys else Named


ACTIVATIONS = {name: _table(defaults) for name, (_, defaults) in activations.ACTIVATIONS.items()}
ACTIVATIONS["gelu"] = Gelu


def activation_of(written: object) -> Expr:
    """From a name, a table with `op` and its parameters, or a table with `expr`."""
    table = lower_keys(written) if isinstance(written, Mapping) else {"op": written}
    if "expr" in table:
        return expression(parse(Written, table).expr, [X.name])
    if not isinstance(table.get("op"), str):
        raise BadKey(
            "activation", 'give a name, or a table as in { op = "elu", alpha = 0.5 } or { expr = "x * x" }'
        )
    name = str(table["op"]).lower()
    if name not in ACTIVATIONS:
        remedy = (
            'write a formula as { expr = "..." }' if {*name} & {*"(*+/"} else suggestion(name, ACTIVATIONS)
        )
        raise BadKey("activation", f"{name!r:.80} is unknown; {remedy}")
    return parse(ACTIVATIONS[name], table).expr()


def expression(text: str, variables: Collection[str], masks: Collection[str] = ()) -> Expr:
    try:
        return parse_expr(text, variables, masks)
    except SpecError as error:
        raise BadKey("expr", str(error)) from None
