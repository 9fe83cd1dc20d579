"""One launch: its limits, its cohorts, and its counts."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from convgen.emulator import shared
from convgen.emulator.cohort import Cohort, Extents, Launch
from convgen.emulator.counters import Counters, Site
from convgen.emulator.flow import Segment
from convgen.emulator.kernel import Kernel
from convgen.emulator.lanes import Fault
from convgen.emulator.scheduler import Scheduler
from convgen.emulator.syntax import Instruction

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_SHARED = 232_448  # the most that any target gives a block
MAX_LOCAL = 512 << 10
MAX_BLOCKS_RUN = 1 << 24  # stamps have room for no more
# A cohort is big enough to hide Python's overhead, and small enough for the processor's caches.
COHORT_LANES = 16384
COHORT_BYTES = 8 << 20


def extents(what: str, given: int | Sequence[int], limits: Extents) -> Extents:
    sizes = [int(size) for size in given] if isinstance(given, Iterable) else [int(given)]
    if not 1 <= len(sizes) <= 3 or not all(
        1 <= size <= most for size, most in zip(sizes, limits, strict=False)
    ):
        raise Fault(f"the {what} {given} is outside the limits of 1 to {limits}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def check_limits(kernel: Kernel, launch: Launch) -> None:
    limits = kernel.entry.block_limits
    most = min(MAX_THREADS, math.prod(limits.get("maxntid", (MAX_THREADS,))))
    if launch.threads > most:
        raise Fault(f"the block has {launch.threads} threads, and the kernel allows {most}")
    if "reqntid" in limits and (*limits["reqntid"], 1, 1)[:3] != launch.block:
        raise Fault(f"the block is {launch.block}, and the kernel requires {limits['reqntid']}")
    if launch.dynamic_shared < 0 or launch.shared_end - shared.BASE > MAX_SHARED:
        raise Fault(f"{launch.shared_end - shared.BASE} bytes of shared memory are outside 0 to {MAX_SHARED}")
    if launch.local_size > MAX_LOCAL:
        raise Fault(f"{launch.local_size} bytes of local memory are more than {MAX_LOCAL}")


def run(kernel: Kernel, launch: Launch, chosen: Sequence[int] | None) -> Counters:
    check_limits(kernel, launch)
    total = math.prod(launch.grid)
    if chosen is not None and not all(0 <= block < total for block in chosen):
        raise Fault(f"a chosen block is outside the grid of {total}")
    blocks = range(total) if chosen is None else list(dict.fromkeys(map(int, chosen)))
    if len(blocks) > MAX_BLOCKS_RUN:
        raise Fault(f"{len(blocks)} blocks are too many to emulate: choose some with `blocks`")

    footprint = launch.shared_end + launch.local_size * launch.threads
    room = max(1, min(COHORT_LANES // max(launch.threads, 32), COHORT_BYTES // footprint))
    cohorts = max(1, round(len(blocks) / room))
    size = max(1, -(-len(blocks) // cohorts))
    executed: Counter[Segment] = Counter()
    counters = launch.counters
    for start in range(0, len(blocks), size):
        cohort = Cohort(launch, list(blocks[start : start + size]), start)
        Scheduler(kernel, cohort, executed).run()
        if launch.memory.traffic:
            counters.traffic += launch.memory.traffic.end_cohort(cohort.blocks)

    for segment, warps in executed.items():
        for step in segment.steps:
            counters.instructions[step.instruction.opcode] += warps * step.counted
    main_loop = _main_loop(executed) if launch.conflicts else set()
    for instruction, count in launch.conflicts.items():
        lines = instruction.source_line, instruction.ptx_line
        counters.conflicts[Site(kernel.entry.name, instruction.opcode, *lines, instruction in main_loop)] += (
            count
        )
    return counters


def _main_loop(executed: Counter[Segment]) -> set[Instruction]:
    """The loop that multiplies most. If it is unrolled entirely, all up to the last multiplication."""
    steps = [(segment, step.instruction) for segment in executed for step in segment.steps]
    for opcodes in (("mma.", "wgmma.mma_async."), ("fma.",)):
        products = [
            (segment, instruction) for segment, instruction in steps if instruction.opcode.startswith(opcodes)
        ]
        work: Counter[Segment | None] = Counter()
        for segment, _ in products:
            work[segment.loops[-1] if segment.loops else None] += executed[segment]
        if work:
            head = max(work, key=lambda loop: work[loop])
            last = max(instruction.ptx_line for _, instruction in products)
            return {
                instruction
                for segment, instruction in steps
                if (head in segment.loops if head else instruction.ptx_line <= last)
            }
    return set()
