"""An `Expr` on integers as CUDA."""

from collections.abc import Sequence

from convgen.emit.literals import integer_literal
from convgen.ir.expr import Call, Expr, Number, Variable

# The functions are those of device/integers.cuh.j2. Unsigned arithmetic wraps, where signed is undefined.
_FORMULAS = {
    **{"add": "u64({0}) + {1}", "sub": "u64({0}) - {1}", "mul": "u64({0}) * {1}", "neg": "0 - u64({0})"},
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "and": "{0} && {1}", "or": "{0} || {1}", "not": "!{0}"},
    "div": "quotient({0}, {1})",
    "floor_divide": "floored_quotient({0}, {1})",
    "remainder": "floored_remainder({0}, {1})",
    "fmod": "truncated_remainder({0}, {1})",
    "pow": "whole_power({0}, {1})",
    **{"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"},
    **{"bitwise_left_shift": "shifted_left({0}, {1})", "bitwise_right_shift": "shifted_right({0}, {1})"},
    "abs": "{0} < 0 ? 0 - u64({0}) : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "minimum": "{0} < {1} ? {0} : {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "where": "{0} ? {1} : {2}",
    "prelu": "{0} < 0 ? u64({0}) * {1} : {0}",
}


def integer_statements(expr: Expr, inputs: Sequence[str]) -> str:
    """Lines that declare `value`, an i64. `inputs` has an expression for each of the variables."""
    lines: list[str] = []

    def named(part: Expr, text: str) -> str:
        name = "value" if part == expr else f"v{len(lines) + 1}"
        lines.append(f"const i64 {name} = {text};")
        return name

    def of_leaf(leaf: Number | Variable) -> str:
        return (
            integer_literal(int(leaf.value))
            if isinstance(leaf, Number)
            else named(leaf, inputs[int(leaf.name)])
        )

    def of_call(part: Call, arguments: list[str]) -> str:
        return named(part, _FORMULAS[part.function].format(*arguments))

    expr.fold(of_leaf, of_call)
    return "\n".join(lines)
