"""The control-flow graph: its loops, the order that brings diverged threads together, and live registers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from convgen.emulator.decoder import Gate, Reader, Run
from convgen.emulator.syntax import Instruction


@dataclass(slots=True)
class Step:
    run: Run
    instruction: Instruction
    uses: list[int]
    defines: list[int]
    counted: bool = True  # false for the first half of an instruction that waits in the middle
    dead: tuple[int, ...] = ()  # registers to drop afterwards, so that their memory stays in the cache


@dataclass(eq=False, repr=False)
class Segment:
    gate: Gate | None = None
    may_time_out: bool = False
    steps: list[Step] = field(default_factory=list)
    targets: list["Segment"] | None = None  # of its last instruction: None if no branch, empty for an exit
    condition: Reader | None = None
    selector: Reader | None = None
    next: "Segment | None" = None
    rank: int = 0
    loops: list["Segment"] = field(default_factory=list)  # the heads of those around it, outermost first
    live: int = 0  # a bit for each register that may be read from here on

    @property
    def successors(self) -> list["Segment"]:
        return [*(self.targets or ()), *([self.next] if self.next else ())]


def analyse(segments: list[Segment]) -> list[Segment]:
    """The reachable segments, each ranked after all that lead to it, and after any loop that it follows."""
    _find_loops(_reverse_postorder(segments[0], lambda segment: 0))
    ordered = _reverse_postorder(segments[0], lambda segment: len(segment.loops))
    for rank, segment in enumerate(ordered):
        segment.rank = rank
    _find_live_registers(ordered)
    return ordered


def _reverse_postorder(entry: Segment, priority: Callable[[Segment], int]) -> list[Segment]:
    """Of a segment's successors, the one with the lowest priority comes last."""
    seen, finished = {entry}, []
    path = [(entry, iter(sorted(entry.successors, key=priority)))]
    while path:
        successor = next((segment for segment in path[-1][1] if segment not in seen), None)
        if successor:
            seen.add(successor)
            path.append((successor, iter(sorted(successor.successors, key=priority))))
        else:
            finished.append(path.pop()[0])
    return finished[::-1]


def _find_loops(ordered: list[Segment]) -> None:
    position = {segment: index for index, segment in enumerate(ordered)}
    predecessors: dict[Segment, list[Segment]] = {segment: [] for segment in ordered}
    for segment in ordered:
        for successor in segment.successors:
            predecessors[successor].append(segment)
    for head in ordered:
        body: set[Segment] = set()
        reached = [head]
        while reached:
            for segment in predecessors[reached.pop()]:
                if position[segment] >= position[head] and segment not in body:
                    body.add(segment)
                    reached.append(segment)
        for segment in body:
            segment.loops.append(head)


def _find_live_registers(ordered: list[Segment]) -> None:
    effects = {}
    for segment in ordered:
        read = written = 0
        for step in reversed(segment.steps):
            for number in step.defines:
                written |= 1 << number
                read &= ~(1 << number)
            for number in step.uses:
                read |= 1 << number
        effects[segment] = read, ~written

    changed = True
    while changed:
        changed = False
        for segment in reversed(ordered):
            read, kept = effects[segment]
            live = read | (_live_after(segment) & kept)
            changed |= live != segment.live
            segment.live = live

    for segment in ordered:
        live = _live_after(segment)
        if segment.targets is not None:  # the scheduler reads a branch's operands after its step
            live |= sum(1 << number for number in set(segment.steps[-1].uses))
        for step in reversed(segment.steps):
            step.dead = tuple({number for number in step.uses + step.defines if not live >> number & 1})
            for number in step.defines:
                live &= ~(1 << number)
            for number in step.uses:
                live |= 1 << number


def _live_after(segment: Segment) -> int:
    live = 0
    for successor in segment.successors:
        live |= successor.live
    return live
