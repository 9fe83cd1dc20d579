"""ld, st and cp.async."""

import numpy as np

from convgen.emulator.clocks import MAX_PENDING_GROUPS, Kind
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles, nothing
from convgen.emulator.instructions import spaces
from convgen.emulator.lanes import Fault, Lanes
from convgen.emulator.scalars import BITS, CELLS, INTEGERS, TYPES, Array, join
from convgen.emulator.syntax import Operand, Register

STORED = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")
GROUPS = {"cp.async": Kind.COPY, "cp.async.bulk": Kind.BULK_STORE}


def _shape(d: Decoder) -> tuple[str, int, int]:
    """The element type, the number of elements, and their size together."""
    name, count = d.need(*STORED), int(d.take("v2", "v4", "v8")[1:] or 1)
    if count * TYPES[name].itemsize not in CELLS:
        raise Fault("the vector is too wide")
    return name, count, count * TYPES[name].itemsize


def _ordering(d: Decoder, fencing: str) -> tuple[bool, bool]:
    """Whether the access is atomic, and whether it is also a fence for the whole device."""
    d.ignore("weak", "volatile", "L2::cache_hint", *spaces.CACHE_HINTS)
    semantics, scope = d.take("relaxed", fencing), d.take(*spaces.SCOPES)
    return bool(semantics), semantics == fencing and scope in ("gpu", "sys")


@handles("ld", "ldu")
def load(d: Decoder) -> Run:
    non_coherent = d.take("nc")
    space, (name, count, size), (atomic, acquires) = spaces.take_space(d), _shape(d), _ordering(d, "acquire")
    target, source, *_ = d.operands(2, 3)
    writers, dtype = [d.target(item, name) for item in d.items(target, count)], TYPES[name]
    address = d.address(source)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        data = None
        for where, addresses, part in spaces.resolve(space, address(registers), lanes):
            if non_coherent:
                cohort.memory.require_unchanged(part.pick(addresses), size, part.ids)
            loaded = spaces.load(cohort, where, addresses, size, part, atomic)
            data = loaded if data is None else np.where(part.mask[:, :, None], loaded, data)
        assert data is not None
        values = data.view(dtype)
        for position, write in enumerate(writers):
            write(registers, values[:, :, position])
        if acquires:
            cohort.clocks.fence(Kind.DEVICE_FENCE, lanes)

    return run


@handles("st")
def store(d: Decoder) -> Run:
    space, (name, count, _), (atomic, releases) = spaces.take_space(d), _shape(d), _ordering(d, "release")
    if space == "param":  # an argument of a call, which is refused if it is reached
        return nothing
    target, source, *_ = d.operands(2, 3)
    address, sources = d.address(target), [d.source(item, name) for item in d.items(source, count)]

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        if releases:
            cohort.clocks.fence(Kind.DEVICE_FENCE, lanes)
        data = join([source(registers) for source in sources])
        for where, addresses, part in spaces.resolve(space, address(registers), lanes):
            spaces.store(cohort, where, addresses, data, part, atomic)

    return run


@handles("createpolicy.fractional")
def create_policy(d: Decoder) -> Run:
    d.ignore(*spaces.CACHE_HINTS)
    write = d.target(d.operands(1, 2)[0], d.need("b64"))
    return lambda cohort, registers, lanes: write(registers, np.zeros((1, 1), np.uint64))


@handles("cp.async.ca", "cp.async.cg")
def copy(d: Decoder) -> Run:
    d.need("shared", "shared::cta")
    d.need("global")
    hinted = bool(d.take("L2::cache_hint"))
    d.ignore(*spaces.CACHE_HINTS)
    operands = d.operands(3 + hinted, 4 + hinted)
    target, source = d.address(operands[0]), d.address(operands[1])
    size = d.constant(operands[2], (16,) if d.name.endswith("cg") else (4, 8, 16))
    limit: Operand = operands[3 if len(operands) == 4 + hinted else 2]
    skips = isinstance(limit, Register) and limit.bits == 1
    read_limit = d.source(limit, "pred" if skips else "u32")

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        counts = ~read_limit(registers) * size if skips else read_limit(registers)
        lanes.require(counts <= size, "the source size is greater than the copy size")
        data = _read_prefixes(cohort, source(registers), counts, size, lanes)
        pattern = cohort.shared_pattern(target(registers), size, lanes)
        cohort.shared.note_write(pattern.access, cohort.tick(), Kind.COPY)
        cohort.shared.store(pattern, data)

    return run


def _read_prefixes(cohort: Cohort, addresses: Array, counts: Array, size: int, lanes: Lanes) -> Array:
    """The first `counts` bytes at each address, then zeros. No byte beyond them is touched."""
    whole = lanes.where(counts == size)
    data = (
        spaces.load(cohort, "global", addresses, size, whole)
        if whole
        else np.zeros((*lanes.shape, size), np.uint8)
    )
    if whole is not lanes and (partial := lanes.where(counts % size != 0)):
        partial.require(addresses % size == 0, f"the source of a copy of {size} bytes is misaligned")
        cohort.launch.counters.sectors_read += spaces.count_sectors(addresses, partial)
        lane, byte = (np.arange(size) < partial.pick(counts)[:, None]).nonzero()
        loaded = cohort.memory.load(partial.pick(addresses)[lane] + byte, 1, partial.ids[lane], cohort.tick())
        data.reshape(-1, size)[partial.positions[lane], byte] = loaded[:, 0]
    return data


@handles("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(d: Decoder) -> Run:
    kind = GROUPS[d.name.rpartition(".")[0]]
    return lambda cohort, registers, lanes: cohort.clocks.commit(kind, lanes)


@handles("cp.async.wait_group", "cp.async.bulk.wait_group")
def wait(d: Decoder) -> Run:
    kind, pending = GROUPS[d.name.rpartition(".")[0]], d.constant(d.operands(1)[0], range(MAX_PENDING_GROUPS))
    if kind == Kind.BULK_STORE:
        d.ignore("read")
    return lambda cohort, registers, lanes: cohort.clocks.wait(kind, lanes, pending)


@handles("cp.async.wait_all")
def wait_for_all(d: Decoder) -> Run:
    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        cohort.clocks.commit(Kind.COPY, lanes)
        cohort.clocks.wait(Kind.COPY, lanes, 0)

    return run
