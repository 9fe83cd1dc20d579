"""The host code that launches a program from C, and its header."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from convgen.emit.c_names import c_names
from convgen.emit.render import render
from convgen.ir.named_sizes import Rule
from convgen.ir.size import BATCH, Size
from convgen.program.records import (
    ALIGNMENT,
    Argument,
    Buffer,
    Divisor,
    Pointer,
    Program,
    Region,
    Role,
    TensorMap,
    per_sample,
)
from convgen.program.shorthand import Shorthand
from convgen.program.target import target_named


def launcher_text(program: Program) -> str:
    return render("export/launcher.cu.j2", program=program, host=_host_of(program), alignment=ALIGNMENT)


def header_text(program: Program) -> str:
    return render("export/net.h.j2", program=program, host=_host_of(program), alignment=ALIGNMENT)


def shape_text(program: Program, region: Region) -> str:
    """For a comment."""
    extents = map(str, (BATCH if program.follows_batch(region) else region.shape[0], *region.shape[1:]))
    return " x ".join(text if text.isdigit() or text.isidentifier() else f"({text})" for text in extents)


def nvcc_options(arch: str) -> str:
    """An architecture's own instructions have no portable PTX, which a plain -arch would also try to make."""
    target = target_named(arch)
    code = target.instruction_set
    own = f"-gencode arch={code.replace('sm_', 'compute_')},code={code}"
    return "-std=c++17 " + (own if target.features.own_instruction_set else f"-arch={code}")


@dataclass(frozen=True)
class _Edge:
    """An input or an output. A user's name for it may be any text, so in C it goes by its position."""

    parameter: str
    name: str
    region: Region
    bytes: Size
    written: bool


@dataclass(frozen=True)
class _Host:
    """A program in the terms of C."""

    program: Program

    @cached_property
    def edges(self) -> list[_Edge]:
        program = self.program
        return [
            _Edge(
                f"{role}_{position}" if len(regions) > 1 else role,
                name,
                region,
                program.buffers[region.start.buffer].size,
                role is Role.OUTPUT,
            )
            for role, regions in ((Role.INPUT, program.inputs), (Role.OUTPUT, program.outputs))
            for position, (name, region) in enumerate(regions.items())
        ]

    @property
    def nvcc_options(self) -> str:
        return nvcc_options(self.program.arch)

    @property
    def capability(self) -> int:
        return target_named(self.program.arch).capability

    @property
    def shared_bytes(self) -> dict[str, int]:
        """Of each kernel that has dynamic shared memory."""
        return {launch.kernel: launch.shared_bytes for launch in self.program.launches if launch.shared_bytes}

    @property
    def has_maps(self) -> bool:
        return any(isinstance(argument, TensorMap) for argument in self._arguments)

    @property
    def has_divisors(self) -> bool:
        return any(isinstance(argument, Divisor) for argument in self._arguments)

    @cached_property
    def names(self) -> dict[str, str]:
        """What C calls each named size."""
        return c_names([each.name for each in self.program.sizes], self.program.name)

    @staticmethod
    def is_map(argument: object) -> bool:
        return isinstance(argument, TensorMap)

    def expression(self, value: Pointer | Divisor | Size | int) -> str:
        """In terms of `sm_count`, a chunk's `batch` and edges, and the `slots` of the workspace."""
        if isinstance(value, Divisor):
            return f"divisor_of({self._text(value.divisor)})"
        return self._address(value) if isinstance(value, Pointer) else self._text(Size.of(value))

    def converted(self, size: Size | int, c_type: str) -> str:
        return self.expression(size)

    def at_batch(self, size: Size, batch: str) -> str:
        """For a size that is so much for each sample."""
        return str(size.given(batch=Size.named(batch)))

    def shape(self, region: Region) -> str:
        return self.spelt(shape_text(self.program, region))

    def spelt(self, text: Rule | str) -> str:
        """With C's names for the named sizes."""
        return re.sub(r"\w+", lambda word: self.names.get(word[0], word[0]), str(text))

    @property
    def _arguments(self) -> Iterator[Argument]:
        return (argument for launch in self.program.launches for argument in launch.arguments)

    def _text(self, size: Size) -> str:
        return str(size)

    def _offset(self, buffer: Buffer, within: int) -> str:
        return self.at_batch(buffer.offset + within, "slots")

    def _address(self, pointer: Pointer) -> str:
        buffer = self.program.buffers[pointer.buffer]
        if buffer.role in (Role.INPUT, Role.OUTPUT):
            base = next(edge.parameter for edge in self.edges if edge.region.start.buffer == buffer.name)
        else:
            base = "weights" if buffer.role is Role.WEIGHTS else "workspace"
        return f"{base} + {self._offset(buffer, pointer.offset)}" if buffer.offset or pointer.offset else base


class _InC(Shorthand):
    def _written_out(self, size: Size) -> str:
        """A number that C could not hold is too large to be known, as a result would be."""
        return "Int::LIMIT" if size.is_constant and abs(int(size)) >= 2**62 else super()._written_out(size)


class _HostOfNamedSizes(_Host):
    """Its numbers are `Int`s, which divide as Python's do and cannot overflow."""

    @cached_property
    def short(self) -> Shorthand:
        return _InC(self.program, self._written_sizes(), self.names)

    def converted(self, size: Size | int, c_type: str) -> str:
        return str(size) if Size.of(size).is_constant else f"{c_type}({self.expression(size)})"

    def at_batch(self, size: Size, batch: str) -> str:
        carried = size.given(batch=0)
        return f"{batch} * {self.short.factor(per_sample(size))}" + f" + {carried}" * bool(carried)

    def per_sample(self, size: Size) -> str:
        return self._text(per_sample(size))

    def own_axes(self, edge: _Edge) -> list[str]:
        """All but the batch, where that is open."""
        return [
            self.expression(size) for size in edge.region.shape[self.program.follows_batch(edge.region) :]
        ]

    def _text(self, size: Size) -> str:
        return self.short(size)

    def _offset(self, buffer: Buffer, within: int) -> str:
        if buffer.offset.is_constant:
            return self.short.factor(buffer.offset + within)
        start = self.at_batch(buffer.offset, "slots")
        return f"{start} + {self.short.factor(Size.of(within))}" if within else start

    def _written_sizes(self) -> Iterator[Size]:
        program = self.program
        for rule in program.sizes.all_rules:
            yield from (rule.left, rule.right)
        yield Size.of(program.max_batch)
        yield from map(per_sample, (program.workspace, program.zeroed))
        for edge in self.edges:
            yield per_sample(edge.bytes)
            yield from map(Size.of, edge.region.shape if edge.written else ())
        yield from (launch.grid for launch in program.launches)
        for argument in self._arguments:
            yield from map(Size.of, self._sizes_in(argument))

    def _sizes_in(self, argument: Argument) -> list[Size | int]:
        if isinstance(argument, TensorMap):
            corners = (*argument.lower_corner, *argument.upper_corner)
            return [*self._sizes_in(argument.base), *argument.sizes, *argument.strides, *corners]
        if isinstance(argument, Pointer):
            start = self.program.buffers[argument.buffer].offset
            return [start if start.is_constant else per_sample(start), argument.offset]
        return [argument.divisor if isinstance(argument, Divisor) else argument]


def _host_of(program: Program) -> _Host:
    return _HostOfNamedSizes(program) if program.sizes else _Host(program)
