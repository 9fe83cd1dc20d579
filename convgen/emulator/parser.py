"""Reads one kernel out of a PTX module."""

import re
import struct
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from convgen.emulator.syntax import (
    Address,
    Entry,
    Immediate,
    Instruction,
    Operand,
    Register,
    Symbol,
    Variable,
    Vector,
)
from convgen.errors import KernelFault

NAME = r"[A-Za-z_$%][\w$]*"
INTEGER = r"(?:0[xX][0-9a-fA-F]{1,16}|\d{1,20})U?"
COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)  # strings go too: none has an effect
HEADER = re.compile(rf"\.entry\s+({NAME})\s*(?:\(([^)]*)\))?([^{{;]*)\{{")
MODULE_VARIABLE = re.compile(
    r"^(?:\.(?:extern|visible|weak|common)\s+)*(\.(?:global|const|shared)\s[^;]*);", re.M
)
VARIABLE = re.compile(
    rf"\.(?P<space>\w+)(?P<qualifiers>(?:\s*\.align\s+\d{{1,5}}|\s*\.\w+\b)+)\s+(?P<name>{NAME})\s*"
    r"(?P<extents>(?:\[\d{0,10}\])*)\s*(?:=(?P<initial>.*))?",
    re.DOTALL,
)
STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|(?P<location>\.loc\s[^\n]*)|(?P<label>{NAME})\s*:(?!:)|(?P<directive>\.[^;]*);"
    rf"|(?:@(?P<guard>!?{NAME})\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);|;)"
)
LOCATION = re.compile(
    r"\.loc\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})(?:.*inlined_at\s+(\d+)\s+(\d{1,9})\s+(\d+))?"
)
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
REGISTER = re.compile(rf"({NAME})(?:<(\d{{1,9}})>)?")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}(?:\s*\|[^,]*)?|[^,\s][^,]*")
DISPLACED = re.compile(rf"({NAME}(?:\.[xyz])?|{INTEGER})\s*(?:\+\s*(-?{INTEGER})|(-\s*{INTEGER}))?")
TYPE = re.compile(r"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?")
MAX_INLINING = 32


class Malformed(Exception):
    """A statement cannot be read. The parser adds where it stands."""


@dataclass
class Scope:
    """The names declared between a pair of braces. Inline assembly declares the same ones many times."""

    parent: "Scope | None"
    suffix: str
    names: dict[str, Operand] = field(default_factory=dict)
    families: dict[str, tuple[int, int]] = field(default_factory=dict)  # %r<9>: count and bits

    def resolve(self, name: str) -> Operand:
        stem = name.rstrip("0123456789")
        number = name[len(stem) :]
        scope: Scope | None = self
        while scope:
            if name in scope.names:
                return scope.names[name]
            count, bits = scope.families.get(stem, (0, 0))
            if 0 < len(number) < 10 and int(number) < count:
                return scope.names.setdefault(name, Register(name + scope.suffix, bits))
            scope = scope.parent
        return Symbol(name)


class Module(NamedTuple):
    text: str  # without its comments
    headers: dict[str, tuple[re.Match[str], int]]  # of each kernel, with the line on which it ends
    variables: tuple[str, ...]


@lru_cache(maxsize=4)
def _module(ptx: str) -> Module:
    """All that costs a pass over the whole text, so that a net's many kernels share it."""
    text = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    headers, line, counted = {}, 1, 0
    for header in HEADER.finditer(text):
        line, counted = line + text.count("\n", counted, header.end()), header.end()
        headers[header[1]] = header, line
    return Module(text, headers, tuple(MODULE_VARIABLE.findall(text)))


@lru_cache(maxsize=4)
def _module_variables(declarations: tuple[str, ...]) -> tuple[Variable, ...]:
    """Their tables can be long, and every kernel of a net has them all."""
    return tuple(map(_variable, declarations))


