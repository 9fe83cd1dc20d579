"""The narrow interface that a GPU and the emulator both stand behind."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from convgen.ir.dtypes import Array
from convgen.nvrtc import Binary
from convgen.program.records import Launch, Pointer, Program, TensorMap
from convgen.runtime.rows import Rows


class Device(Protocol):
    name: str  # "emulator", or as in "cuda:0"
    sm_count: int

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def write(self, address: int, data: Array) -> None: ...

    def read(self, address: int, size: int) -> Array: ...

    def write_rows(self, address: int, rows: Rows, data: Array) -> None: ...

    def read_rows(self, address: int, rows: Rows) -> Array:
        """Bytes, as [rows.count, rows.width]."""

    def zero(self, address: int, size: int) -> None: ...

    def workspace(self, program: Program, batch: int) -> AbstractContextManager[dict[str, int]]:
        """An address for each of the program's workspace buffers."""

    def retire(self, address: int, size: int) -> None:
        """A workspace buffer has died, and nothing may rely on what it holds."""

    def load(self, binary: Binary) -> Any: ...

    def unload(self, module: Any) -> None: ...

    def encode(self, tensor_map: TensorMap[Pointer], address: int, sizes: Sequence[int]) -> bytes: ...

    def launch(self, module: Any, launch: Launch, blocks: int, parameters: Sequence[bytes]) -> None: ...
