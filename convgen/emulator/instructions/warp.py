"""Instructions that pass values between the lanes of a warp."""

import numpy as np

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Reader, Registers, Run, handles
from convgen.emulator.instructions.bitwise import LOGIC
from convgen.emulator.lanes import WARP, Lanes, in_warps
from convgen.emulator.scalars import TYPES, Array
from convgen.emulator.syntax import Operand

LANE_BITS = np.uint32(1) << np.arange(WARP, dtype=np.uint32)


def ballot(mask: Array) -> Array:
    """For each thread, the bits of its warp's lanes that are set."""
    return (
        np.packbits(np.ascontiguousarray(mask), axis=1, bitorder="little")
        .view(np.uint32)
        .repeat(WARP, axis=1)
    )


def absentees(cohort: Cohort, members: Array, present: Array) -> Array:
    missing: Array = members & ballot(cohort.alive & ~present)
    return missing


def _members(d: Decoder, operand: Operand) -> Reader:
    """Reads the member mask, and makes the instruction wait for the lanes in it."""
    members = d.source(operand, "u32")
    d.need("sync")

    def gate(cohort: Cohort, registers: Registers, lanes: Lanes) -> Lanes | None:
        mask = members(registers)
        lanes.require(mask >> cohort.thread % WARP & 1 != 0, "the thread is not in its own member mask")
        return None if lanes.whole_warps else lanes.where(absentees(cohort, mask, lanes.mask) != 0)

    d.gate = gate
    return members


@handles("shfl")
def shuffle(d: Decoder) -> Run:
    mode, name = d.need("up", "down", "bfly", "idx"), d.need("b32")
    target, source, distance, bounds, mask = d.operands(5)
    values, read_distance, read_bounds = (
        d.source(source, name),
        d.source(distance, "s32"),
        d.source(bounds, "s32"),
    )
    members = _members(d, mask)
    writers = [d.target(*pair) for pair in zip(d.items(target, 1, 2), (name, "pred"), strict=False)]

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        thread = cohort.thread.view(np.int32)
        lane, b, c = thread % WARP, read_distance(registers) & 31, read_bounds(registers)
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if mode == "idx":
            partner = lane & segment | b & ~segment
        else:
            partner = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
        valid = partner >= bound if mode == "up" else partner <= bound
        partner = np.where(valid, partner, lane)
        index, result = thread - lane + partner, values(registers)
        if result.shape[1] > 1:
            result = (
                result.take(index[0], axis=1)
                if len(index) == 1
                else np.take_along_axis(result, index, axis=1)
            )
        # What a lane that takes no part supplies is undefined: here, poison.
        silent = (members(registers) & ballot(lanes.mask)) >> partner.view(np.uint32) & 1 == 0
        if lanes.where(silent):
            result = np.where(silent, np.uint32(2**32 - 1), result)
        for write, value in zip(writers, (result, valid), strict=False):
            write(registers, value)

    return run


@handles("vote")
def vote(d: Decoder) -> Run:
    mode = d.need("all", "any", "uni", "ballot")
    target, source, mask = d.operands(3)
    write = d.target(target, d.need("b32" if mode == "ballot" else "pred"))
    choice, members = d.source(source, "pred"), _members(d, mask)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        voters = ballot(lanes.mask) & members(registers)
        ayes = ballot(lanes.widen(choice(registers))) & voters
        results = {
            "ballot": ayes,
            "all": ayes == voters,
            "any": ayes != 0,
            "uni": (ayes == voters) | (ayes == 0),
        }
        write(registers, results[mode])

    return run


@handles("activemask")
def active_mask(d: Decoder) -> Run:
    write = d.target(d.operands(1)[0], d.need("b32"))
    return lambda cohort, registers, lanes: write(registers, ballot(lanes.mask))


def _peers(values: Array, members: Array, lanes: Lanes) -> list[Array]:
    """For each thread, its warp's 32 values and which of them take part."""
    taking_part = (members & ballot(lanes.mask))[:, :, None] & LANE_BITS != 0
    return list(np.broadcast_arrays(in_warps(lanes.widen(values)).repeat(WARP, axis=1), taking_part))


@handles("redux")
def reduce(d: Decoder) -> Run:
    functions: dict[str, np.ufunc] = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}
    kind, name = d.need(*functions), d.need("b32", "u32", "s32")
    target, source, mask = d.operands(3)
    write, read, members = d.target(target, name), d.source(source, name), _members(d, mask)
    dtype = TYPES[name]
    start = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": ~dtype.type(0)}.get(kind, 0)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        values, taking_part = _peers(read(registers), members(registers), lanes)
        write(
            registers, functions[kind].reduce(values, axis=2, dtype=dtype, where=taking_part, initial=start)
        )

    return run


@handles("match.any")
def match_any(d: Decoder) -> Run:
    target, source, mask = d.operands(3)
    write, read, members = d.target(target, "b32"), d.source(source, d.need("b32", "b64")), _members(d, mask)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        values, taking_part = _peers(read(registers), members(registers), lanes)
        same = taking_part & (values == read(registers)[:, :, None])
        write(registers, (same * LANE_BITS).sum(axis=2, dtype=np.uint32))

    return run


@handles("elect")
def elect(d: Decoder) -> Run:
    target, mask = d.operands(2)
    leader, chosen = d.items(target, 2)
    write_leader, write_chosen, members = d.target(leader, "u32"), d.target(chosen, "pred"), _members(d, mask)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        present = members(registers) & ballot(lanes.mask)
        lowest = np.bitwise_count(~present & (present - 1)).astype(np.uint32)
        write_leader(registers, lowest)
        write_chosen(registers, lowest == cohort.thread % WARP)

    return run
