"""What a trace says of its sizes in SymPy's terms, in convgen's: as extents, as values and as decisions."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from convgen.errors import SpecError
from convgen.frontends.importing.elementwise import formula
from convgen.frontends.importing.extents import Extents
from convgen.frontends.importing.reals import NoSize, Real, Rounding, combined
from convgen.frontends.importing.symbols import Symbols, has_batch, magnitude
from convgen.frontends.importing.values import Tensor
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.torch.trace import Trace
from convgen.ir.shapes import extent
from convgen.ir.size import BATCH, Size, maximum, minimum

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _power(base: Size, exponent: Size) -> Size | int:
    return prod([base] * int(exponent))


# These tables go by the names of SymPy's and PyTorch's functions.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: prod(factors),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "Abs": magnitude,
    "Identity": operator.pos,
    "Pow": _power,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_ON_REALS = {"Add": operator.add, "Mul": operator.mul}
_ON_REALS |= dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv)
_ROUNDINGS: dict[str, Rounding] = {
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
}
_OPERATORS = {"Add": "+", "Mul": "*", "IntTrueDiv": "/", "FloatTrueDiv": "/", "Pow": "**", "FloatPow": "**"}


class TracedSizes:
    def __init__(self, symbols: Symbols, names: Mapping[Any, str]) -> None:
        """`names` says which size each of the trace's symbols is. Each input has symbols of its own."""
        self.symbols = symbols
        self._sizes = {symbol: Size.of(symbols.extents.get(name, BATCH)) for symbol, name in names.items()}

    @staticmethod
    def of(traced: Trace, symbols: Symbols) -> "TracedSizes":
        """Calls are held to the trace's guards."""
        sizes, symbols.place = TracedSizes(symbols, traced.names), "forward"
        for guard in traced.guards:
            sizes.settle(guard)
        return sizes

    def is_open(self, value: Any) -> bool:
        return isinstance(value, SYMBOLIC) and self._is_open(value.node.expr)

    def is_batch(self, value: Any) -> bool:
        return isinstance(value, torch.SymInt) and self._sizes.get(value.node.expr) == BATCH

    def settle(self, expression: Any) -> None:
        """Holds calls to where a guard, or any other expression, is as it was when it was traced."""
        if not expression.free_symbols <= self._sizes.keys():
            raise SpecError("it depends on a value that is known only when the module runs")
        if not self._is_open(expression):
            self._narrow_batch(expression)
            return
        try:
            if expression.is_integer:
                self.symbols.settle(self._size(expression))
            else:
                self._decide(expression)
        except (NoSize, ValueError):
            for symbol in expression.free_symbols:
                self.symbols.settle(self._sizes[symbol])

    def number(self, value: Any) -> Any:
        """Settled, if it is symbolic."""
        if not (self.symbols and isinstance(value, SYMBOLIC)):
            return value
        self.settle(value.node.expr)
        return value.node.hint

    def extent(self, value: Any) -> Any:
        """Arithmetic on named sizes stays, and so does a multiple of the batch. The rest is settled."""
        if self.symbols and isinstance(value, torch.SymInt):
            with suppress(NoSize, ValueError):
                size = self._size(value.node.expr)
                if not has_batch(size) or size == BATCH * size.given(batch=1):
                    return extent(size)
        return self.number(value)

    def extents(self, tensor: Any) -> Extents:
        """With -1 for a size that depends on the data."""
        return tuple(-1 if has_free_unbacked_symbols(size) else self.extent(size) for size in tensor.shape)

    def as_tensor(self, writer: SpecWriter, value: Any) -> Tensor | float:
        """For a size that is an operand, as in `x / x.shape[-1] ** 0.5`."""
        operands: dict[str, Tensor] = {}

        def text(part: Any) -> str:
            kind = type(part).__name__
            if not self._is_open(part):
                self.settle(part)
                return f"({float(self._at_typical(part))!r})"
            if part.is_integer and not has_batch(size := self._size(part)):
                operands[name := f"size{len(operands)}"] = writer.number(extent(size))
                return f"{{{name}}}"
            if kind in _OPERATORS:
                return f"({f' {_OPERATORS[kind]} '.join(map(text, part.args))})"
            if kind != "ToFloat" and not kind.startswith("OpaqueUnaryFn_"):
                raise NoSize
            return f"{kind.partition('_')[2]}({text(*part.args)})"

        try:
            if (expr := text(value.node.expr)) == "{size0}":
                return operands["size0"]
        except (NoSize, ValueError):
            return self.number(value)  # type: ignore[no-any-return]
        with writer.giving(writer.wide, pinned=True):
            return formula(writer, expr, **operands)

    def _is_open(self, expression: Any) -> bool:
        return any(self._sizes.get(symbol, BATCH).is_open for symbol in expression.free_symbols)

    def _at_typical(self, expression: Any) -> Any:
        return expression.subs(
            {each: self.symbols.typical(self._sizes[each]) for each in expression.free_symbols}
        )

    def _size(self, expression: Any) -> Size:
        kind = type(expression).__name__
        if expression.is_Integer or expression in self._sizes:
            return Size.of(int(expression)) if expression.is_Integer else self._sizes[expression]
        if kind in _ROUNDINGS and isinstance(real := self._real(*expression.args), Real):
            return real.rounded(self.symbols, _ROUNDINGS[kind])
        if kind not in _ON_SIZES or not expression.is_integer:
            raise NoSize
        return Size.of(_ON_SIZES[kind](*map(self._size, expression.args)))

    def _real(self, expression: Any) -> Real | float:
        kind = type(expression).__name__
        if expression.is_number:
            return float(expression)
        if kind == "ToFloat":
            return self._real(*expression.args)
        if expression.is_integer and not has_batch(size := self._size(expression)):
            return Real(size, np.dtype(np.float64))
        if kind not in _ON_REALS or expression.is_integer:
            raise NoSize
        return reduce(partial(combined, self.symbols, _ON_REALS[kind]), map(self._real, expression.args))

    def _decide(self, guard: Any) -> None:
        kind = type(guard).__name__
        if kind in ("And", "Or", "Not"):
            deciding = [part for part in guard.args if bool(self._at_typical(part)) == (kind == "Or")]
            for part in deciding[:1] or guard.args:
                self.settle(part)
        elif not guard.is_Relational:
            raise NoSize
        elif kind in ("Equality", "Unequality"):
            self.symbols.equal(*self._sides(guard))
        else:
            self.symbols.less(*self._sides(guard)[:: 1 if guard.rel_op in ("<", ">=") else -1])

    def _sides(self, comparison: Any) -> tuple[Size | int, ...]:
        """Two whole numbers that compare as its own sides do."""
        if all(side.is_integer for side in comparison.args):
            return tuple(map(self._size, comparison.args))
        gap = combined(self.symbols, operator.sub, *map(self._real, comparison.args))
        return gap.rounded(self.symbols, "floor") + gap.rounded(self.symbols, "ceil"), 0

    def _narrow_batch(self, expression: Any) -> None:
        if not (batches := list(expression.free_symbols)):
            return
        unified = expression.xreplace(dict.fromkeys(batches[1:], batches[0]))

        def is_constant(first: int, last: int) -> bool:
            with suppress(Exception):  # PyTorch has no bounds for some functions
                return bool(bound_sympy(unified, {batches[0]: ValueRanges(first, last)}).is_singleton())
            return False

        if unified.free_symbols:
            self.symbols.narrow(is_constant)
