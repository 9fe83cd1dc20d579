"""An `Expr` as CUDA, for a kernel that holds one cell in 64 bits."""

from collections.abc import Callable, Mapping, Sequence

from convgen.ir.expr import Call, Expr, Number, Variable

SHARED_FORMULAS = {
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "and": "{0} && {1}", "or": "{0} || {1}", "not": "!{0}"},
    "where": "{0} ? {1} : {2}",
}


def scalar_statements(
    expr: Expr, inputs: Sequence[str], type: str, formulas: Mapping[str, str], literal: Callable[[float], str]
) -> str:
    """Lines that declare `value`. `inputs` has an expression for each of the variables."""
    lines: list[str] = []

    def named(part: Expr, text: str) -> str:
        name = "value" if part == expr else f"v{len(lines) + 1}"
        lines.append(f"const {type} {name} = {text};")
        return name

    def of_leaf(leaf: Number | Variable) -> str:
        if isinstance(leaf, Variable):
            return named(leaf, inputs[int(leaf.name)])
        return named(leaf, literal(leaf.value)) if leaf == expr else literal(leaf.value)

    def of_call(part: Call, arguments: list[str]) -> str:
        return named(part, formulas[part.function].format(*arguments))

    expr.fold(of_leaf, of_call)
    return "\n".join(lines)
