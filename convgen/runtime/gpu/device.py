"""One GPU as a device. Its methods wait for their work, on a stream that is nobody else's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convgen.errors import DeviceError, Error
from convgen.ir.dtypes import Array
from convgen.nvrtc import Binary
from convgen.program.records import Launch, Pointer, Program, TensorMap
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.driver import call, cuda
from convgen.runtime.gpu.steps import KernelStep
from convgen.runtime.gpu.tensor_maps import encoded
from convgen.runtime.rows import Rows

POISON = 0xFF  # NaN in every float type
_HOST, _DEVICE = cuda.CUmemorytype.CU_MEMORYTYPE_HOST, cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE


@dataclass
class Module:
    handle: Any
    functions: dict[str, Any] = field(default_factory=dict)


class Gpu:
    """Get one from `open_gpu`. It uses the primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        count = driver.device_count()
        if ordinal >= count:
            raise DeviceError(f"there is no cuda:{ordinal}; the driver sees {count} GPU{'s' * (count != 1)}")
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        self._handle = call(cuda.cuDeviceGet, ordinal)
        self.card: str = call(cuda.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode()
        self.memory_bytes: int = call(cuda.cuDeviceTotalMem, self._handle)
        self.capability = 10 * self._ask("COMPUTE_CAPABILITY_MAJOR") + self._ask("COMPUTE_CAPABILITY_MINOR")
        self.sm_count = self._ask("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.l2_bytes = self._ask("L2_CACHE_SIZE")
        self._streams: list[int] = []

    @functools.cached_property
    def context(self) -> Any:
        """Retained on first use, as it takes memory on the GPU, and for the life of the process."""
        return call(cuda.cuDevicePrimaryCtxRetain, self._handle)

    @property
    def stream(self) -> int:
        if not self._streams:
            with self.current():
                flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value
                self._streams.append(int(call(cuda.cuStreamCreate, flags)))
        return self._streams[0]  # the same for two threads that both made one

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and lets this thread allocate and wait while some stream is captured."""
        call(cuda.cuCtxPushCurrent, self.context)
        try:
            relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = call(cuda.cuThreadExchangeStreamCaptureMode, relaxed)
            try:
                yield
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            cuda.cuCtxPopCurrent()

    def release(self, function: Callable[..., Any], handle: object) -> None:
        """A call that cleans up. After a fault or a fork every call fails, and there is nothing to mend."""
        with suppress(Error), self.current():
            function(handle)

    def reserve(self, size: int) -> int:
        """Memory as the driver gives it, with no work queued and no wait."""
        with self.current():
            return int(call(cuda.cuMemAlloc, max(size, 1)))

    def allocate(self, size: int) -> int:
        """Poisoned, so that no earlier result can pass for one that a kernel failed to write."""
        address = self.reserve(size)
        self.retire(address, size)
        return address

    def free(self, address: int) -> None:
        self.release(cuda.cuMemFree, address)

    def write(self, address: int, data: Array) -> None:
        if data.size:
            self._finish(cuda.cuMemcpyHtoDAsync, address, np.ascontiguousarray(data), data.nbytes)

    def read(self, address: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        if size:
            self._finish(cuda.cuMemcpyDtoHAsync, data, address, size)
        return data

    def write_rows(self, address: int, rows: Rows, data: Array) -> None:
        if rows.count == 1:
            return self.write(address, data)
        copy = cuda.CUDA_MEMCPY2D()
        copy.srcMemoryType, copy.srcHost, copy.srcPitch = _HOST, data.ctypes.data, rows.width
        copy.dstMemoryType, copy.dstDevice, copy.dstPitch = _DEVICE, address, rows.pitch
        copy.WidthInBytes, copy.Height = rows.width, rows.count
        self._finish(cuda.cuMemcpy2DAsync, copy)

    def read_rows(self, address: int, rows: Rows) -> Array:
        if rows.count == 1:
            return self.read(address, rows.width)[None]
        data, copy = np.empty((rows.count, rows.width), np.uint8), cuda.CUDA_MEMCPY2D()
        copy.srcMemoryType, copy.srcDevice, copy.srcPitch = _DEVICE, address, rows.pitch
        copy.dstMemoryType, copy.dstHost, copy.dstPitch = _HOST, data.ctypes.data, rows.width
        copy.WidthInBytes, copy.Height = rows.width, rows.count
        self._finish(cuda.cuMemcpy2DAsync, copy)
        return data

    def copy(self, destination: int, source: int, size: int) -> None:
        self._finish(cuda.cuMemcpyDtoDAsync, destination, source, size)

    def zero(self, address: int, size: int) -> None:
        self._finish(cuda.cuMemsetD8Async, address, 0, size)

    def retire(self, address: int, size: int) -> None:
        if size:
            self._finish(cuda.cuMemsetD8Async, address, POISON, size)

    @contextmanager
    def workspace(self, program: Program, batch: int) -> Iterator[dict[str, int]]:
        start = self.allocate(program.workspace_bytes(batch))
        try:
            yield workspace_addresses(program, batch, start)
        finally:
            self.free(start)

    def load(self, binary: Binary) -> Module:
        """With no cubin, the driver compiles the PTX."""
        with self.current():
            return Module(call(cuda.cuModuleLoadData, binary.cubin or binary.ptx.encode() + b"\0"))

    def unload(self, module: Module) -> None:
        self.release(cuda.cuModuleUnload, module.handle)

    def function(self, module: Module, launch: Launch) -> Any:
        if launch.kernel not in module.functions:
            with self.current():
                function = call(cuda.cuModuleGetFunction, module.handle, launch.kernel.encode())
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(cuda.cuFuncSetAttribute, function, limit, launch.shared_bytes)
            module.functions[launch.kernel] = function
        return module.functions[launch.kernel]

    def encode(self, tensor_map: TensorMap[Pointer], address: int, sizes: Sequence[int]) -> bytes:
        with self.current():
            return encoded(tensor_map, address, sizes)

    def launch(self, module: Module, launch: Launch, blocks: int, parameters: Sequence[bytes]) -> None:
        with self.current():
            KernelStep.given(self.function(module, launch), launch, blocks, parameters).enqueue(self.stream)
        self.wait()

    def wait(self) -> None:
        with self.current():
            call(cuda.cuStreamSynchronize, self.stream)

    def _finish(self, function: Callable[..., Any], *arguments: object) -> None:
        with self.current():
            call(function, *arguments, self.stream)
            call(cuda.cuStreamSynchronize, self.stream)

    def _ask(self, attribute: str) -> int:
        key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(call(cuda.cuDeviceGetAttribute, key, self._handle))


@functools.cache
def open_gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def workspace_addresses(program: Program, batch: int, start: int) -> dict[str, int]:
    buffers = (b for b in program.buffers.values() if b.role.is_in_workspace)
    return {buffer.name: start + buffer.offset(batch=min(batch, program.max_batch)) for buffer in buffers}
