"""What a call needs from the library that owns its arrays. convgen imports none of them itself."""

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import prod
from types import SimpleNamespace
from typing import Any

from convgen.errors import DeviceError, SpecError
from convgen.ir.dtypes import DType
from convgen.ir.shapes import Shape
from convgen.runtime.gpu.dlpack import CUDA_DEVICES
from convgen.runtime.gpu.driver import LEGACY_STREAM


class Library:
    """Any library that speaks DLPack. That protocol shares arrays, but cannot make or copy them."""

    name = "another library"
    # Whether an array dropped after a call on the current stream is safe from reuse until the call ends.
    orders_reuse = False
    # Whether memory that it hands out during a capture belongs to the graph.
    knows_captures = False

    def on_gpu(self, array: Any) -> bool:
        if hasattr(array, "__dlpack_device__"):
            return array.__dlpack_device__()[0] in CUDA_DEVICES
        return hasattr(array, "__cuda_array_interface__")

    def export(self, array: Any, stream: int | None) -> object:
        """A capsule. With no current stream to read, the producer is told to make ours wait."""
        if not hasattr(array, "__dlpack__"):
            raise BufferError("it has no DLPack; wrap it with cupy.asarray, which waits for its stream")
        return array.__dlpack__(stream=stream or LEGACY_STREAM)

    def current_stream(self, ordinal: int) -> int:
        return LEGACY_STREAM

    def using(self, stream: int, ordinal: int) -> AbstractContextManager[Any]:
        return nullcontext()

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: DType) -> tuple[Any, int]:
        """A new array on the GPU that holds `like`, and its address."""
        raise SpecError(
            f"convgen cannot allocate arrays like this {type(like).__name__}: pass out=, with all arrays "
            "aligned, apart and in the net's layout, or convert with torch.from_dlpack or cupy.from_dlpack"
        )

    def copy(self, destination: Any, source: Any) -> None:
        raise NotImplementedError  # one side of every copy comes from `empty`


class Torch(Library):
    name = "PyTorch"
    orders_reuse = knows_captures = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._dtypes = {dtype: getattr(torch, dtype.numpy.name) for dtype in DType}

    def on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def export(self, array: Any, stream: int | None) -> object:
        # Unlike __dlpack__, this takes a tensor that requires gradients or is not on the current device.
        return self._torch.utils.dlpack.to_dlpack(array)

    def current_stream(self, ordinal: int) -> int:
        # What Inductor and Triton call. torch.cuda.current_stream takes several microseconds.
        return self._torch._C._cuda_getCurrentRawStream(ordinal) or LEGACY_STREAM

    def using(self, stream: int, ordinal: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        wrapped = (
            cuda.default_stream(ordinal) if stream == LEGACY_STREAM else cuda.ExternalStream(stream, ordinal)
        )
        context: AbstractContextManager[Any] = cuda.stream(wrapped)
        return context

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: DType) -> tuple[Any, int]:
        try:
            array = self._torch.empty_strided(shape, strides, dtype=self._dtypes[dtype], device=like.device)
        except self._torch.OutOfMemoryError as error:
            raise DeviceError(f"the GPU is out of memory: {error}") from None
        return array, array.data_ptr()

    def copy(self, destination: Any, source: Any) -> None:
        destination.detach().copy_(source.detach())


class CuPy(Library):
    name = "CuPy"
    orders_reuse = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def on_gpu(self, array: Any) -> bool:
        return True

    def export(self, array: Any, stream: int | None) -> object:
        return array.__dlpack__(stream=-1)  # no waiting: the call follows CuPy's current stream itself

    def current_stream(self, ordinal: int) -> int:
        return self._cupy.cuda.get_current_stream(ordinal).ptr or LEGACY_STREAM

    @contextmanager
    def using(self, stream: int, ordinal: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        with cuda.Device(ordinal), self._wrapped(stream):
            yield

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: DType) -> tuple[Any, int]:
        try:
            with like.device:
                memory = self._cupy.cuda.alloc(prod(shape) * dtype.bytes)
                steps = tuple(stride * dtype.bytes for stride in strides)
                return self._cupy.ndarray(shape, dtype.numpy, memory, steps), memory.ptr
        except MemoryError as error:
            raise DeviceError(f"the GPU is out of memory: {error}") from None

    def copy(self, destination: Any, source: Any) -> None:
        with destination.device:
            self._cupy.copyto(destination, source)

    def _wrapped(self, stream: int) -> Any:
        """A stream of the current device, as CuPy's own. It does not take the stream over."""
        cuda = self._cupy.cuda
        if not hasattr(cuda.Stream, "from_external"):  # before CuPy 14
            return cuda.ExternalStream(stream)
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


_OTHER = Library()


def library_of(array: Any) -> Library | None:
    """The library of an array that lies on a GPU. None for anything else."""
    library = _library_for(type(array))  # type: ignore[arg-type]
    return library if library.on_gpu(array) else None


@functools.cache
def _library_for(kind: type) -> Library:
    for name, array_class, adapter in (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy)):
        if name in sys.modules and issubclass(kind, getattr(sys.modules[name], array_class)):
            return _adapted(adapter, name)
    return _OTHER


@functools.cache
def _adapted(adapter: type[Torch | CuPy], name: str) -> Library:
    return adapter(sys.modules[name])
