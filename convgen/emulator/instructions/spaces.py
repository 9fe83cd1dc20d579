"""Loads and stores in each state space. Data is an array of bytes: (blocks, threads, size)."""

import numpy as np

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder
from convgen.emulator.heap import LOCAL_WINDOW, SHARED_WINDOW, SLOT_SHIFT
from convgen.emulator.lanes import WARP, Fault, Lanes
from convgen.emulator.scalars import CELLS, Array

SPACES = ("global", "shared", "shared::cta", "shared::cluster", "local", "const", "param", "param::entry")
SCOPES = ("cta", "cluster", "gpu", "sys")
CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(
        f"{level}::evict_{order}"
        for level in ("L1", "L2")
        for order in ("normal", "unchanged", "first", "last")
    ),
)
IDLE = np.uint32(2**32 - 1)


def take_space(d: Decoder) -> str:
    """The instruction's state space, or the empty string for a generic address."""
    return d.take(*SPACES).partition("::")[0]


def resolve(space: str, addresses: Array, lanes: Lanes) -> list[tuple[str, Array, Lanes]]:
    """Divides the lanes by the space that their generic addresses point into."""
    if space:
        return [(space, addresses, lanes)]
    windows = {SHARED_WINDOW: "shared", LOCAL_WINDOW: "local"}
    starts = addresses >> SLOT_SHIFT << SLOT_SHIFT
    return [
        (windows.get(start, "global"), addresses - start, part)
        for start, part in lanes.by_value(np.where(starts > LOCAL_WINDOW, 0, starts))
    ]


def in_shared(space: str, addresses: Array, lanes: Lanes) -> Array:
    """For instructions whose address, generic or not, can only be in shared memory."""
    (where, addresses, _), *others = resolve(space, addresses, lanes)
    if where != "shared" or others:
        raise Fault("the address is not in shared memory")
    return addresses


def count_sectors(addresses: Array, lanes: Lanes) -> int:
    """The distinct 32-byte sectors that each warp asks for, summed."""
    sectors = lanes.widen((addresses >> 5).astype(np.uint32))
    if not lanes.everyone:
        sectors = np.where(lanes.mask, sectors, IDLE)
    warps = sectors.reshape(-1, WARP)
    warps.sort(axis=1)
    flat = warps.reshape(-1)
    changes = flat[1:] != flat[:-1]
    changes[WARP - 1 :: WARP] = True
    count = 1 + np.count_nonzero(changes) - (0 if lanes.everyone else np.count_nonzero(warps[:, -1] == IDLE))
    return int(count) * lanes.shape[0] // len(sectors)


def load(
    cohort: Cohort, space: str, addresses: Array, size: int, lanes: Lanes, atomic: bool = False
) -> Array:
    if space == "global":
        picked, time = lanes.pick(addresses), cohort.tick()
        data = cohort.memory.load(picked, size, lanes.ids, time, atomic)
        if atomic:
            cohort.memory.signal(picked, lanes.ids, time, reads=True, writes=False)
        cohort.launch.counters.sectors_read += count_sectors(addresses, lanes)
        return lanes.place(data)
    if space == "shared":
        pattern = cohort.shared_pattern(addresses, size, lanes)
        if not atomic:
            cohort.shared.note_read(pattern.access, cohort.tick())
        return cohort.shared.load(pattern)
    if space == "local":
        cells = _local_cells(cohort, addresses, size, lanes)
        return lanes.place(cohort.local.view(CELLS[size]).take(cells)[:, None].view(np.uint8))
    # Constants and parameters cannot race, and are mostly read at one address by everyone.
    if space == "param":
        addresses = addresses + cohort.launch.parameters
    wanted = addresses.reshape(1) if addresses.size == 1 else lanes.pick(addresses)
    data = np.empty((len(wanted), size), np.uint8)
    for allocation, part, cells in cohort.memory.heap.locate(wanted, size, lanes.ids):
        data[part] = allocation.gather(cells, size)
    return data[None] if addresses.size == 1 else lanes.place(data)


def store(
    cohort: Cohort, space: str, addresses: Array, data: Array, lanes: Lanes, atomic: bool = False
) -> None:
    size = data.shape[2]
    if space == "global":
        picked, time = lanes.pick(addresses), cohort.tick()
        cohort.memory.store(picked, lanes.pick(data), lanes.ids, time, atomic)
        if atomic:
            cohort.memory.signal(picked, lanes.ids, time, reads=False, writes=True)
        cohort.launch.counters.sectors_written += count_sectors(addresses, lanes)
    elif space == "shared":
        pattern = cohort.shared_pattern(addresses, size, lanes)
        if not atomic:
            cohort.shared.note_write(pattern.access, cohort.tick())
        cohort.shared.store(pattern, data)
    elif space == "local":
        cells = _local_cells(cohort, addresses, size, lanes)
        cohort.local.view(CELLS[size]).put(cells, lanes.pick(data).view(CELLS[size]))
    else:
        raise Fault(f"a store to the {space} space is not supported: it belongs to a call")


def _local_cells(cohort: Cohort, addresses: Array, size: int, lanes: Lanes) -> Array:
    limit = cohort.launch.local_size
    inside = (addresses >= 0) & (addresses <= limit - size)
    lanes.require(
        inside, f"an access of {size} bytes is out of bounds: the thread has {limit} bytes of local memory"
    )
    lanes.require(addresses % size == 0, f"an access of {size} bytes to local memory is misaligned")
    cells: Array = lanes.positions * (cohort.local.shape[2] // size) + lanes.pick(addresses // size)
    return cells