def parse(ptx: str, kernel_name: str) -> Entry:
    text, headers, variables = _module(ptx)
    if kernel_name not in headers:
        raise KernelFault(f"the PTX has no kernel {kernel_name!r}; it has {', '.join(headers) or 'none'}")
    header, line = headers[kernel_name]
    try:
        parameters = [_variable(part) for part in (header[2] or "").split(",") if part.strip()]
        entry = Entry(kernel_name, parameters, list(_module_variables(variables)))
        for limit, extents in re.findall(r"\.(maxntid|reqntid)([\d\s,]+)", header[3]):
            entry.block_limits[limit] = tuple(_integer(extent) for extent in extents.split(","))
    except Malformed as error:
        raise KernelFault(f"kernel {kernel_name}: {error}") from None
    _read_body(entry, text, header.end(), line)
    return entry


def _read_body(entry: Entry, text: str, position: int, line: int) -> None:
    scope: Scope | None = Scope(None, "")
    counted = position
    source_lines: tuple[int, ...] = ()
    callers: dict[tuple[str, ...], tuple[int, ...]] = {}
    # Operands wait until the end, because a branch may name a label further down.
    statements: list[tuple[re.Match[str], Scope, int, tuple[int, ...]]] = []
    tables: list[tuple[str, str, Scope]] = []
    label = ""
    try:
        while scope:
            statement = STATEMENT.match(text, position)
            if not statement:
                rest = text[position:].lstrip()
                line = text.count("\n", 0, len(text) - len(rest)) + 1
                raise Malformed(f"cannot read {rest[:40]!r}" if rest else "the kernel has no closing brace")
            position = statement.end()
            line, counted = line + text.count("\n", counted, position), position
            if statement["opcode"]:
                statements.append((statement, scope, line, source_lines))
            elif statement["location"]:
                source_lines = _source_lines(statement["location"], callers)
            elif statement["brace"]:
                scope = Scope(scope, f"@{position}") if statement["brace"] == "{" else scope.parent
            elif statement["label"]:
                label = statement["label"] + scope.suffix
                scope.names[statement["label"]] = Symbol(label)
                entry.labels[label] = len(statements)
            elif directive := statement["directive"]:
                if directive.startswith(".branchtargets"):
                    tables.append((label, directive.removeprefix(".branchtargets"), scope))
                else:
                    _declare(directive, entry, scope)
        for label, targets, owner in tables:
            entry.branch_tables[label] = [_label(target, owner) for target in targets.split(",")]
        for statement, owner, line, source_lines in statements:
            opcode = statement["opcode"]
            operands = () if opcode.startswith("call") else _operands(statement["operands"], owner)
            guard = _predicate(statement["guard"], owner) if statement["guard"] else None
            entry.instructions.append(Instruction(opcode, operands, guard, line, source_lines))
    except Malformed as error:
        raise KernelFault(f"kernel {entry.name}, PTX line {line}: {error}") from None


def _source_lines(directive: str, callers: dict[tuple[str, ...], tuple[int, ...]]) -> tuple[int, ...]:
    """A location names only its own caller, whose location came earlier."""
    location = LOCATION.match(directive)
    if not location:
        raise Malformed(f"cannot read {directive!r}")
    here, caller = location.groups()[:3], location.groups()[3:]
    outer = callers.get(caller, (int(caller[1]),)) if caller[1] else ()
    callers[here] = (*outer[:MAX_INLINING], int(here[1]))
    return callers[here]


def _declare(directive: str, entry: Entry, scope: Scope) -> None:
    if registers := REGISTERS.fullmatch(directive):
        bits = 1 if registers[1] == "pred" else _bits(registers[1])
        for part in registers[2].split(","):
            register = REGISTER.fullmatch(part.strip())
            if not register:
                raise Malformed(f"cannot read the register {part.strip()!r}")
            if register[2]:
                scope.families[register[1]] = (int(register[2]), bits)
            else:
                scope.names[register[1]] = Register(register[1] + scope.suffix, bits)
    elif directive.startswith((".shared", ".local")):
        entry.variables.append(_variable(directive))
    elif directive.startswith(".param"):  # it belongs to a call, which is refused if it is reached
        scope.names[_variable(directive).name] = Immediate(0)
    elif not directive.startswith(".pragma"):
        raise Malformed(f"the directive {directive.split()[0]} is not supported")


def _bits(type_name: str) -> int:
    match = TYPE.fullmatch(type_name)
    if not match:
        raise Malformed(f"the type .{type_name} is not supported")
    return int(match[1]) * (2 if match[2] else 1)


