"""The stand-in's modules, launches and tensor maps."""

import ctypes
import re
import struct
import time
from dataclasses import dataclass

from convgen.emulator import parameter_sizes
from convgen.errors import KernelFault
from tests.standin import Card
from tests.standin.system import Refusal, Status, Work, require, system

SM_COUNT = 4
SHARED_KB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # the others have 99
DEFAULT_SHARED = 48 * 1024
LARGE_TENSOR_BIT = 1 << 21


def shared_limit(ordinal):
    return SHARED_KB.get(system.card.capabilities[ordinal], 99) * 1024


@dataclass(eq=False)
class Module:
    ordinal: int
    ptx: str
    from_cubin: bool


@dataclass(eq=False)
class Function:
    module: Module
    name: str
    dynamic_shared: int = DEFAULT_SHARED

    @property
    def waits(self):
        body = self.module.ptx.partition(f".entry {self.name}(")[2].partition(".entry ")[0]
        return "griddepcontrol.wait" in body


def load(image, ordinal):
    from_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
    ptx = _ptx_in_cubin(image) if from_cubin else ctypes.string_at(image).decode()
    number, specific = re.search(r"\.target sm_(\d+)(a?)", ptx).groups()
    built, real = int(number), system.card.capabilities[ordinal]
    runs = built == real if specific else built <= real and (not from_cubin or built // 10 == real // 10)
    require(runs, "NO_BINARY_FOR_GPU", f"sm_{number}{specific} on sm_{real}")
    major, minor = map(int, re.search(r"\.version (\d+)\.(\d+)", ptx).groups())
    needs = 1000 * (major + 4) + (0 if from_cubin else 10 * minor)  # PTX 9.0 came with CUDA 13.0
    require(system.card.version >= needs, "UNSUPPORTED_PTX_VERSION", "the driver is too old")
    return Module(ordinal, ptx, from_cubin)


def _ptx_in_cubin(image):
    """With line information, a cubin carries the PTX that it was made from."""
    table, size, count, names = struct.unpack("<40xQ10xHHH", ctypes.string_at(image, 64))
    sections = [
        struct.unpack("<I20xQQ", ctypes.string_at(image + table + size * n, 40)) for n in range(count)
    ]
    for name, start, length in sections:
        if ctypes.string_at(image + sections[names][1] + name) == b".nv_debug_ptx_txt":
            return ctypes.string_at(image + start, length).replace(b"\0", b"\n").decode()
    raise Refusal(Status.NOT_SUPPORTED, "the cubin holds no PTX for the emulator")


def launch_of(function, geometry, pointers):
    """The work of one launch. Its parameters are copied now."""
    module, grid, block, shared = (
        function.module,
        tuple(geometry.grid),
        tuple(geometry.block),
        geometry.shared,
    )
    require(module in system.objects.values(), "INVALID_HANDLE", "the module was unloaded")
    require(module.ordinal == system.current(), "INVALID_HANDLE", "the function is another context's")
    require(min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) <= 65535, "INVALID_VALUE", f"the grid {grid}")
    require(0 < block[0] * block[1] * block[2] <= 1024, "INVALID_VALUE", f"the block {block}")
    require(shared <= function.dynamic_shared, "INVALID_VALUE", "the function's shared memory was not raised")
    sizes = parameter_sizes(module.ptx, function.name)
    slots = (ctypes.c_size_t * len(sizes)).from_address(pointers)
    parameters = [ctypes.string_at(slot, size) for slot, size in zip(slots, sizes, strict=True)]
    addresses = [int.from_bytes(value[:8], "little") for value in parameters if len(value) in (8, 128)]
    for word in (int.from_bytes(value[8:16], "little") for value in parameters if len(value) == 128):
        require(bool(word & LARGE_TENSOR_BIT) == word & 1, "INVALID_VALUE", "a tensor map's bit 21 is wrong")

    allocations = [system.holding(address, 1, module.ordinal) for address in addresses]

    def run():
        def planted(text):
            return text and text in function.name

        system.launched.append((grid, addresses))
        if planted(system.card.hangs):
            time.sleep(3600)
        if planted(system.card.faults):
            raise KernelFault("a planted fault")
        if planted(system.card.writes_nothing):
            for held in allocations:  # a later kernel reads what lay there, as on a card, and does not fault
                if held.size <= Card.memory:  # a larger one is only there for its addresses
                    system.machine.write(held.address, system.machine.read(held.address, held.size))
        else:
            counters = system.machine.launch(module.ptx, function.name, grid, block, parameters, shared)
            system.clock += sum(counters.instructions.values())

    return Work(run, (module, *allocations), function.name)


def require_overlap(function):
    require(system.card.capabilities[function.module.ordinal] >= 90, "NOT_SUPPORTED", "dependent launch")
    require(function.waits, "INVALID_VALUE", "a kernel that overlaps the one before it must wait for it")


def encode(encoder, destination, data_type, rank, address, sizes, strides, *access):
    require(system.card.capabilities[system.current()] >= 90, "NOT_SUPPORTED", "tensor maps")
    require(destination % 64 == 0, "INVALID_VALUE", "the map is not aligned to 64 bytes")
    sizes, strides = sizes[:rank], strides[: rank - 1]
    try:
        encoded = bytearray(encoder(data_type, address, sizes, strides, *access))
    except KernelFault as fault:
        raise Refusal(Status.INVALID_VALUE, str(fault)) from None
    # The second word: the bit as this driver sets it, and in bit 0 what it has to be at a launch.
    element = 2 if data_type in (6, 9) else 4
    span = sizes[0] * element + sum((size - 1) * step for size, step in zip(sizes[1:], strides, strict=True))
    large = span >= 128 * 1024
    struct.pack_into("<Q", encoded, 8, LARGE_TENSOR_BIT * (large or system.card.version <= 13010) + large)
    ctypes.memmove(destination, bytes(encoded), 128)
