"""An `Expr` on integers as CUDA."""

from collections.abc import Sequence

from convgen.emit.literals import integer_literal
from convgen.emit.scalars import SHARED_FORMULAS, scalar_statements
from convgen.ir.expr import Expr

# The functions are those of device/integers.cuh.j2. Unsigned arithmetic wraps, where signed is undefined.
_FORMULAS = {
    **SHARED_FORMULAS,
    **{"add": "u64({0}) + {1}", "sub": "u64({0}) - {1}", "mul": "u64({0}) * {1}", "neg": "0 - u64({0})"},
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
    "prelu": "{0} < 0 ? u64({0}) * {1} : {0}",
}


def integer_statements(expr: Expr, inputs: Sequence[str]) -> str:
    return scalar_statements(expr, inputs, "i64", _FORMULAS, lambda number: integer_literal(int(number)))
