"""atom and red. Lanes that share an address take turns, in the order of their blocks and threads."""

from collections.abc import Callable

import numpy as np

from convgen.emulator.clocks import Kind
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.instructions import spaces
from convgen.emulator.instructions.bitwise import LOGIC
from convgen.emulator.lanes import BLOCK_SHIFT, Fault, Lanes
from convgen.emulator.scalars import BITS, FLOATS, INTEGERS, TYPES, Array, split

Operation = Callable[..., Array]

OPERATIONS: dict[str, Operation] = {
    **LOGIC,
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.select([old == expected], [new], old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@handles("atom", "red")
def atomic(d: Decoder) -> Run:
    space, scope = spaces.take_space(d), d.take(*spaces.SCOPES) or "gpu"
    semantics = d.take("relaxed", "acquire", "release", "acq_rel")
    d.ignore("noftz")
    kind, name = d.need(*OPERATIONS), d.need(*BITS, *INTEGERS, *FLOATS)
    if name in FLOATS and kind not in ("add", "min", "max"):
        raise Fault(f".{kind} does not suit .{name}")
    operands = list(d.operands(2 + (d.name == "atom") + (kind == "cas")))
    write = d.target(operands.pop(0), name) if d.name == "atom" else None
    address, sources = d.address(operands[0]), [d.source(operand, name) for operand in operands[1:]]
    dtype, element = TYPES[name], TYPES[name.removesuffix("x2")]
    between_blocks = scope in ("gpu", "sys")

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        if between_blocks and semantics in ("release", "acq_rel"):
            cohort.clocks.fence(Kind.DEVICE_FENCE, lanes)
        result = np.zeros(lanes.shape, dtype)
        for where, addresses, part in spaces.resolve(space, address(registers), lanes):
            if where not in ("global", "shared"):
                raise Fault(f"an atomic operation on {where} memory is not allowed")
            inputs = [split(part.pick(source(registers)), element) for source in sources]
            update = _update_shared if where == "shared" else _update_global
            old = update(cohort, addresses, part, OPERATIONS[kind], inputs)
            result.reshape(-1)[part.positions] = old.view(dtype)[:, 0]
            if where == "global" and between_blocks:
                cohort.memory.signal(part.pick(addresses), part.ids, cohort.tick(), bool(write), writes=True)
        if write:
            write(registers, result)
        if between_blocks and semantics in ("acquire", "acq_rel"):
            cohort.clocks.fence(Kind.DEVICE_FENCE, lanes)

    return run


def _take_turns(keys: Array, loaded: Array, operation: Operation, inputs: list[Array]) -> tuple[Array, Array]:
    """What each lane finds at its address, and what is there in the end."""
    _, first, slot, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    values = loaded.view(inputs[0].dtype)[first]
    queue, starts = np.argsort(slot, kind="stable"), np.cumsum(counts) - counts
    found = np.empty_like(inputs[0])
    for turn in range(counts.max()):
        busy = np.flatnonzero(counts > turn)
        lane = queue[starts[busy] + turn]
        found[lane] = values[busy]
        values[busy] = operation(values[busy], *(operand[lane] for operand in inputs))
    return found, values[slot].view(np.uint8)


def _update_global(
    cohort: Cohort, addresses: Array, lanes: Lanes, operation: Operation, inputs: list[Array]
) -> Array:
    picked, time = lanes.pick(addresses), cohort.tick()
    loaded = cohort.memory.load(picked, inputs[0][0].nbytes, lanes.ids, time, atomic=True)
    found, final = _take_turns(picked, loaded, operation, inputs)
    cohort.memory.store(picked, final, lanes.ids, time, atomic=True)
    cohort.launch.counters.sectors_written += spaces.count_sectors(addresses, lanes)
    return found


def _update_shared(
    cohort: Cohort, addresses: Array, lanes: Lanes, operation: Operation, inputs: list[Array]
) -> Array:
    pattern = cohort.shared_pattern(addresses, inputs[0][0].nbytes, lanes)
    cohort.shared.check_against_writes(pattern.access, "atomic operation")
    keys = lanes.pick(addresses) + (lanes.ids >> BLOCK_SHIFT << 32)
    found, final = _take_turns(keys, lanes.pick(cohort.shared.load(pattern)), operation, inputs)
    cohort.shared.store(pattern, lanes.place(final))
    return found
