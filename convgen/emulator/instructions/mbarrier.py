"""mbarrier. No launch has clusters, so `shared::cluster` is the block's own shared memory."""

from collections.abc import Callable, Iterator

import numpy as np

from convgen.emulator.barriers import MAX_COUNT, MemoryBarrier
from convgen.emulator.clocks import Kind
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.instructions import spaces
from convgen.emulator.lanes import Fault, Lanes
from convgen.emulator.scalars import Array
from convgen.emulator.syntax import Immediate, Operand

MARK = 0x6D62617272696572  # what an mbarrier's eight bytes hold, so that a stray write over it shows

Finder = Callable[[Cohort, Registers, Lanes], Iterator[tuple[int, MemoryBarrier, Lanes]]]


def finder(d: Decoder, operand: Operand, space: str, initialised: bool = True) -> Finder:
    """Finds the mbarrier that each lane names."""
    address = d.address(operand)

    def find(
        cohort: Cohort, registers: Registers, lanes: Lanes
    ) -> Iterator[tuple[int, MemoryBarrier, Lanes]]:
        for place, users in lanes.by_value(spaces.in_shared(space, address(registers), lanes)):
            if place not in cohort.mbarriers:
                cohort.shared.check_range(np.full((1, 1), place), 8, 8, users)
            barrier = cohort.mbarriers[place]
            if initialised:
                barrier.check_initialised(users)
                users.require(_word(cohort, place) == MARK, "something has written over the mbarrier")
            yield place, barrier, users

    return find


def _word(cohort: Cohort, place: int) -> Array:
    return cohort.shared.cells(8)[:, place // 8, None]


def _common(d: Decoder) -> str:
    d.need("b64")
    d.ignore("cta", "cluster")
    return spaces.take_space(d)


@handles("mbarrier.init", "mbarrier.inval")
def initialise(d: Decoder) -> Run:
    valid = d.name.endswith("init")
    place, count, *_ = (*d.operands(1 + valid), Immediate(0))
    find, read_count = finder(d, place, _common(d), initialised=False), d.source(count, "u32")

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        for place, barrier, users in find(cohort, registers, lanes):
            for arrivals, part in users.by_value(read_count(registers)):
                if valid and not 1 <= arrivals <= MAX_COUNT:
                    raise Fault(f"an mbarrier cannot expect {arrivals} arrivals")
                barrier.initialise(part, arrivals, cohort.tick())
                np.copyto(_word(cohort, place), MARK, where=part.blocks)

    return run


@handles("mbarrier.arrive")
def arrive(d: Decoder) -> Run:
    releases, expects = d.take("release", "relaxed") != "relaxed", d.take("expect_tx")
    target, place, amount, *_ = (*d.operands(2 + bool(expects), 3), Immediate(1))
    find, read_amount, write = finder(d, place, _common(d)), d.source(amount, "s32"), d.target(target, "b64")

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        amounts, token = read_amount(registers), np.zeros((1, 1), np.int64)
        for _, barrier, users in find(cohort, registers, lanes):
            token = barrier.phase if users is lanes else np.where(users.mask, barrier.phase, token)
            news = cohort.clocks.outlook(users) if releases else None
            barrier.update(users, 1 if expects else amounts, amounts if expects else 0, news)
        write(registers, token)
        cohort.events += 1

    return run


@handles("mbarrier.expect_tx")
def expect_bytes(d: Decoder) -> Run:
    d.ignore("relaxed")
    place, amount = d.operands(2)
    find, read_amount = finder(d, place, _common(d)), d.source(amount, "s32")

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        for _, barrier, users in find(cohort, registers, lanes):
            barrier.update(users, 0, read_amount(registers), None)
        cohort.events += 1

    return run


@handles("cp.async.mbarrier.arrive")
def arrive_after_copies(d: Decoder) -> Run:
    arrivals = int(bool(d.take("noinc")))  # otherwise it adds the arrival that it then makes
    find = finder(d, d.operands(1)[0], _common(d))

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        clocks = cohort.clocks
        for _, barrier, users in find(cohort, registers, lanes):
            news = np.zeros((len(users.warps), 1, clocks.known.shape[2]), np.int64)
            news[:, 0, clocks.columns(Kind.COPY)] = users.warps * clocks.now
            barrier.update(users, arrivals, 0, news)
        cohort.events += 1

    return run


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def wait(d: Decoder) -> Run:
    """Blocks, and fails only when nothing else can run."""
    acquires, by_parity = d.take("acquire", "relaxed") != "relaxed", d.take("parity")
    target, place, phase, *_ = d.operands(3, 4)
    find, write = finder(d, place, _common(d)), d.target(target, "pred")
    read_phase = d.source(phase, "s32" if by_parity else "s64")

    def over(barrier: MemoryBarrier, registers: Registers) -> Array:
        ended: Array = (barrier.phase ^ read_phase(registers)) & 1 != 0
        return ended

    def gate(cohort: Cohort, registers: Registers, lanes: Lanes) -> Lanes | None:
        blocked = np.zeros((1, 1), bool)
        for _, barrier, users in find(cohort, registers, lanes):
            if users is lanes:
                return lanes.where(~over(barrier, registers))
            blocked = blocked | (users.mask & ~over(barrier, registers))
        return lanes.where(blocked)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        result = np.zeros((1, 1), bool)
        for _, barrier, users in find(cohort, registers, lanes):
            passed = users.where(over(barrier, registers))
            if passed and acquires:
                cohort.clocks.learn(passed.warps, barrier.news)
            if passed:
                result = np.ones((1, 1), bool) if passed is lanes else result | passed.mask
        write(registers, result)

    d.gate, d.may_time_out = gate, True
    return run


@handles("mapa")
def map_address(d: Decoder) -> Run:
    d.ignore("shared::cluster")
    name = d.need("u32", "u64")
    target, address, rank = d.operands(3)
    write, read, read_rank = d.target(target, name), d.source(address, name), d.source(rank, "u32")

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        lanes.require(read_rank(registers) == 0, "clusters of more than one block are not supported")
        write(registers, read(registers))

    return run
