"""Work that is ready for the driver: each step can go onto a stream, or into a CUDA graph."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from convgen.program.records import Launch, TensorMap
from convgen.runtime.gpu.driver import call, cuda, fail
from convgen.runtime.gpu.tensor_maps import MAP_BYTES, MapEncoder, aligned_memory

_ADDRESS = struct.Struct("<Q")


class KernelStep:
    """One launch. The driver copies its parameters whenever it is handed them, so they may then change."""

    def __init__(self, function: Any, launch: Launch, blocks: int, parameters: Sequence[bytes]) -> None:
        self.overlaps = launch.overlaps
        self._function = function
        self._memory = aligned_memory(MAP_BYTES * len(parameters))
        self._memory.raw = b"".join(parameter.ljust(MAP_BYTES, b"\0") for parameter in parameters)
        slots = [ctypes.addressof(self._memory) + MAP_BYTES * index for index in range(len(parameters))]
        self._slots = (ctypes.c_void_p * len(slots))(*slots)
        self._parameters = ctypes.addressof(self._slots)

        self._config, self._node = cuda.CUlaunchConfig(), cuda.CUDA_KERNEL_NODE_PARAMS()
        for geometry in (self._config, self._node):
            geometry.gridDimX, geometry.gridDimY, geometry.gridDimZ = blocks, 1, 1
            geometry.blockDimX, geometry.blockDimY, geometry.blockDimZ = launch.threads, 1, 1
            geometry.sharedMemBytes = launch.shared_bytes
        self._node.func, self._node.kernelParams = function, self._parameters
        if launch.overlaps:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [attribute], 1

    def pointer_setter(self, index: int) -> Callable[[int], None]:
        return partial(_ADDRESS.pack_into, self._memory, MAP_BYTES * index)

    def map_setter(self, index: int, tensor_map: TensorMap[Any], sizes: Sequence[int]) -> MapEncoder:
        return MapEncoder(tensor_map, sizes, ctypes.addressof(self._memory) + MAP_BYTES * index)

    def enqueue(self, stream: int) -> None:
        self._config.hStream = stream
        if status := cuda.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)[0]:
            fail("cuLaunchKernelEx", status)

    def add_to(self, graph: Any) -> Any:
        return call(cuda.cuGraphAddKernelNode, graph, [], 0, self._node)

    def update(self, executable: Any, node: Any) -> None:
        """Gives later launches of a graph the parameters as they now are."""
        if status := cuda.cuGraphExecKernelNodeSetParams(executable, node, self._node)[0]:
            fail("cuGraphExecKernelNodeSetParams", status)


@dataclass(frozen=True)
class ClearStep:
    address: int
    size: int
    overlaps = False

    def enqueue(self, stream: int) -> None:
        call(cuda.cuMemsetD8Async, self.address, 0, self.size, stream)

    def add_to(self, graph: Any) -> Any:
        fill = cuda.CUDA_MEMSET_NODE_PARAMS()
        fill.dst, fill.value, fill.elementSize = self.address, 0, 1
        fill.width, fill.height, fill.pitch = self.size, 1, self.size
        return call(cuda.cuGraphAddMemsetNode, graph, [], 0, fill, call(cuda.cuCtxGetCurrent))


Step = KernelStep | ClearStep
