"""Runs a cohort to its end.

Threads at the same place form a strand, which has registers of its own. So arithmetic needs no masks, and
a value that is uniform within a strand stays small. The strand of lowest rank that can run goes first, and
strands that meet are merged.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from convgen.emulator.clocks import Kind
from convgen.emulator.cohort import Cohort, coordinates
from convgen.emulator.decoder import Registers
from convgen.emulator.flow import Segment
from convgen.emulator.kernel import Kernel
from convgen.emulator.lanes import BLOCK_SHIFT, IN_BLOCK, Fault, Lanes, compact
from convgen.emulator.scalars import UNSIGNED, bits_of
from convgen.errors import KernelFault

MAX_STEPS = 30_000_000  # stamps have room for a little more
MAX_TIMEOUTS = 16  # waits that give up, with nothing else happening, before it is called a deadlock


@dataclass(eq=False, slots=True)
class Strand:
    segment: Segment
    registers: Registers
    lanes: Lanes
    blocked_since: int = -1  # the cohort's count of events when it last found its gate shut


class Scheduler:
    def __init__(self, kernel: Kernel, cohort: Cohort, executed: Counter[Segment]) -> None:
        self.kernel = kernel
        self.cohort = cohort
        self.executed = executed  # warps through each segment
        self.strands: list[Strand] = []
        self.timeouts: Counter[int] = Counter()
        self.lanes = Lanes(cohort.alive, cohort.shape[0])  # those that ran last

    def run(self) -> None:
        self._enter(self.kernel.segments[0], self._first_registers(), self.lanes)
        try:
            while self.strands:
                self._advance(self._choose())
            self._check_loads_were_awaited()
        except Fault as fault:
            place = self._place(int(self.lanes.ids[0]) if fault.lane is None else fault.lane)
            name, instruction = self.kernel.entry.name, self.cohort.instruction
            raise KernelFault(f"kernel {name}, {place}, at {instruction}: {fault}") from None

    def _first_registers(self) -> Registers:
        """A register may be read before it is written, as CUTLASS does. It holds poison."""
        registers, names = {}, self.kernel.names
        live = self.kernel.segments[0].live
        for name, number in names.numbers.items():
            if live >> number & 1:
                bits = names.bits.get(number)
                if bits is None:
                    registers[number] = self.cohort.special_register(name)
                else:
                    registers[number] = np.full(
                        (1, 1), 2**bits - 1, bool if bits == 1 else UNSIGNED[bits // 8]
                    )
        return registers

    def _choose(self) -> Strand:
        """Takes the next strand to run out of the list."""
        cohort = self.cohort
        self.strands.sort(key=lambda strand: strand.segment.rank)
        events = cohort.events
        for strand in self.strands:
            segment, lanes = strand.segment, strand.lanes
            if strand.blocked_since == cohort.events:
                continue
            blocked = None
            if segment.gate:
                cohort.instruction, self.lanes = segment.steps[0].instruction, lanes
                blocked = segment.gate(cohort, strand.registers, lanes)
            if not blocked:
                self.strands.remove(strand)
                return strand
            strand.lanes, strand.blocked_since = blocked, cohort.events
            if blocked is not lanes and (free := lanes.where(~blocked.mask)):
                return Strand(segment, strand.registers.copy(), free)
        return self._time_out() if cohort.events == events else self._choose()

    def _time_out(self) -> Strand:
        """Nothing can run. A `try_wait` may be only a glance, so each in turn is allowed to fail."""
        impatient = [strand for strand in self.strands if strand.segment.may_time_out]
        self.timeouts[self.cohort.events] += 1
        turn = self.timeouts[self.cohort.events]
        if not impatient or turn > MAX_TIMEOUTS:
            waits = "; ".join(
                f"{self._place(int(strand.lanes.ids[0]))} waits at {strand.segment.steps[0].instruction}"
                for strand in self.strands[:4]
            )
            raise KernelFault(f"kernel {self.kernel.entry.name}: deadlock: {waits}")
        self.strands.remove(strand := impatient[turn % len(impatient)])
        return strand

    def _advance(self, strand: Strand) -> None:
        cohort, segment, registers = self.cohort, strand.segment, strand.registers
        lanes = self.lanes = strand.lanes
        for step in segment.steps:
            cohort.instruction = step.instruction
            step.run(cohort, registers, lanes)
            for number in step.dead:
                del registers[number]
        self.executed[segment] += lanes.warp_count
        cohort.steps += len(segment.steps)
        if cohort.steps > MAX_STEPS:
            raise Fault(f"still running after {MAX_STEPS} instructions, so the loop is taken to be endless")

        jumping: Lanes | None = None if segment.targets is None else lanes
        if segment.condition:
            jumping = lanes.where(segment.condition(registers))
        staying = None if jumping is lanes else lanes.where(~jumping.mask) if jumping else lanes
        if jumping:
            self._jump(segment, registers.copy() if staying else registers, jumping)
        if staying and segment.next:
            self._enter(segment.next, registers, staying)

    def _jump(self, segment: Segment, registers: Registers, lanes: Lanes) -> None:
        if not segment.targets:
            self._exit(lanes)
        elif not segment.selector:
            self._enter(segment.targets[0], registers, lanes)
        else:
            choices = segment.selector(registers)
            lanes.require(choices < len(segment.targets), "the index is outside the table of branch targets")
            for choice, choosers in lanes.by_value(choices):
                self._enter(segment.targets[choice], registers.copy(), choosers)

    def _exit(self, lanes: Lanes) -> None:
        cohort = self.cohort
        stored = cohort.last_bulk_store <= cohort.clocks.finished[:, Kind.BULK_STORE]
        lanes.require(stored, "the thread exits with a bulk store pending: commit it and wait for its group")
        cohort.alive = compact(cohort.alive & ~lanes.mask)
        cohort.events += 1

    def _check_loads_were_awaited(self) -> None:
        """Otherwise one could land in the shared memory of the block that comes next."""
        clocks = self.cohort.clocks
        for barrier in self.cohort.mbarriers.values():
            stamps, known = np.broadcast_arrays(barrier.landed[:, 0], clocks.known.max(axis=1))
            for block, actor in np.argwhere(stamps > known).tolist():
                self.cohort.instruction = clocks.instruction(int(stamps[block, actor]))
                raise Fault(
                    "the block exits with this load pending: no thread waited for it", block << BLOCK_SHIFT
                )

    def _enter(self, segment: Segment, registers: Registers, lanes: Lanes) -> None:
        for other in self.strands:
            if other.segment is segment and _merge(other, registers, lanes):
                return
        self.strands.append(Strand(segment, registers, lanes))

    def _place(self, lane: int) -> str:
        launch = self.cohort.launch
        block = coordinates(self.cohort.blocks[lane >> BLOCK_SHIFT], launch.grid)
        return f"block {block}, thread {coordinates(lane & IN_BLOCK, launch.block)}"


def _merge(strand: Strand, registers: Registers, lanes: Lanes) -> bool:
    """Adds lanes to a strand, unless the two have different wgmma results under way."""
    live, kept = strand.segment.live, strand.registers
    differing = [
        number for number, value in registers.items() if value is not kept.get(number) and live >> number & 1
    ]
    if not all(isinstance(side[number], np.ndarray) for number in differing for side in (kept, registers)):
        return False
    for number in differing:
        new, old = bits_of(registers[number]), bits_of(kept[number])
        if not (new.size == old.size == 1 and new.item() == old.item()):
            kept[number] = np.where(lanes.mask, new, old)
    strand.lanes, strand.blocked_since = lanes.like(strand.lanes.mask | lanes.mask), -1
    return True
