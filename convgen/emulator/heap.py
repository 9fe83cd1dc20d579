"""Global memory: allocations that lie far apart, start out poisoned, and cost only the pages touched."""

import mmap
from collections.abc import Iterator

import numpy as np

from convgen.emulator.lanes import Fault
from convgen.emulator.scalars import CELLS, Array

SLOT_SHIFT = 40  # the bits of an address above these name its allocation
SHARED_WINDOW = 1 << SLOT_SHIFT  # where generic addresses see shared memory
LOCAL_WINDOW = 2 << SLOT_SHIFT
FIRST_SLOT = 3
MAX_ALLOCATION = 1 << 38
POISON = 0xFF  # NaN in every float type
MAP_NORESERVE = 0x4000


def untouched(size: int) -> Array:
    """Zero bytes that take no memory until they are written."""
    if size < 1 << 20:
        return np.zeros(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)


class Allocation:
    """Bytes are kept XORed with `background`, so that a page that was never touched reads as that byte."""

    def __init__(self, base: int, size: int) -> None:
        self.base = base
        self.size = size
        self.padded_size = (size // 32 + 1) * 32
        self._reset(POISON, defined=False)

    def _reset(self, background: int, defined: bool) -> None:
        self.background = np.uint8(background)
        self.written_by_a_kernel = False
        self._data = untouched(self.padded_size)
        self._defined = None if defined else untouched(self.padded_size)  # None: every byte is

    def read(self, offset: int, size: int) -> Array:
        return self._data[offset : offset + size] ^ self.background

    def read_rows(self, offset: int, pitch: int, count: int, width: int) -> Array:
        rows: Array = np.ndarray((count, width), np.uint8, self._data, offset, (pitch, 1))
        return rows ^ self.background

    def write_rows(self, offset: int, pitch: int, data: Array) -> None:
        def rows(memory: Array) -> Array:
            return np.ndarray(data.shape, np.uint8, memory, offset, (pitch, 1))

        np.bitwise_xor(data, self.background, out=rows(self._data))
        if data.size == self.size:
            self._defined, self.written_by_a_kernel = None, False
        elif self._defined is not None:
            rows(self._defined)[...] = 1

    def fill(self, offset: int, size: int, byte: int, defined: bool) -> None:
        if size == self.size:
            self._reset(byte, defined)
            return
        self._data[offset : offset + size] = byte ^ self.background
        if self._defined is None and not defined:
            self._defined = np.ones(self.padded_size, np.uint8)
        if self._defined is not None:
            self._defined[offset : offset + size] = defined

    def gather(self, cells: Array, size: int) -> Array:
        data = self._data.view(CELLS[size]).take(cells).view(np.uint8)
        data ^= self.background
        return data.reshape(-1, size)

    def scatter(self, cells: Array, size: int, data: Array) -> None:
        self.written_by_a_kernel = True
        self._data.view(CELLS[size])[cells] = (data ^ self.background).view(CELLS[size])[:, 0]
        if self._defined is not None:
            self._defined.view(CELLS[size])[cells] = np.ones(size, np.uint8).view(CELLS[size])

    def first_undefined(self, cells: Array, size: int) -> int | None:
        """The position of the first of these cells with a byte that nothing wrote."""
        if self._defined is None:
            return None
        defined = self._defined.view(CELLS[size]).take(cells).view(bool)
        return None if defined.all() else int(defined.argmin()) // size


class Heap:
    def __init__(self) -> None:
        self._allocations: dict[int, Allocation] = {}
        self._next_slot = FIRST_SLOT

    def allocate(self, size: int) -> Allocation:
        if not 0 <= size <= MAX_ALLOCATION:
            raise Fault(f"cannot allocate {size} bytes: the limit is {MAX_ALLOCATION}")
        slot, self._next_slot = self._next_slot, self._next_slot + 1
        # Staggered, so that sectors of different allocations differ in their low 32 bits too. And just
        # under a multiple of 2^32, so that a pointer sum that drops its carry goes astray.
        base = (slot << SLOT_SHIFT) + ((slot % 31 + 1) << 32) - 256
        self._allocations[slot] = Allocation(base, size)
        return self._allocations[slot]

    def free(self, address: int) -> None:
        if self.find(address, 0).base != address:
            raise Fault(f"cannot free {address:#x}: it is not the start of an allocation")
        del self._allocations[address >> SLOT_SHIFT]

    def settle(self) -> None:
        """Every kernel so far has ended, so no later one can race with what they wrote."""
        for allocation in self._allocations.values():
            allocation.written_by_a_kernel = False

    def find(self, address: int, size: int, lane: int | None = None) -> Allocation:
        allocation = self._allocations.get(address >> SLOT_SHIFT)
        if allocation is None:
            raise Fault(f"the address {address:#x} is out of bounds: it is in no live allocation", lane)
        if not 0 <= (offset := address - allocation.base) <= allocation.size - size or size < 0:
            access = f"an access of {size} bytes at offset {offset}"
            raise Fault(f"{access} is out of bounds: the allocation has {allocation.size} bytes", lane)
        return allocation

    def locate(
        self, addresses: Array, size: int, ids: Array
    ) -> Iterator[tuple[Allocation, Array | slice, Array]]:
        """Checks a list of accesses. Yields each allocation, which accesses fall in it, and their cells."""
        first, last = addresses.argmin(), addresses.argmax()
        low, high = int(addresses[first]), int(addresses[last])
        allocation = self.find(low, size, int(ids[first]))
        if low >> SLOT_SHIFT != high >> SLOT_SHIFT:
            slots = addresses >> SLOT_SHIFT
            for slot in np.unique(slots):
                part = np.flatnonzero(slots == slot)
                for allocation, _, cells in self.locate(addresses[part], size, ids[part]):
                    yield allocation, part, cells
            return
        self.find(high, size, int(ids[last]))
        if np.bitwise_or.reduce(addresses) & (size - 1):
            first = (addresses & (size - 1)).argmax()
            offset = addresses[first] - allocation.base
            raise Fault(f"an access of {size} bytes at offset {offset} is misaligned", int(ids[first]))
        yield allocation, slice(None), (addresses - allocation.base) >> (size.bit_length() - 1)
