"""The emulator as a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from convgen.emulator import Counters, Machine
from convgen.ir.dtypes import Array
from convgen.nvrtc import Binary
from convgen.program.records import Launch, Pointer, Program, TensorMap
from convgen.runtime.rows import Rows


class EmulatedDevice:
    name = "emulator"

    def __init__(self, sm_count: int = 4, sample: Callable[[int], Sequence[int]] | None = None) -> None:
        """Few SMs, so that a persistent kernel's blocks take several tiles each even on a small layer.

        `sample` picks the blocks to run from the size of a grid, and has their traffic counted.
        """
        self.sm_count = sm_count
        self.counters: list[Counters] = []  # one for each launch so far
        self._sample = sample
        self._machine = Machine()

    def allocate(self, size: int) -> int:
        return self._machine.allocate(size)

    def free(self, address: int) -> None:
        self._machine.free(address)

    def write(self, address: int, data: Array) -> None:
        self._machine.write(address, data)

    def read(self, address: int, size: int) -> Array:
        return self._machine.read(address, size)

    def write_rows(self, address: int, rows: Rows, data: Array) -> None:
        self._machine.write_rows(address, rows.pitch, data)

    def read_rows(self, address: int, rows: Rows) -> Array:
        return self._machine.read_rows(address, rows.pitch, rows.count, rows.width)

    def zero(self, address: int, size: int) -> None:
        self._machine.fill(address, 0, size)

    @contextmanager
    def workspace(self, program: Program, batch: int) -> Iterator[dict[str, int]]:
        """A range of its own for each buffer, so that sharing hides no overrun."""
        addresses = {
            buffer.name: self.allocate(buffer.size(batch=batch))
            for buffer in program.buffers.values()
            if buffer.role.is_in_workspace
        }
        try:
            yield addresses
        finally:
            for address in addresses.values():
                self.free(address)

    def retire(self, address: int, size: int) -> None:
        self._machine.poison(address, size)

    def load(self, binary: Binary) -> str:
        return binary.ptx

    def unload(self, module: str) -> None:
        pass

    def encode(self, tensor_map: TensorMap[Pointer], address: int, sizes: Sequence[int]) -> bytes:
        m = tensor_map
        tensor = (m.data_type, address, sizes, m.strides)
        access = (m.element_strides, 0, m.swizzle, m.l2_promotion, 0)
        if m.lower_corner:
            channels, pixels = m.box
            im2col = (*tensor, m.lower_corner, m.upper_corner, channels, pixels, *access)
            return self._machine.encode_im2col(*im2col)
        tiled = (*tensor, m.box, *access)
        return self._machine.encode_tiled(*tiled)

    def launch(self, module: str, launch: Launch, blocks: int, parameters: Sequence[bytes]) -> None:
        chosen = self._sample(blocks) if self._sample else None
        geometry = (launch.kernel, blocks, launch.threads, parameters, launch.shared_bytes)
        self.counters.append(
            self._machine.launch(
                module, *geometry, blocks=chosen, traffic=chosen is not None, overlaps=launch.overlaps
            )
        )
