"""Many sizes as one Python function, which works out each part that they share once.

A `Size` takes microseconds to evaluate itself, and a call at a new size needs hundreds.
"""

import ast
from collections.abc import Callable, Iterable
from typing import Any

from convgen.ir.size import Size

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "//", ast.Mod: "%"}
_CALLS = {
    "ceil_div": "({0} + {1} - 1) // {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}


class Formulas:
    """Its methods give a number's text, or a variable's. No name from a spec reaches the code."""

    def __init__(self) -> None:
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._sizes: dict[Size, str] = {}
        self._expressions: dict[str, str] = {}

    def parameter(self) -> str:
        self._parameters.append(variable := f"p{len(self._parameters)}")
        return variable

    def define(self, name: str, text: str) -> None:
        """What a name means in the sizes that follow."""
        self._names[name] = text

    def of(self, size: Size | int) -> str:
        if (size := Size.of(size)).is_constant:
            return str(int(size))
        if size not in self._sizes:
            self._sizes[size] = self._of_node(ast.parse(str(size), mode="eval").body)
        return self._sizes[size]

    def let(self, expression: str) -> str:
        if expression not in self._expressions:
            self._expressions[expression] = variable = f"v{len(self._expressions)}"
            self._lines.append(f"{variable} = {expression}")
        return self._expressions[expression]

    def require(self, condition: str) -> None:
        """Without it, the function gives None, and works out nothing that follows."""
        self._lines.append(f"if not {condition}: return None")

    def function(self, result: str, **helpers: object) -> Callable[..., Any]:
        body = "".join(f"\n    {line}" for line in (*self._lines, f"return {result}"))
        defined: dict[str, Any] = {}
        exec(f"def formulas({', '.join(self._parameters)}):{body}", helpers, defined)
        return defined["formulas"]  # type: ignore[no-any-return]

    def _of_node(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(value)):
                return str(value)
            case ast.Name(name):
                return self._names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self.let(f"-{self._of_node(operand)}")
            case ast.BinOp(left, operator, right):
                return self.let(f"{self._of_node(left)} {_OPERATORS[type(operator)]} {self._of_node(right)}")
            case ast.Call(ast.Name(name), operands):
                return self.let(_CALLS[name].format(*map(self._of_node, operands)))
        raise AssertionError(f"{ast.unparse(node)} is no part of a size")


def tuple_of(texts: Iterable[str]) -> str:
    return f"({''.join(f'{text}, ' for text in texts)})"
