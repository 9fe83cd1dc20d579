"""Stand-ins for the parts of PyTorch and CuPy that convgen touches, and for a library it has never heard of.

Like the real ones, they queue work on a current stream, and give dropped memory straight back to a pool
for the stream that allocated it, whatever other streams still do with it.
"""

import ctypes
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace

import numpy as np

from convgen.ir.shapes import strides_of
from tests.standin import driver
from tests.standin.system import GLOBAL, Refusal, Work, system

_DLPACK_KINDS = {"int32": 0, "float16": 2, "float32": 2, "float64": 2, "bfloat16": 4, "float8_e4m3fn": 10}
_DLPACK_KINDS |= {"int8": 0, "int16": 0, "int64": 0, "uint8": 1, "uint16": 1, "uint32": 1, "bool": 6}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


class DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


class Stream:
    def __init__(self, ordinal=0, handle=None, blocking=False):
        self.ordinal = ordinal
        self.handle = system.register(system.new_stream(ordinal, blocking)) if handle is None else handle

    def __cuda_stream__(self):
        return 0, self.handle

    @property
    def state(self):
        return system.stream(self.handle, self.ordinal)

    def enqueue(self, run):
        with system.lock:
            system.enqueue(self.state, Work(run))

    def wait_for(self, other):
        with system.lock:
            system.wait(self.state, system.record(other.state))

    def synchronize(self):
        with system.lock:
            system.finish(system.record(self.state))


def synchronize():
    with system.lock:
        system.finish(*system.pending)


class _Current(threading.local):
    def __init__(self):
        self.streams, self.ordinal = {}, 0


class Library:
    """`graph_pools`: memory allocated during its own captures is never handed to anything outside them."""

    def __init__(self, array_class, graph_pools=False):
        self.array_class, self.graph_pools = array_class, graph_pools
        self.current, self.pools = _Current(), defaultdict(list)
        self.copies, self.capturing, self.exported = 0, None, []

    def stream(self, ordinal):
        return self.current.streams.get(ordinal) or Stream(ordinal, 0)

    @contextmanager
    def on(self, stream):
        before = dict(self.current.streams)
        self.current.streams[stream.ordinal] = stream
        try:
            yield stream
        finally:
            self.current.streams = before

    @contextmanager
    def capture(self, stream=None):
        """Gives a function that replays the graph on a stream."""
        stream, work = stream or Stream(), []

        def replay(on):
            for step in work:
                system.enqueue(on.state, step)

        driver.begin_capture(stream.state, GLOBAL)
        self.capturing = replay if self.graph_pools else None
        with self.on(stream):
            yield replay
        self.capturing = None
        work += driver.end_capture(stream.state)

    def allocate(self, size, ordinal):
        stream = self.stream(ordinal)
        with system.lock:
            pool = self.pools[self.capturing or stream.state, size]
            address = pool.pop() if pool else system.allocate(ordinal, size, by_library=True)
            if not stream.state.capture:
                stream.enqueue(lambda: system.machine.poison(address, size))  # what its last user left
        memory = Memory(address, size, ordinal)
        weakref.finalize(memory, pool.append, address)
        return memory

    def array(self, values, order=None, ordinal=0, skip=0):
        """Written on the current stream, with its axes in `order`, `skip` elements into its memory."""
        values = np.asarray(values)
        memory = self.allocate((skip + values.size) * values.itemsize, ordinal)
        strides = strides_of(values.shape, order or tuple(range(values.ndim)))
        array = self.array_class(self, memory, values.shape, strides, values.dtype, skip * values.itemsize)
        array.assign(values)
        return array

    def copy(self, destination, source):
        assert (destination.shape, destination.dtype) == (source.shape, source.dtype)
        self.copies += 1
        read, write = source.reader(), destination.writer()
        self.stream(destination.memory.ordinal).enqueue(lambda: write(read()))


class Memory:
    def __init__(self, ptr, size, ordinal):
        self.ptr, self.size, self.ordinal = ptr, size, ordinal