def _variable(text: str) -> Variable:
    match = VARIABLE.fullmatch(text.strip())
    types = (
        [word for word in re.findall(r"\w+", match["qualifiers"]) if TYPE.fullmatch(word)] if match else []
    )
    if not match or len(types) != 1:
        raise Malformed(f"cannot read the declaration {text.strip()[:60]!r}")
    width = _bits(types[0]) // 8
    values = [value.strip() for value in re.split(r"[{},]", match["initial"] or "") if value.strip()]
    initial = b"".join(_encode(_immediate(value), types[0]) for value in values)
    size = width
    for extent in re.findall(r"\[(\d*)\]", match["extents"]):
        size *= int(extent or 0)
    # After .ptr, an alignment describes what the parameter points to.
    stated = re.search(r"\.align\s+(\d+)", match["qualifiers"].partition(".ptr")[0])
    alignment = max(int(stated[1]), 1) if stated else width
    return Variable(match["name"], match["space"], max(size, len(initial)), alignment, initial)


def _encode(immediate: Immediate, type_name: str) -> bytes:
    width = _bits(type_name) // 8
    if isinstance(immediate.value, int):
        return (immediate.value % (1 << 8 * width)).to_bytes(width, "little")
    if type_name not in ("f32", "f64") or (width == 4 and abs(immediate.value) > 3.4e38):
        raise Malformed(f"{immediate.value} is no .{type_name}")
    return struct.pack("<f" if width == 4 else "<d", immediate.value)


def _operands(text: str, scope: Scope) -> tuple[Operand, ...]:
    return tuple(_operand(part.strip(), scope) for part in OPERAND.findall(text))


def _operand(text: str, scope: Scope) -> Operand:
    if text in scope.names:
        return scope.names[text]
    if text.startswith("[") and text.endswith("]"):
        place, _, coordinates = text[1:-1].partition(",")
        base, offset = _displaced(place, scope)
        return Address(base, offset, _items(coordinates.strip().strip("{}"), scope))
    if "|" in text:
        return Vector(tuple(_operand(part.strip(), scope) for part in text.split("|")))
    if text.startswith("{") and text.endswith("}"):
        return Vector(_items(text[1:-1], scope))
    return _scalar(text, scope)


def _items(text: str, scope: Scope) -> tuple[Operand, ...]:
    return tuple(_scalar(part.strip(), scope) for part in text.split(",")) if text else ()


def _scalar(text: str, scope: Scope) -> Operand:
    if text.startswith("!"):
        return _predicate(text, scope)
    if text[:1] in "-0123456789":
        return _immediate(text)
    base, offset = _displaced(text, scope)
    if offset and not isinstance(base, Symbol):
        raise Malformed(f"cannot read the operand {text!r}")
    return base._replace(offset=offset) if isinstance(base, Symbol) else base


def _displaced(text: str, scope: Scope) -> tuple[Operand, int]:
    match = DISPLACED.fullmatch(text.strip())
    if not match:
        raise Malformed(f"cannot read the operand {text!r}")
    base = _immediate(match[1]) if match[1][0].isdigit() else scope.resolve(match[1])
    displacement = match[2] or match[3]
    return base, _integer(displacement) if displacement else 0


def _predicate(text: str, scope: Scope) -> Register:
    register = scope.resolve(text.removeprefix("!").strip())
    if not isinstance(register, Register) or register.bits != 1:
        raise Malformed(f"{text!r} is not a predicate")
    return register._replace(negated=text.startswith("!"))


def _label(text: str, scope: Scope) -> str:
    symbol = scope.resolve(text.strip())
    if not isinstance(symbol, Symbol):
        raise Malformed(f"{text.strip()!r} is not a label")
    return symbol.name


def _immediate(text: str) -> Immediate:
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return Immediate(int(text[2:], 16), is_bits=True)
    if re.fullmatch(r"-?\d+\.\d*(?:[eE][-+]?\d+)?", text):
        return Immediate(float(text))
    return Immediate(_integer(text))


def _integer(text: str) -> int:
    digits = "".join(text.split()).removesuffix("U")
    try:
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    except ValueError:
        raise Malformed(f"cannot read the number {text!r}") from None
