"""What an instruction's handler works with: it takes the modifiers and operands, and returns a function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from convgen.emulator.cohort import CONSTANT_REGISTERS, SPECIAL_REGISTERS, Cohort
from convgen.emulator.lanes import Fault, Lanes
from convgen.emulator.scalars import TYPES, UNSIGNED, Array, DType, bits_of
from convgen.emulator.syntax import Address, Entry, Immediate, Instruction, Operand, Register, Symbol, Vector

Registers = dict[int, Array]  # arrays are replaced, never changed, so that copies can share them
Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Array], None]
Run = Callable[[Cohort, Registers, Lanes], None]
Gate = Callable[[Cohort, Registers, Lanes], Lanes | None]  # returns the lanes that must wait
Handler = Callable[["Decoder"], Run]

HANDLERS: dict[str, list[tuple[tuple[str, ...], Handler]]] = {}


def handles(*names: str, types: tuple[str, ...] = ()) -> Callable[[Handler], Handler]:
    """Registers a handler for opcodes that start with a name, and that have one of the types if given."""

    def register(handler: Handler) -> Handler:
        for name in names:
            HANDLERS.setdefault(name, []).append((types, handler))
        return handler

    return register


def nothing(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
    """For instructions that only affect timing."""


@dataclass
class Names:
    """A kernel's registers by number. Special registers and addresses known only at launch are among them."""

    entry: Entry
    offsets: dict[str, int]  # of parameters, and of shared and local variables
    numbers: dict[str, int] = field(default_factory=dict)
    bits: dict[int, int] = field(default_factory=dict)  # of declared registers

    def number(self, name: str) -> int:
        return self.numbers.setdefault(name, len(self.numbers))

    def is_variable(self, name: str) -> bool:
        return any(variable.name == name for variable in self.entry.variables)


