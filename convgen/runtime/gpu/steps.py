"""Work that is ready for the driver: each step can go onto a stream, or into a CUDA graph."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from convgen.program.records import Launch
from convgen.runtime.gpu.driver import call, cuda, fail
from convgen.runtime.gpu.tensor_maps import MAP_BYTES, aligned_memory


class KernelStep:
    """One launch. The driver copies its parameters whenever it is handed them, so they may then change."""

    def __init__(self, function: Any, launch: Launch, addresses: Sequence[int], memory: object) -> None:
        """Its parameters lie at `addresses`, in `memory`. The grid is still to be set, in `config`."""
        self.function, self.overlaps, self._memory = function, launch.overlaps, memory
        self._slots = (ctypes.c_void_p * len(addresses))(*addresses)
        self.parameters = ctypes.addressof(self._slots)

        self.config, self._node = cuda.CUlaunchConfig(), cuda.CUDA_KERNEL_NODE_PARAMS()
        for geometry in (self.config, self._node):
            geometry.gridDimY, geometry.gridDimZ = 1, 1
            geometry.blockDimX, geometry.blockDimY, geometry.blockDimZ = launch.threads, 1, 1
            geometry.sharedMemBytes = launch.shared_bytes
        self._node.func, self._node.kernelParams = function, self.parameters
        if launch.overlaps:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self.config.attrs, self.config.numAttrs = [attribute], 1

    @classmethod
    def given(cls, function: Any, launch: Launch, blocks: int, parameters: Sequence[bytes]) -> "KernelStep":
        memory = aligned_memory(MAP_BYTES * len(parameters))
        memory.raw = b"".join(parameter.ljust(MAP_BYTES, b"\0") for parameter in parameters)
        start = ctypes.addressof(memory)
        step = cls(function, launch, range(start, start + len(memory), MAP_BYTES), memory)
        step.config.gridDimX = blocks
        return step

    def enqueue(self, stream: int) -> None:
        enqueue_kernels([self], stream)

    def add_to(self, graph: Any) -> Any:
        self._node.gridDimX = self.config.gridDimX
        return call(cuda.cuGraphAddKernelNode, graph, [], 0, self._node)

    def update(self, executable: Any, node: Any) -> None:
        """Gives later launches of a graph the parameters as they now are."""
        if status := cuda.cuGraphExecKernelNodeSetParams(executable, node, self._node)[0]:
            fail("cuGraphExecKernelNodeSetParams", status)


def enqueue_kernels(steps: Iterable[KernelStep], stream: int) -> None:
    launch = cuda.cuLaunchKernelEx
    for step in steps:
        step.config.hStream = stream
        if status := launch(step.config, step.function, step.parameters, 0)[0]:
            fail("cuLaunchKernelEx", status)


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
