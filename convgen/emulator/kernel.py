"""A kernel made ready to run: decoded once, and cut into segments that threads pass through together."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from convgen.emulator import flow, instructions, shared  # noqa: F401  (instructions registers the handlers)
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Gate, Names, Reader, Registers, Run
from convgen.emulator.flow import Segment, Step
from convgen.emulator.lanes import Fault, Lanes, in_warps
from convgen.emulator.parser import parse
from convgen.emulator.scalars import bits_of
from convgen.emulator.syntax import Entry, Instruction, Variable
from convgen.errors import KernelFault


@dataclass
class Kernel:
    entry: Entry
    names: Names
    segments: list[Segment]  # the entry comes first
    parameters_size: int
    static_shared_end: int
    dynamic_shared_start: int
    local_size: int
    copies_in_bulk: bool


@lru_cache(maxsize=64)
@np.errstate(over="ignore")  # a constant too large for its type is infinite
def load(ptx: str, kernel_name: str) -> Kernel:
    entry = parse(ptx, kernel_name)
    offsets: dict[str, int] = {}
    operands = [operand for instruction in entry.instructions for operand in instruction.operands]
    named = {getattr(getattr(operand, "base", operand), "name", "") for operand in operands}
    sized = [variable for variable in entry.variables if variable.size and variable.name in named]
    static_end = _lay_out([v for v in sized if v.space == "shared"], shared.BASE, offsets)
    local_size = _lay_out([v for v in sized if v.space == "local"], 0, offsets)
    parameters_size = _lay_out(entry.parameters, 0, offsets)
    dynamic = [variable for variable in entry.variables if variable.space == "shared" and not variable.size]
    dynamic_start = _round_up(static_end, max([16, *(variable.alignment for variable in dynamic)]))
    offsets |= {variable.name: dynamic_start for variable in dynamic}
    names = Names(entry, offsets)
    segments = flow.analyse(_segments(entry, names))
    in_bulk = any(instruction.opcode.startswith("cp.async.bulk") for instruction in entry.instructions)
    return Kernel(entry, names, segments, parameters_size, static_end, dynamic_start, local_size, in_bulk)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _lay_out(variables: list[Variable], end: int, offsets: dict[str, int]) -> int:
    """Places variables one after another, and returns where they end."""
    for variable in variables:
        offsets[variable.name] = _round_up(end, variable.alignment)
        end = offsets[variable.name] + variable.size
    return end


def _segments(entry: Entry, names: Names) -> list[Segment]:
    """A segment ends at a branch. A new one starts at a label, and wherever threads may have to wait."""
    labelled = {index: Segment() for index in entry.labels.values()}
    segments = [Segment()]
    converged = False

    def begin(segment: Segment) -> None:
        last = segments[-1]
        if last.targets is None or last.condition:
            last.next = segment
        segments.append(segment)

    ending = Instruction("ret", (), None, entry.instructions[-1].ptx_line if entry.instructions else 0, ())
    for index, instruction in enumerate([*entry.instructions, ending]):
        if index in labelled or segments[-1].targets is not None:
            begin(labelled.get(index) or Segment())
            converged = False
        decoder = Decoder(instruction, names)
        try:
            run = decoder.decode()
            guard = decoder.source(instruction.guard, "pred") if instruction.guard else None
        except Fault as fault:
            raise KernelFault(f"kernel {entry.name}: {instruction}: {fault}") from None
        # Where the guard is false, the old value lives on.
        uses = decoder.uses + decoder.defines if guard else decoder.uses
        if decoder.arrive:
            segments[-1].steps.append(
                Step(_guarded(decoder.arrive, guard, []), instruction, uses, [], counted=False)
            )
        if decoder.gate:
            begin(Segment(gate=_guarded_gate(decoder.gate, guard), may_time_out=decoder.may_time_out))
            converged = False
        elif decoder.whole_warps and not converged:
            begin(Segment(gate=_gather_warps))
            converged = True
        segment = segments[-1]
        segment.steps.append(Step(_guarded(run, guard, decoder.defines), instruction, uses, decoder.defines))
        if decoder.targets is not None:
            segment.targets = [labelled[target] for target in decoder.targets]
            segment.condition, segment.selector = guard, decoder.selector
    return segments


def _gather_warps(cohort: Cohort, registers: Registers, lanes: Lanes) -> Lanes | None:
    if lanes.whole_warps:
        return None
    incomplete = in_warps(cohort.alive & ~lanes.mask).any(axis=2)
    return lanes.where(np.repeat(incomplete, 32, axis=1))


def _guarded(run: Run, guard: Reader | None, defines: list[int]) -> Run:
    if guard is None:
        return run

    def guarded(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        condition = guard(registers)
        chosen = lanes.where(condition)
        if chosen is lanes:
            run(cohort, registers, lanes)
        elif chosen:
            before = [registers[number] for number in defines]
            run(cohort, registers, chosen)
            for number, old in zip(defines, before, strict=True):
                registers[number] = np.where(condition, bits_of(registers[number]), bits_of(old))

    return guarded


def _guarded_gate(gate: Gate, guard: Reader | None) -> Gate:
    if guard is None:
        return gate

    def guarded(cohort: Cohort, registers: Registers, lanes: Lanes) -> Lanes | None:
        chosen = lanes.where(guard(registers))
        return gate(cohort, registers, chosen) if chosen else None

    return guarded