class Decoder:
    def __init__(self, instruction: Instruction, names: Names) -> None:
        self.instruction = instruction
        self.names = names
        self.name = ""
        self.modifiers = instruction.opcode.split(".")
        self.uses: list[int] = []
        self.defines: list[int] = []
        # A handler may set these.
        self.arrive: Run | None = None  # runs before the gate
        self.gate: Gate | None = None
        self.may_time_out = False  # the gate lets go when nothing else can run
        self.whole_warps = False  # every lane of a warp runs it together
        self.targets: list[int] | None = None  # where it jumps: nowhere, for an exit
        self.selector: Reader | None = None  # chooses among several targets

    def decode(self) -> Run:
        words = self.modifiers
        for length in range(min(len(words), 4), 0, -1):
            self.name, self.modifiers = ".".join(words[:length]), words[length:]
            for types, handler in HANDLERS.get(self.name, ()):
                if not types or any(word in types for word in self.modifiers):
                    run = handler(self)
                    if self.modifiers:
                        raise Fault(f"the modifier .{self.modifiers[0]} is not supported")
                    return run
        raise Fault("the instruction is not supported")

    def take(self, *options: str) -> str:
        """Removes and returns the first modifier that is one of these, or returns the empty string."""
        for position, modifier in enumerate(self.modifiers):
            if modifier in options:
                return self.modifiers.pop(position)
        return ""

    def need(self, *options: str) -> str:
        if taken := self.take(*options):
            return taken
        raise Fault(f"this form is not supported: it needs one of .{', .'.join(options)}")

    def ignore(self, *options: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in options]

    def operands(self, least: int, most: int | None = None) -> tuple[Operand, ...]:
        operands = self.instruction.operands
        if not least <= len(operands) <= (most or least):
            raise Fault(f"this form, with {len(operands)} operands, is not supported")
        return operands

    def items(self, operand: Operand, *counts: int) -> tuple[Operand, ...]:
        items = operand.items if isinstance(operand, Vector) else (operand,)
        if len(items) not in counts:
            raise Fault(f"an operand has {len(items)} parts, not {' or '.join(map(str, counts))}")
        return items

    def constant(self, operand: Operand, allowed: range | tuple[int, ...]) -> int:
        if (
            not isinstance(operand, Immediate)
            or not isinstance(operand.value, int)
            or operand.value not in allowed
        ):
            raise Fault(f"an operand must be a constant in {allowed}")
        return operand.value

    def register(self, operand: Operand, written: bool = False) -> int:
        if not isinstance(operand, Register):
            raise Fault(f"{operand.name if isinstance(operand, Symbol) else 'an operand'} is not a register")
        if operand.bits > 64:
            raise Fault("registers of more than 64 bits are not supported")
        number = self.names.number(operand.name)
        self.names.bits[number] = operand.bits
        (self.defines if written else self.uses).append(number)
        return number

    def source(self, operand: Operand, type_name: str) -> Reader:
        dtype = TYPES[type_name]
        (operand,) = self.items(operand, 1)
        if isinstance(operand, Symbol):
            return self._symbol(operand, dtype)
        if isinstance(operand, Immediate):
            value = _immediate(operand, dtype)
            return lambda registers: value
        number = self.register(operand)
        if self._width(operand, dtype) > dtype.itemsize:
            low = UNSIGNED[dtype.itemsize]
            return lambda registers: bits_of(registers[number]).astype(low).view(dtype)
        if isinstance(operand, Register) and operand.negated:
            return lambda registers: ~registers[number]
        return lambda registers: value if (value := registers[number]).dtype is dtype else value.view(dtype)

    def word(self, operand: Operand) -> Reader:
        """A 32-bit operand as it is held, of whatever type, so that it keeps its identity."""
        if isinstance(operand, Register) and operand.bits == 32:
            return itemgetter(self.register(operand))
        return self.source(operand, "b32")

    def target(self, operand: Operand, type_name: str) -> Writer:
        """A narrower value is extended to the register's width, with its sign if the type has one."""
        (operand,) = self.items(operand, 1)
        if isinstance(operand, Symbol) and operand.name == "_":
            return lambda registers, value: None
        dtype = TYPES[type_name]
        number = self.register(operand, written=True)
        width = self._width(operand, dtype)
        if width == dtype.itemsize:
            return lambda registers, value: registers.__setitem__(number, value)
        extended = dtype if dtype.kind == "i" else UNSIGNED[dtype.itemsize]
        return lambda registers, value: registers.__setitem__(
            number, value.view(extended).astype(UNSIGNED[width])
        )

    def address(self, operand: Operand) -> Reader:
        """As int64. A 32-bit address wraps round."""
        if not isinstance(operand, Address):
            raise Fault("an operand is not an address")
        if isinstance(operand.base, Register) and operand.base.bits == 32:
            short, step = self.source(operand.base, "u32"), np.uint32(operand.offset % 2**32)
            return lambda registers: (short(registers) + step).astype(np.int64)
        base, offset = self.source(operand.base, "s64"), _immediate(Immediate(operand.offset), TYPES["s64"])
        return (lambda registers: base(registers) + offset) if operand.offset else base

    def compute(self, function: Callable[..., Array], result: str, *inputs: str) -> Run:
        """The usual instruction: the first operand becomes a function of the others, of these types."""
        target, *operands = self.operands(1 + len(inputs))
        write = self.target(target, result)
        sources = [self.source(operand, name) for operand, name in zip(operands, inputs, strict=True)]
        match sources:
            case [a]:
                return lambda cohort, r, lanes: write(r, function(a(r)))
            case [a, b]:
                return lambda cohort, r, lanes: write(r, function(a(r), b(r)))
            case [a, b, c]:
                return lambda cohort, r, lanes: write(r, function(a(r), b(r), c(r)))
        return lambda cohort, r, lanes: write(r, function(*[source(r) for source in sources]))

    def _width(self, operand: Operand, dtype: DType) -> int:
        assert isinstance(operand, Register)
        if (operand.bits == 1) != (dtype.kind == "b") or -(-operand.bits // 8) < dtype.itemsize:
            raise Fault(f"the register {operand.name} does not suit the instruction's type")
        return -(-operand.bits // 8)

    def _symbol(self, symbol: Symbol, dtype: DType) -> Reader:
        known = self.names.offsets.get(symbol.name, CONSTANT_REGISTERS.get(symbol.name))
        if known is not None:
            value = _immediate(Immediate(known + symbol.offset), dtype)
            return lambda registers: value
        if symbol.name not in SPECIAL_REGISTERS and not self.names.is_variable(symbol.name):
            raise Fault(f"the name {symbol.name} is not declared, or not supported")
        number, offset = self.names.number(symbol.name), _immediate(Immediate(symbol.offset), dtype)
        self.uses.append(number)
        return lambda registers: registers[number].astype(dtype) + offset


def _immediate(immediate: Immediate, dtype: DType) -> Array:
    value = immediate.value
    if dtype.kind == "b" or (dtype.kind == "f" and not immediate.is_bits):
        return np.full(
            (1, 1), value % 2**64 if isinstance(value, int) and abs(value) > 2**63 else value, dtype
        )
    if isinstance(value, float):
        raise Fault(f"{value} does not suit the instruction's type")
    return np.full((1, 1), value % 256**dtype.itemsize, UNSIGNED[dtype.itemsize]).view(dtype)