class Array:
    """Queued work holds addresses and never the array, so dropping one too early shows."""

    def __init__(self, library, memory, shape, strides, dtype, offset=0):
        self.library, self.memory, self.offset = library, memory, offset
        self.shape, self.steps, self.dtype = tuple(shape), tuple(strides), np.dtype(dtype)

    def view(self, change):
        """What a function of a NumPy array makes of this one, on the same memory."""
        backing = np.empty(self.memory.size, np.uint8)
        seen = change(self._over()(backing))
        steps = [stride // seen.itemsize for stride in seen.strides]
        return type(self)(
            self.library, self.memory, seen.shape, steps, self.dtype, seen.ctypes.data - backing.ctypes.data
        )

    def reader(self):
        over, address, size = self._over(), self.memory.ptr, self.memory.size
        return lambda: over(system.machine.read(address, size))

    def writer(self):
        over, address, size = self._over(), self.memory.ptr, self.memory.size

        def write(values):
            backing = system.machine.read(address, size)
            over(backing)[...] = values
            system.machine.write(address, backing)

        return write

    def assign(self, values):
        write = self.writer()
        self.library.stream(self.memory.ordinal).enqueue(lambda: write(values))

    def get(self):
        """Waits for the current stream alone."""
        self.library.stream(self.memory.ordinal).synchronize()
        return self.reader()()

    def capsule(self, address_apart=False):
        shape, strides = ((ctypes.c_int64 * len(self.shape))(*values) for values in (self.shape, self.steps))
        offset = self.offset if address_apart else 0
        tensor = DLTensor(
            *(self.memory.ptr + self.offset - offset, (2, self.memory.ordinal), len(self.shape)),
            *(_DLPACK_KINDS[self.dtype.name], 8 * self.dtype.itemsize, 1, shape, strides, offset),
        )
        self.library.exported.append(tensor)
        return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)

    def __dlpack_device__(self):
        return 2, self.memory.ordinal

    def __dlpack__(self, *, stream=None):
        assert stream != 0, "DLPack forbids stream 0"
        if stream != -1:
            Stream(self.memory.ordinal, stream or 1).wait_for(self.library.stream(self.memory.ordinal))
        return self.capsule(address_apart=True)

    def _over(self):
        shape, dtype, offset = self.shape, self.dtype, self.offset
        strides = [step * dtype.itemsize for step in self.steps]
        return lambda backing: np.ndarray(shape, dtype, backing, offset, strides if prod(shape) else None)


def torch():
    class OutOfMemoryError(RuntimeError):
        pass

    class Tensor(Array):
        is_cuda = True

        def data_ptr(self):
            return self.memory.ptr + self.offset

        def detach(self):
            return self

        def copy_(self, source):
            library.copy(self, source)

        @property
        def device(self):
            return self.memory.ordinal

    def empty_strided(shape, strides, *, dtype, device):
        try:
            memory = library.allocate(prod(shape) * np.dtype(dtype).itemsize, device)
        except Refusal:
            raise OutOfMemoryError("CUDA out of memory") from None
        return Tensor(library, memory, shape, strides, dtype)

    def external_stream(handle, ordinal):
        assert handle > 1, "for a handle of 0, PyTorch makes a new stream"
        return Stream(ordinal, handle)

    library = Library(Tensor, graph_pools=True)
    cuda = SimpleNamespace(
        stream=library.on,
        ExternalStream=external_stream,
        default_stream=lambda ordinal: Stream(ordinal, 0),
        is_available=lambda: False,  # it has no cuDNN to race
    )
    return library, SimpleNamespace(
        **{name: np.dtype(name).type for name in _DLPACK_KINDS},
        Tensor=Tensor,
        empty_strided=empty_strided,
        OutOfMemoryError=OutOfMemoryError,
        cuda=cuda,
        utils=SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=Array.capsule)),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: library.stream(ordinal).handle),
    )


def cupy():
    @contextmanager
    def device(ordinal):
        before, library.current.ordinal = library.current.ordinal, ordinal
        try:
            yield
        finally:
            library.current.ordinal = before

    class ndarray(Array):
        def __init__(self, *arguments):
            if not isinstance(arguments[0], Library):  # CuPy's own signature
                shape, dtype, memory, strides = arguments
                arguments = (library, memory, shape, [step // dtype.itemsize for step in strides], dtype)
            super().__init__(*arguments)

        @property
        def device(self):
            return device(self.memory.ordinal)

    def alloc(size):
        try:
            return library.allocate(size, library.current.ordinal)
        except Refusal:
            raise MemoryError("Out of memory allocating") from None

    def from_external(stream):
        version, handle = stream.__cuda_stream__()
        assert version == 0 and type(handle) is int
        return library.on(Stream(library.current.ordinal, handle))

    library = Library(ndarray)
    cuda = SimpleNamespace(
        alloc=alloc,
        Device=device,
        Stream=SimpleNamespace(from_external=from_external),
        get_current_stream=lambda ordinal: SimpleNamespace(ptr=library.stream(ordinal).handle),
    )
    return library, SimpleNamespace(ndarray=ndarray, cuda=cuda, copyto=library.copy)
