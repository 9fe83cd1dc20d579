"""What the parser makes of PTX: kernels, variables, instructions and operands."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Register(NamedTuple):
    name: str  # unique within its kernel, whatever scope declared it
    bits: int  # 1 for a predicate
    negated: bool = False


class Immediate(NamedTuple):
    value: int | float
    is_bits: bool = False  # a float written as its bit pattern, such as 0f3F800000


class Symbol(NamedTuple):
    """A variable, a label, a special register, or `_` for a result that is thrown away."""

    name: str
    offset: int = 0


class Vector(NamedTuple):
    """`{a, b}`, or the pair of destinations `d|p`."""

    items: tuple["Operand", ...]


class Address(NamedTuple):
    base: "Operand"
    offset: int
    coordinates: tuple["Operand", ...] = ()  # into the tensor whose map is at this address


Operand = Register | Immediate | Symbol | Vector | Address


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    operands: tuple[Operand, ...]
    guard: Register | None
    ptx_line: int
    source_lines: tuple[int, ...]  # in the CUDA: in the kernel, and then in each function inlined there

    @property
    def source_line(self) -> int:
        return self.source_lines[0] if self.source_lines else 0

    def __str__(self) -> str:
        source = f"source line {self.source_line}, " if self.source_line else ""
        return f"`{self.opcode}` ({source}PTX line {self.ptx_line})"


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    size: int  # 0 for dynamic shared memory
    alignment: int
    initial: bytes = b""


@dataclass
class Entry:
    """One kernel."""

    name: str
    parameters: list[Variable]
    variables: list[Variable]  # the module's, then its own
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to the index of the next instruction
    branch_tables: dict[str, list[str]] = field(default_factory=dict)
    block_limits: dict[str, tuple[int, ...]] = field(default_factory=dict)  # maxntid and reqntid
