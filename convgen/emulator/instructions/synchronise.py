"""Block barriers, warp barriers and fences."""

import numpy as np

from convgen.emulator.clocks import Kind
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles, nothing
from convgen.emulator.instructions import spaces
from convgen.emulator.instructions.warp import absentees, ballot
from convgen.emulator.lanes import WARP, Fault, Lanes, compact

BARRIERS = 16


@handles("bar", "barrier")
def block_barrier(d: Decoder) -> Run:
    d.ignore("cta", "aligned")
    mode = d.need("sync", "arrive", "red")
    operands = list(d.operands(3, 4) if mode == "red" else d.operands(1, 2))
    reduction = d.need("popc", "and", "or") if mode == "red" else ""
    write = d.target(operands.pop(0), d.need("u32" if reduction == "popc" else "pred")) if reduction else None
    vote = d.source(operands.pop(), "pred") if reduction else None
    number = d.source(operands[0], "u32")
    count = d.source(operands[1], "u32") if len(operands) > 1 else lambda registers: np.zeros((1, 1), int)

    def arrive(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        cohort.events += 1
        for barrier, users in lanes.by_value(number(registers)):
            for expected, part in users.by_value(count(registers)):
                if barrier >= BARRIERS or expected % WARP:
                    raise Fault(f"barrier {barrier} for {expected} threads: there are 16, for whole warps")
                if (
                    part.everyone
                    and mode == "sync"
                    and expected in (0, part.shape[1])
                    and cohort.barriers[barrier].idle
                ):
                    cohort.clocks.learn(part.warps, cohort.clocks.outlook(part).max(axis=1, keepdims=True))
                    cohort.shared.forget_reads()
                else:
                    cohort.barriers[barrier].arrive(
                        part, expected, mode != "arrive", vote(registers) if vote else None
                    )
                    cohort.barriers[barrier].settle(cohort.alive)

    def gate(cohort: Cohort, registers: Registers, lanes: Lanes) -> Lanes | None:
        waiting = np.zeros((1, 1), bool)
        for barrier, _ in lanes.by_value(number(registers)):
            if cohort.barriers[barrier].settle(cohort.alive):  # the last threads may have exited instead
                cohort.events += 1
            waiting = waiting | cohort.barriers[barrier].waiting
        return lanes.where(waiting)

    def reduce(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        tally = np.zeros((1, 1, 2), np.uint32)
        for barrier, part in lanes.by_value(number(registers)):
            tally = np.where(part.mask[:, :, None], cohort.barriers[barrier].tally[:, None], tally)
        ayes, voters = tally[:, :, 0].astype(np.uint32), tally[:, :, 1]
        assert write
        write(registers, ayes if reduction == "popc" else ayes == voters if reduction == "and" else ayes > 0)

    if mode == "arrive":
        return arrive
    d.arrive, d.gate = arrive, gate
    return reduce if reduction else nothing


@handles("bar.warp.sync")
def warp_barrier(d: Decoder) -> Run:
    """The lanes of a warp may meet from different places in the code."""
    members = d.source(d.operands(1)[0], "u32")

    def release(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        waiting = lanes.like(cohort.in_warp_barrier)
        met = lanes.where(absentees(cohort, members(registers), waiting.mask) == 0)
        if met:
            named = ballot(waiting.mask) & members(registers) * met.mask
            named = np.bitwise_or.reduce(named.reshape(len(named), -1, WARP), axis=2).repeat(WARP, axis=1)
            freed = lanes.like(named >> cohort.thread % WARP & 1 != 0)
            cohort.clocks.learn(freed.warps, cohort.clocks.outlook(freed))
            cohort.in_warp_barrier = compact(waiting.mask & ~freed.mask)
            cohort.events += 1

    def arrive(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        if lanes.whole_warps:
            cohort.clocks.learn(lanes.warps, cohort.clocks.outlook(lanes))
        else:
            cohort.in_warp_barrier = cohort.in_warp_barrier | lanes.mask

    def gate(cohort: Cohort, registers: Registers, lanes: Lanes) -> Lanes | None:
        if waiting := lanes.where(cohort.in_warp_barrier):
            release(cohort, registers, waiting)
        return lanes.where(cohort.in_warp_barrier)

    d.arrive, d.gate = arrive, gate
    return nothing


@handles("fence", "membar")
def fence(d: Decoder) -> Run:
    d.ignore("sc", "acq_rel", "acquire", "release", "mbarrier_init")
    if d.need("gl", *spaces.SCOPES) in ("cta", "cluster"):
        return nothing  # within a block, only barriers give order
    return lambda cohort, registers, lanes: cohort.clocks.fence(Kind.DEVICE_FENCE, lanes)


@handles("griddepcontrol.wait")
def wait_for_earlier_launches(d: Decoder) -> Run:
    return lambda cohort, registers, lanes: cohort.clocks.fence(Kind.GRID_WAIT, lanes)


@handles("fence.proxy.async")
def proxy_fence(d: Decoder) -> Run:
    if d.take("global", "shared::cta", "shared::cluster") == "global":
        return nothing
    return lambda cohort, registers, lanes: cohort.clocks.fence(Kind.PROXY_FENCE, lanes)
