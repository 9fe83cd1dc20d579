"""Bulk copies between global and shared memory, plain or through a tensor map (TMA)."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from convgen.emulator import tensor_map
from convgen.emulator.clocks import Kind
from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles, nothing
from convgen.emulator.instructions import mbarrier
from convgen.emulator.lanes import BLOCK_SHIFT, Fault, Lanes, compact
from convgen.emulator.scalars import CELLS, Array, flush, round_to_tf32
from convgen.emulator.shared import Access
from convgen.emulator.syntax import Address, Operand
from convgen.emulator.tensor_map import TensorMap

CHUNK = 16


class Copy(NamedTuple):
    """The global side of like copies, one from each lane. The pieces are in shared memory's order."""

    lanes: Lanes
    addresses: Array  # (lanes, pieces)
    inside: Array
    piece_size: int
    tensor: TensorMap | None

    @property
    def size(self) -> int:
        return int(self.addresses.shape[1]) * self.piece_size

    @property
    def ids(self) -> Array:
        return np.repeat(self.lanes.ids, np.count_nonzero(self.inside, axis=1))


Planner = Callable[[Cohort, Registers, Lanes], Iterator[Copy]]


@handles("cp.async.bulk.prefetch", "fence.proxy.tensormap::generic")
def no_effect(d: Decoder) -> Run:
    d.modifiers.clear()
    return nothing


