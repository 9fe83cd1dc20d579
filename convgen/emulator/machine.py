"""The emulator as a device: memory, tensor maps and launches."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from convgen.emulator import launching
from convgen.emulator.cohort import Launch
from convgen.emulator.counters import Counters
from convgen.emulator.global_memory import GlobalMemory
from convgen.emulator.heap import POISON, Heap
from convgen.emulator.kernel import Kernel, load
from convgen.emulator.lanes import Fault
from convgen.emulator.scalars import Array
from convgen.emulator.tensor_map import TensorMap
from convgen.emulator.traffic import TrafficLog
from convgen.errors import KernelFault


@contextmanager
def _reporting(subject: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise KernelFault(f"{subject}: {fault}") from None


def _as_bytes(data: bytes | Array) -> Array:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


class Machine:
    """One emulated GPU. Machines share no state, so each thread can have its own."""

    def __init__(self) -> None:
        self._heap = Heap()
        self._variables: dict[tuple[str, str], int] = {}  # by module and name; they outlive a launch

    @_reporting("allocate")
    def allocate(self, nbytes: int) -> int:
        """The address of fresh, poisoned memory, aligned to 256 bytes and far from any other."""
        return self._heap.allocate(int(nbytes)).base

    @_reporting("free")
    def free(self, address: int) -> None:
        self._heap.free(address)

    def write(self, address: int, data: bytes | Array) -> None:
        self.write_rows(address, 0, _as_bytes(data)[None])

    def read(self, address: int, nbytes: int) -> Array:
        return self.read_rows(address, 0, 1, nbytes).reshape(-1)

    @_reporting("write")
    def write_rows(self, address: int, pitch: int, data: Array) -> None:
        """Each row of bytes starts `pitch` after the last."""
        allocation = self._heap.find(address, (len(data) - 1) * pitch + data.shape[1])
        allocation.write_rows(address - allocation.base, pitch, data)

    @_reporting("read")
    def read_rows(self, address: int, pitch: int, count: int, width: int) -> Array:
        allocation = self._heap.find(address, (count - 1) * pitch + width)
        return allocation.read_rows(address - allocation.base, pitch, count, width)

    @_reporting("fill")
    def fill(self, address: int, byte: int, nbytes: int) -> None:
        allocation = self._heap.find(address, nbytes)
        allocation.fill(address - allocation.base, nbytes, byte, defined=True)

    @_reporting("poison")
    def poison(self, address: int, nbytes: int) -> None:
        """Makes memory as it was when fresh: NaN to the host, and a fault for a kernel to read."""
        allocation = self._heap.find(address, nbytes)
        allocation.fill(address - allocation.base, nbytes, POISON, defined=False)

    @_reporting("cuTensorMapEncodeTiled")
    def encode_tiled(
        self,
        data_type: int,
        address: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        element_strides: Sequence[int],
        interleave: int,
        swizzle: int,
        l2_promotion: int,
        oob_fill: int,
    ) -> bytes:
        """A tensor map, from the driver call's arguments: cuda.h's numbers, and the innermost first."""
        shape = tuple(sizes), tuple(strides), tuple(box), tuple(element_strides)
        return TensorMap(address, data_type, swizzle, oob_fill, *shape).encode(
            interleave, l2_promotion, im2col=False
        )

    @_reporting("cuTensorMapEncodeIm2col")
    def encode_im2col(
        self,
        data_type: int,
        address: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        lower: Sequence[int],
        upper: Sequence[int],
        channels_per_pixel: int,
        pixels_per_column: int,
        element_strides: Sequence[int],
        interleave: int,
        swizzle: int,
        l2_promotion: int,
        oob_fill: int,
    ) -> bytes:
        """As `encode_tiled`. The corners too are innermost first, as CUTLASS passes them."""
        shape = tuple(sizes), tuple(strides), (channels_per_pixel,), tuple(element_strides)
        tensor = TensorMap(
            address, data_type, swizzle, oob_fill, *shape, pixels_per_column, tuple(lower), tuple(upper)
        )
        return tensor.encode(interleave, l2_promotion, im2col=True)

    def launch(
        self,
        ptx: str,
        kernel_name: str,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        params: Sequence[bytes],
        shared_bytes: int = 0,
        *,
        blocks: Sequence[int] | None = None,
        traffic: bool = False,
        overlaps: bool = False,
    ) -> Counters:
        """Runs a kernel with every check on.

        `blocks` chooses some of the grid, by linear index. `traffic` counts each block's sectors. `overlaps`
        says that on a GPU the launch may start before the one ahead of it ends, so that it has to wait.
        """
        with _reporting(f"kernel {kernel_name}"), np.errstate(all="ignore"):
            kernel = load(ptx, kernel_name)
            declared = kernel.entry.parameters
            given, wanted = [len(value) for value in params], [parameter.size for parameter in declared]
            if given != wanted:
                raise Fault(f"its parameters have {wanted} bytes, and the arguments have {given}")
            packed = bytearray(kernel.parameters_size)
            for parameter, value in zip(declared, params, strict=True):
                offset = kernel.names.offsets[parameter.name]
                packed[offset : offset + parameter.size] = value
            launch = Launch(
                launching.extents("grid", grid, launching.MAX_GRID),
                launching.extents("block", block, launching.MAX_BLOCK),
                self._upload(bytes(packed)),
                self._module_variables(ptx, kernel),
                shared_bytes,
                kernel.dynamic_shared_start + shared_bytes if shared_bytes else kernel.static_shared_end,
                kernel.local_size,
                kernel.copies_in_bulk,
                GlobalMemory(self._heap, TrafficLog() if traffic else None, overlaps),
            )
            if not overlaps:
                self._heap.settle()
            try:
                return launching.run(kernel, launch, blocks)
            finally:
                self.free(launch.parameters)

    def _upload(self, data: bytes | Array) -> int:
        raw = _as_bytes(data)
        address = self.allocate(raw.size)
        self.write(address, raw)
        return address

    def _module_variables(self, ptx: str, kernel: Kernel) -> dict[str, int]:
        addresses = {}
        for variable in kernel.entry.variables:
            if variable.name in kernel.names.numbers:
                if (ptx, variable.name) not in self._variables:
                    address = self._variables[ptx, variable.name] = self.allocate(variable.size)
                    self.fill(address, 0, variable.size)
                    self.write(address, variable.initial)
                addresses[variable.name] = self._variables[ptx, variable.name]
        return addresses


def launch(
    ptx: str,
    kernel_name: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    *,
    blocks: Sequence[int] | None = None,
    traffic: bool = False,
) -> Counters:
    """Runs one kernel. A NumPy array is a pointer, changed in place; a NumPy scalar or bytes is a value."""
    for name, given, kind, suits in (
        ("ptx", ptx, "text", isinstance(ptx, str)),
        ("kernel_name", kernel_name, "text", isinstance(kernel_name, str)),
        ("grid", grid, "one to three whole numbers", _is_whole(grid) or _are_whole(grid)),
        ("block", block, "one to three whole numbers", _is_whole(block) or _are_whole(block)),
        ("args", args, "a list", isinstance(args, Sequence)),
        ("shared_bytes", shared_bytes, "a whole number", _is_whole(shared_bytes)),
        ("blocks", blocks, "a list of whole numbers", blocks is None or _are_whole(blocks)),
    ):
        if not suits:
            raise KernelFault(f"{name} is {given!r:.80}, not {kind}")
    machine = Machine()
    arrays = {id(arg): arg for arg in args if isinstance(arg, np.ndarray)}
    addresses = {key: machine._upload(array) for key, array in arrays.items()}
    params = []
    for position, arg in enumerate(args):
        if not isinstance(arg, np.ndarray | np.generic | bytes):
            kinds = "a NumPy array, a NumPy scalar such as np.int32(3), or bytes"
            raise KernelFault(
                f"kernel {kernel_name}: argument {position} is {type(arg).__name__}, not {kinds}"
            )
        value = np.uint64(addresses[id(arg)]) if isinstance(arg, np.ndarray) else arg
        params.append(value.tobytes() if isinstance(value, np.generic) else value)
    before = {key: machine.read(addresses[key], array.nbytes) for key, array in arrays.items()}
    counters = machine.launch(
        ptx, kernel_name, grid, block, params, shared_bytes, blocks=blocks, traffic=traffic
    )
    for key, array in arrays.items():
        after = machine.read(addresses[key], array.nbytes)
        if not np.array_equal(after, before[key]):
            if not array.flags.writeable:
                raise KernelFault(f"kernel {kernel_name}: it writes to a read-only array")
            array[...] = after.view(array.dtype).reshape(array.shape)
    return counters


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer)


def _are_whole(values: object) -> bool:
    items = values.tolist() if isinstance(values, np.ndarray) else values
    return isinstance(items, Sequence | Set) and all(map(_is_whole, items))


def parameter_sizes(ptx: str, kernel_name: str) -> list[int]:
    return [parameter.size for parameter in load(ptx, kernel_name).entry.parameters]
