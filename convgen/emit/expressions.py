"""An `Expr` as CUDA: statements on `Floats`, and the functions that those call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from convgen.emit.literals import float_literal
from convgen.ir.dtypes import DType
from convgen.ir.expr import ARITHMETIC, PRIMITIVES, Call, Expr, Number, Variable, X, call
from convgen.ir.formulas import in_primitives, parameters_of

# The symbol on `Floats`, and how tightly it binds. Conditions inside conditions are always in parentheses.
_CONDITION, _SUM, _PRODUCT, _PREFIX, _ATOM = range(5)
_OPERATORS = {
    **{"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT)},
    **{"lt": ("<", _CONDITION), "le": ("<=", _CONDITION), "eq": ("==", _CONDITION)},
    **{"gt": (">", _CONDITION), "ge": (">=", _CONDITION), "ne": ("!=", _CONDITION)},
    **{"and": ("&&", _CONDITION), "or": ("||", _CONDITION), "neg": ("-", _PREFIX), "not": ("!", _PREFIX)},
}
# On floats, any other primitive is CUDA's function of its name, as `expf` is.
_SPELLINGS = {
    "abs": "fabsf({0})",
    "round": "rintf({0})",
    "floor_divide": "floored_quotientf({0}, {1})",
    "remainder": "floored_remainderf({0}, {1})",
    "bitwise_and": "float(truncated({0}) & truncated({1}))",
    "bitwise_or": "float(truncated({0}) | truncated({1}))",
    "bitwise_xor": "float(truncated({0}) ^ truncated({1}))",
    "bitwise_left_shift": "float(shifted_left(truncated({0}), truncated({1})))",
    "bitwise_right_shift": "float(shifted_right(truncated({0}), truncated({1})))",
    "minimum": "smaller({0}, {1})",
    "maximum": "larger({0}, {1})",
}
# These take their arguments in parentheses, and need them too.
_FORMULAS = {
    "where": "{0} ? {1} : {2}",
    "prelu": "{0} < 0.0f ? {0} * {1} : {0}",
    "sign": "{0} > 0.0f ? 1.0f : {0} < 0.0f ? -1.0f : {0}",
}
# For a 16-bit result, these come from device/fast_activations.cuh.j2.
_FAST_FORMS = ("sigmoid", "silu", "hardswish", "gelu", "gelu_tanh", "softplus", "mish")
_FAST = "fast_"  # starts the name of a function that uses one
# A longer part of a statement gets a name.
_LONGEST_PART = 60


@dataclass(frozen=True)
class _Text:
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[str, ...]  # as they are declared
    element: str  # of the result, at `i`


def statements(expr: Expr, value: str, width: int | str, operands: Mapping[Expr, str], result: DType) -> str:
    """Lines that turn `value`, which holds x, into the result. `operands` has an expression for each."""
    lines: list[str] = []
    trunk, names = {*expr.trunk, expr}, list[str]()

    def named(text: _Text) -> _Text:
        names.append(f"v{len(names) + 1}")
        lines.append(f"const Floats<{width}> {names[-1]} = {text.text};")
        return _Text(names[-1])

    def of_leaf(leaf: Expr) -> _Text:
        if isinstance(leaf, Number):
            return _number(leaf)
        if isinstance(leaf, Variable):
            return _Text(value if leaf == X else leaf.name)
        return named(_Text(operands[leaf])) if expr.uses[leaf] > 1 else _Text(operands[leaf])

    def of_call(part: Call, arguments: list[_Text]) -> _Text:
        if all(isinstance(argument, Number) for argument in part.arguments):
            arguments[0] = _Text(f"splat<{width}>({arguments[0].text})")
        text = _applied(
            _FAST * _is_fast(part, result) + part.function, arguments[::-1] if _turned(part) else arguments
        )
        if part in trunk:
            lines.append(f"{value} = {text.text};")
            return _Text(value)
        return named(text) if expr.uses[part] > 1 or len(text.text) > _LONGEST_PART else text

    last = expr.fold(of_leaf, of_call).text
    if last != value:
        lines.append(f"{value} = {f'splat<{width}>({last})' if isinstance(expr, Number) else last};")
    if names:
        lines = ["{", *(f"    {line}" for line in lines), "}"]
    return "".join(f"{line}\n" for line in lines)


def functions(exprs: Iterable[tuple[Expr, DType]]) -> list[Function]:
    """What the statements call, with `float` for each parameter that they give a number."""
    overloads = {
        (part.function, _numbers(part), _is_fast(part, result))
        for expr, result in exprs
        for part in expr.calls
    }
    return [
        _function(name, numbers, fast)
        for name, numbers, fast in sorted(overloads)
        if name not in ARITHMETIC or any(numbers)  # `Floats` has those
    ]


def _is_fast(part: Call, result: DType) -> bool:
    return result.is_half and _has_fast_form(part.function)


@cache
def _has_fast_form(function: str) -> bool:
    body = in_primitives(call(function, *map(Variable, parameters_of(function))), _FAST_FORMS)
    return any(part.function in _FAST_FORMS for part in body.calls)


def _turned(part: Call) -> bool:
    """A sum or a product starts with its computed side, so that one kernel serves both spellings."""
    computed = [isinstance(argument, Call | Variable) for argument in part.arguments]
    return part.function in ("add", "mul") and computed == [False, True]


def _numbers(part: Call) -> tuple[bool, ...]:
    numbers = [isinstance(argument, Number) for argument in part.arguments]
    numbers[0] &= not all(numbers)
    return tuple(numbers[::-1] if _turned(part) else numbers)


def _function(name: str, numbers: tuple[bool, ...], fast: bool) -> Function:
    is_number = dict(zip(parameters_of(name), numbers, strict=True))

    def of_leaf(leaf: Number | Variable) -> _Text:
        if isinstance(leaf, Number):
            return _number(leaf)
        return _Text(leaf.name if is_number[leaf.name] else f"{leaf.name}[i]")

    body = in_primitives(call(name, *map(Variable, is_number)), _FAST_FORMS if fast else ())
    return Function(
        f"operator{_OPERATORS[name][0]}" if name in _OPERATORS else _FAST * fast + name,
        tuple(f"{'float' if number else 'Floats<N>'} {parameter}" for parameter, number in is_number.items()),
        body.fold(of_leaf, _on_floats).text,
    )


def _on_floats(part: Call, arguments: list[_Text]) -> _Text:
    name = part.function
    if name in _FORMULAS:
        loosest = _CONDITION if name == "where" else _ATOM
        return _Text(_FORMULAS[name].format(*(each.within(loosest) for each in arguments)), _CONDITION - 1)
    if name in _SPELLINGS:
        return _Text(_SPELLINGS[name].format(*(each.text for each in arguments)))
    return _applied(name if name in _OPERATORS else f"{_FAST * (name not in PRIMITIVES)}{name}f", arguments)


def _applied(function: str, arguments: list[_Text]) -> _Text:
    if function not in _OPERATORS:
        return _Text(f"{function}({', '.join(each.text for each in arguments)})")
    symbol, binding = _OPERATORS[function]
    if binding == _PREFIX:
        return _Text(symbol + arguments[0].within(_ATOM), binding)
    left, right = arguments
    return _Text(f"{left.within(max(binding, _SUM))} {symbol} {right.within(binding + 1)}", binding)


def _number(number: Number) -> _Text:
    text = float_literal(number.value)
    return _Text(text, _PREFIX if text.startswith("-") else _ATOM)