@handles("cp.async.bulk", "cp.async.bulk.tensor")
def bulk_copy(d: Decoder) -> Run:
    spaces = [d.need("global", "shared::cta", "shared::cluster") for _ in range(2)]
    if spaces.count("global") != 1:
        raise Fault("only copies between global and shared memory are supported")
    loads, through_map = spaces[1] == "global", d.name.endswith("tensor")
    d.need("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    mode = d.take("tile", "im2col" if loads else "im2col_no_offs") if through_map else ""
    hinted = bool(d.take("L2::cache_hint"))
    if "multicast::cluster" in d.modifiers:
        raise Fault("the modifier .multicast::cluster is not supported")
    operands = d.operands(2 + (not through_map) + loads + (mode == "im2col") + hinted)
    shared, far = operands[:2] if loads else operands[1::-1]
    if through_map:
        plan = _tensor_planner(d, far, mode.startswith("im2col"), operands[3] if mode == "im2col" else None)
    else:
        plan = _plain_planner(d, far, operands[2])
    shared_address = d.address(shared)
    find = mbarrier.finder(d, operands[2 if through_map else 3], "shared") if loads else None

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        for _, issuers in lanes.by_value(cohort.thread):
            if find:
                for place, barrier, users in find(cohort, registers, issuers):
                    actor = cohort.clocks.barrier_actor(place)
                    for copy in plan(cohort, registers, users):
                        _load(cohort, copy, _shared_side(cohort, copy, shared_address(registers)), actor)
                        barrier.land(copy.lanes, copy.size, actor)
                cohort.events += 1
            else:
                for copy in plan(cohort, registers, issuers):
                    _store(cohort, copy, _shared_side(cohort, copy, shared_address(registers)))

    return run


def _plain_planner(d: Decoder, place: Operand, size: Operand) -> Planner:
    address, read_size = d.address(place), d.source(size, "u32")

    def plan(cohort: Cohort, registers: Registers, lanes: Lanes) -> Iterator[Copy]:
        for size, part in lanes.by_value(read_size(registers)):
            if size % CHUNK or size > cohort.shared.end:
                raise Fault(f"a bulk copy of {size} bytes must be a multiple of 16, and fit in shared memory")
            addresses = part.pick(address(registers))[:, None] + np.arange(0, size, CHUNK)
            yield Copy(part, addresses, np.ones(addresses.shape, bool), CHUNK, None)

    return plan


def _tensor_planner(d: Decoder, place: Operand, im2col: bool, offsets: Operand | None) -> Planner:
    rank, address = int(d.need("1d", "2d", "3d", "4d", "5d")[0]), d.address(place)
    if not isinstance(place, Address) or len(place.coordinates) != rank:
        raise Fault(f"the copy needs {rank} coordinates")
    read_starts = [d.source(coordinate, "s32") for coordinate in place.coordinates]
    read_offsets = [d.source(item, "u16") for item in d.items(offsets, rank - 2)] if offsets else []

    def plan(cohort: Cohort, registers: Registers, lanes: Lanes) -> Iterator[Copy]:
        for where, part in lanes.by_value(address(registers)):
            if where % 64:
                raise Fault("the tensor map is misaligned: it must be at a multiple of 64 bytes")
            allocation = cohort.memory.heap.find(where, tensor_map.SIZE)
            tensor = tensor_map.decode(allocation.read(where - allocation.base, tensor_map.SIZE).tobytes())
            if len(tensor.sizes) != rank or bool(tensor.pixels) != im2col:
                raise Fault("the tensor map has another rank or mode than the instruction")
            operands = np.zeros((len(part.ids), 2 * rank), np.int64)
            for column, read in enumerate(read_starts + read_offsets):
                operands[:, column] = part.pick(read(registers))
            starts = operands[:, :rank]
            rows = tensor.im2col_rows(starts, operands[:, rank:]) if im2col else tensor.tile_rows(starts)
            yield Copy(part, *tensor.pieces(starts, rows), tensor)

    return plan


def _shared_side(cohort: Cohort, copy: Copy, addresses: Array) -> Access:
    cohort.shared.check_range(addresses, copy.size, 128 if copy.tensor else CHUNK, copy.lanes)
    chunks = compact(copy.lanes.pick(addresses)[:, None]) + np.arange(0, copy.size, CHUNK)
    cells = tensor_map.swizzle(chunks, copy.tensor.span if copy.tensor else CHUNK) // CHUNK
    if len(cells) == 1:
        return cohort.shared.access(CHUNK, copy.lanes.mask, cells[None])
    blocks, threads = np.divmod(copy.lanes.ids[:, None], 1 << BLOCK_SHIFT)
    return Access(CHUNK, blocks, threads, cells)


def _load(cohort: Cohort, copy: Copy, access: Access, actor: int) -> None:
    tensor, time = copy.tensor, cohort.tick()
    data = np.full(
        (*copy.addresses.shape, copy.piece_size), 0xFF if tensor and tensor.nan_fill else 0, np.uint8
    )
    if (addresses := copy.addresses[copy.inside]).size:
        loaded = cohort.memory.load(addresses, copy.piece_size, copy.ids, time)
        if tensor and tensor.data_type in tensor_map.FLUSHING_TYPES:
            loaded = flush(loaded.view(np.float32))
        if tensor and tensor.data_type in tensor_map.TF32_TYPES:
            loaded = round_to_tf32(loaded.view(np.float32), "rn")
        cell = CELLS[copy.piece_size]
        data.view(cell)[:, :, 0][copy.inside] = loaded.view(cell)[:, 0]
        cohort.launch.counters.sectors_read += _sectors(addresses)
    cohort.shared.note_write(access, time, actor=actor)
    chunks = data.reshape(len(data), -1).view(CELLS[CHUNK])
    cohort.shared.cells(CHUNK)[copy.lanes.ids[:, None] >> BLOCK_SHIFT, access.cells] = chunks


def _store(cohort: Cohort, copy: Copy, access: Access) -> None:
    time = cohort.tick()
    cohort.shared.note_read(access, time, Kind.BULK_STORE)
    cohort.last_bulk_store = np.where(copy.lanes.mask, cohort.clocks.now, cohort.last_bulk_store)
    chunks = cohort.shared.cells(CHUNK)[copy.lanes.ids[:, None] >> BLOCK_SHIFT, access.cells]
    if (addresses := copy.addresses[copy.inside]).size:
        pieces = chunks.view(CELLS[copy.piece_size])[copy.inside]
        cohort.memory.store(addresses, pieces[:, None].view(np.uint8), copy.ids, time)
        cohort.launch.counters.sectors_written += _sectors(addresses)


def _sectors(addresses: Array) -> int:
    """A copy streams along its rows, so each change of sector is a new request."""
    return 1 + int(np.count_nonzero(np.diff(addresses >> 5)))
