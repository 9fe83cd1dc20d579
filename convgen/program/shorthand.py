"""A program's sizes as short text, in which each part that recurs has a name.

The syntax is that of `str(size)`, and `/` rounds downwards. The C launcher and the manifest both use it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import count, pairwise

from convgen.ir.shapes import is_open
from convgen.ir.size import Size
from convgen.ir.size_parts import Parts, is_of_named_sizes, leads_with_minus, parts_of
from convgen.program.records import Program, Role, per_sample

_ONE_TERM = ("", "min", "max", "ceil_div")


class Shorthand:
    """`sizes` lists what will be written, with repeats. `spelling` replaces the names of named sizes."""

    def __init__(
        self, program: Program, sizes: Iterable[Size], spelling: Mapping[str, str] | None = None
    ) -> None:
        self.definitions: dict[str, str] = {}  # each uses only those before it
        self._spelling = spelling or {each.name: each.name for each in program.sizes}
        self._names: dict[Size, str] = {}
        self._uses = Counter[Size]()

        buffers = (buffer for buffer in program.buffers.values() if buffer.role is Role.WORKSPACE)
        starts = [per_sample(offset) for offset in dict.fromkeys(buffer.offset for buffer in buffers)]
        starts.sort(key=lambda start: int(start.typical))
        # A slot starts where the one before it ends.
        self._sums = {b: Parts("+", (a, b - a)) for a, b in pairwise(starts) if a}
        shapes = (group.result.shape for group in program.groups)
        extents = dict.fromkeys(Size.of(size) for shape in shapes for size in shape if is_open(size))
        self._stems = {size: self._stem_of_extent(size) for size in extents} | dict.fromkeys(starts, "offset")
        multiples = {size // size.factor: size.factor for size in sorted(extents, key=lambda s: -s.factor)}
        self._parts_of = cache(lambda size: parts_of(size, multiples))

        sizes = list(sizes)
        for size in sizes:
            self._count(size)
        for size in (*(size for size in self._stems if size in self._uses), *dict.fromkeys(sizes)):
            self(size)

    def __call__(self, size: Size) -> str:
        if size not in self._names:
            text = self._written_out(size)
            if not (self._may_be_named(size) and (size in self._stems or self._uses[size] > 1)):
                return text
            self._names[size] = self._new_name(size)
            self.definitions[self._names[size]] = text
        return self._names[size]

    def factor(self, size: Size) -> str:
        """To stand in a product."""
        return self._operand(size, (*_ONE_TERM, "*"))

    def _parts(self, size: Size) -> Parts:
        return self._sums.get(size) or self._parts_of(size)

    def _count(self, size: Size) -> None:
        self._uses[size] += 1
        if self._uses[size] == 1 or not self._may_be_named(size):
            parts = self._parts(size)
            for operand in parts.operands:
                self._count(-operand if parts.symbol == "+" and leads_with_minus(operand) else operand)

    def _may_be_named(self, size: Size) -> bool:
        parts = self._parts(size)
        is_a_multiple = parts.symbol == "*" and parts.operands[-1].is_constant
        return bool(parts.symbol) and is_of_named_sizes(size) and (size in self._stems or not is_a_multiple)

    def _written_out(self, size: Size) -> str:
        match self._parts(size):
            case Parts(""):
                return self._spelling.get(str(size), str(size))
            case Parts("+", summands):
                signed = (
                    f" - {self.factor(-each)}" if leads_with_minus(each) else f" + {self(each)}"
                    for each in summands
                )
                return "".join(signed).removeprefix(" + ").lstrip()
            case Parts("*", factors):
                return " * ".join(map(self.factor, factors))
            case Parts("/" | "%" as symbol, (left, right)):
                return f"{self.factor(left)} {symbol} {self._operand(right, _ONE_TERM)}"
            case call:
                return f"{call.symbol}({', '.join(map(self, call.operands))})"

    def _operand(self, size: Size, bare: tuple[str, ...]) -> str:
        text = self(size)
        return text if size in self._names or self._parts(size).symbol in bare else f"({text})"

    def _stem_of_extent(self, size: Size) -> str:
        first, *others = size.names
        return "extent" if others else self._spelling[first].rstrip("_")

    def _new_name(self, size: Size) -> str:
        stems = {"*": "cells", "ceil_div": "tiles", "max": "largest"}
        stem = self._stems.get(size) or stems.get(self._parts(size).symbol, "size")
        # The input has the first extent, and the first slot starts at 0.
        names = (f"{stem}_{number}" for number in count(2 if size in self._stems else 1))
        return next(n for n in names if n not in self.definitions and n not in self._spelling.values())
