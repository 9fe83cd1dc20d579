"""Weights that come with a call, on the call's GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from convgen.errors import SpecError
from convgen.program.records import Strided
from convgen.runtime.extents import Extents
from convgen.runtime.gpu import dlpack
from convgen.runtime.gpu.device import open_gpu
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.runtime.gpu.libraries import Library, library_of
from convgen.runtime.gpu.streams import is_capturing
from convgen.runtime.host_arrays import cells_of, to_numpy
from convgen.runtime.sharing import Upload


class LiveWeights:
    """Those of the inputs' library and GPU are read in place. Any other is copied there, through the host."""

    def __init__(
        self, weights: Mapping[str, Any], library: Library, ordinal: int, stream: int | None
    ) -> None:
        self.tensors: dict[str, Strided] = {}
        self.addresses: list[int] = []
        self.uploads: list[Upload] = []
        self._held: list[object] = [weights]
        for key, weight in weights.items():
            address, self.tensors[key] = self._in_place(weight, library, ordinal, stream) or self._copied(
                key, weight, ordinal, stream or library.current_stream(ordinal)
            )
            self.addresses.append(address)

    def _in_place(
        self, weight: Any, library: Library, ordinal: int, stream: int | None
    ) -> tuple[int, Strided] | None:
        if library_of(weight) is not library:
            return None
        self._held.append(capsule := library.export(weight, stream))
        address, (where, dtype, shape, strides) = dlpack.read(capsule)
        return (address, Strided(dlpack.type_name(dtype), shape, strides)) if where == ordinal else None

    def _copied(self, key: str, weight: Any, ordinal: int, stream: int) -> tuple[int, Strided]:
        with (gpu := open_gpu(ordinal)).current():
            if is_capturing(stream):
                raise SpecError(
                    f"the weight {key!r} does not lie with the inputs, on {gpu.name} and in their library, "
                    "so a CUDA graph cannot follow it; move it there, or compile a net that keeps its weights"
                )
        cells, tensor = cells_of(to_numpy(f"the weight {key!r}", weight))
        self.uploads.append(upload := Upload(cells, gpu))
        return upload.address, tensor


@dataclass(frozen=True)
class Prepared:
    """Calls of one size, for a caller who vouches for every address."""

    executor: GpuExecutor
    extents: Extents
    captured: set[GpuExecutor]  # the net's, which keeps what a caller's graph may launch

    def launch(self, stream: int, addresses: list[int], borrow: Callable[[int], int] | None = None) -> None:
        """A new list each time: the inputs and the outputs, as `extents` has them, and then the weights."""
        if self.extents.sizes[0] and self.executor.launch(stream, self.extents, addresses, borrow):
            self.captured.add(self.executor)
