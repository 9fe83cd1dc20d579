"""An `Expr` on doubles as CUDA."""

from collections.abc import Sequence

from convgen.emit.literals import double_literal
from convgen.emit.scalars import SHARED_FORMULAS, scalar_statements
from convgen.ir.doubles import APPROXIMATE
from convgen.ir.expr import Expr

# The compiler never merges the intrinsics into a multiply-add, so each step rounds as it does on a CPU.
_FORMULAS = {
    **SHARED_FORMULAS,
    **{name: f"{name}({{0}})" for name in (*APPROXIMATE, "floor", "ceil", "trunc", "sqrt")},
    **{name: f"{name}({{0}}, {{1}})" for name in ("atan2", "hypot", "copysign", "fmod")},
    **{name: f"__d{name}_rn({{0}}, {{1}})" for name in ("add", "sub", "mul", "div")},
    **{"neg": "-({0})", "abs": "fabs({0})", "round": "rint({0})", "rsqrt": "__ddiv_rn(1.0, sqrt({0}))"},
    "floor_divide": "floored_quotientd({0}, {1})",
    "remainder": "floored_remainderd({0}, {1})",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "prelu": "{0} < 0 ? __dmul_rn({0}, {1}) : {0}",
}


def double_statements(expr: Expr, inputs: Sequence[str]) -> str:
    return scalar_statements(expr, inputs, "double", _FORMULAS, double_literal)
