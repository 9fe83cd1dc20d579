"""A size from its text, as a manifest stores it or a spec's author writes it."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from math import inf

from convgen.ir.size import Size, maximum, minimum

_Function = Callable[[Size, Size], Size]

_OPERATORS: dict[type, _Function] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, _Function] = {"ceil_div": Size.tiles, "min": minimum, "max": maximum}


def parse_size(text: str, names: Iterable[Size] | Mapping[str, Size | int], longest: float = inf) -> Size:
    """The inverse of `str`. Any other text is a ValueError, as is a part that prints as too long."""
    known = names if isinstance(names, Mapping) else {str(name): name for name in names}
    try:
        return _parsed(ast.parse(text.strip(), mode="eval").body, known, longest)
    except (SyntaxError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        raise ValueError(f"{text[:80]!r} is not a size") from None


def _parsed(node: ast.expr, names: Mapping[str, Size | int], longest: float) -> Size:
    match node:
        case ast.Constant(value) if type(value) is int:
            return Size.of(value)
        case ast.Name(name):
            return Size.of(names[name])
        case ast.UnaryOp(ast.USub(), operand):
            return -_parsed(operand, names, longest)
        case ast.BinOp(left, symbol, right):
            function = _OPERATORS[type(symbol)]
        case ast.Call(ast.Name(name), [left, right], []):
            function = _FUNCTIONS[name]
        case _:
            raise SyntaxError
    result = function(_parsed(left, names, longest), _parsed(right, names, longest))
    if longest < inf and len(str(result)) > longest:
        raise SyntaxError
    return result
