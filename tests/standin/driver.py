"""The driver calls that convgen makes, with cuda.h's signatures. Any other call is not found."""

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint8, c_uint64

import numpy as np

from tests.standin import kernels
from tests.standin.abi import (
    CONTEXTS,
    Address,
    Copy2D,
    Handle,
    Handles,
    Ints,
    LaunchConfig,
    Words,
    exported,
    lookup,
)
from tests.standin.kernels import Function, Module
from tests.standin.system import RELAXED, Capture, Event, Stream, Work, require, system

# Devices and contexts


@exported
def cuInit(flags: c_uint):
    require(system.card.capabilities, "NO_DEVICE", "")


@exported
def cuDriverGetVersion(version: Ints):
    version[0] = system.card.version


@exported
def cuGetProcAddress(name: c_char_p, function: Handles, version: c_int, flags: c_uint64, found: Ints):
    function[0] = lookup(name.decode())
    found[0] = not function[0]


@exported
def cuDeviceGetCount(count: Ints):
    count[0] = len(system.card.capabilities)


@exported
def cuDeviceGet(device: Ints, ordinal: c_int):
    require(0 <= ordinal < len(system.card.capabilities), "INVALID_DEVICE", f"no device {ordinal}")
    device[0] = ordinal


@exported
def cuDeviceGetName(name: Address, length: c_int, device: c_int):
    text = f"Stand-in {system.card.capabilities[device]}\0".encode()
    ctypes.memmove(name, text, min(len(text), length))


@exported
def cuDeviceTotalMem(size: Handles, device: c_int):
    size[0] = system.card.memory


@exported
def cuDeviceGetAttribute(value: Ints, attribute: c_int, device: c_int):
    major, minor = divmod(system.card.capabilities[device], 10)
    value[0] = {16: kernels.SM_COUNT, 38: 1024, 75: major, 76: minor, 97: kernels.shared_limit(device)}[
        attribute
    ]


@exported
def cuDevicePrimaryCtxRetain(context: Handles, device: c_int):
    system.retained.add(device)
    context[0] = CONTEXTS + device


@exported
def cuCtxPushCurrent(context: Handle):
    require(context - CONTEXTS in system.retained, "INVALID_CONTEXT", "the context was not retained")
    system.thread.contexts.append(context - CONTEXTS)


@exported
def cuCtxPopCurrent(context: Handles):
    require(system.thread.contexts, "INVALID_CONTEXT", "nothing to pop")
    context[0] = CONTEXTS + system.thread.contexts.pop()


@exported
def cuCtxGetCurrent(context: Handles):
    context[0] = CONTEXTS + system.thread.contexts[-1] if system.thread.contexts else 0


@exported
def cuCtxGetDevice(device: Ints):
    device[0] = system.current()


# Memory


@exported
def cuMemAlloc(address: Handles, size: c_size_t):
    ordinal = system.current()
    system.unsafe()
    require(size, "INVALID_VALUE", "no bytes")
    address[0] = system.allocate(ordinal, size)


@exported
def cuMemFree(address: Address):
    system.current()
    system.unsafe()
    require(address in system.allocations, "INVALID_VALUE", "not an allocation")
    system.require_idle(system.allocations[address])
    system.machine.free(system.allocations.pop(address).address)


def _transfer(run, size, *addresses):
    return Work(run, tuple(system.holding(address, size, system.current()) for address in addresses))


def filling(address, byte, size):
    # convgen's poison is the emulator's too, and there a kernel that reads it faults.
    if byte == 0xFF:
        return _transfer(lambda: system.machine.poison(address, size), size, address)
    return _transfer(lambda: system.machine.fill(address, byte, size), size, address)


@exported
def cuMemsetD8Async(address: Address, byte: c_uint8, size: c_size_t, stream: Handle):
    system.enqueue(system.own_stream(stream), filling(address, byte, size))


@exported
def cuMemcpyHtoDAsync(address: Address, host: Address, size: c_size_t, stream: Handle):
    def run():
        system.machine.write(address, ctypes.string_at(host, size))

    system.enqueue(system.own_stream(stream), _transfer(run, size, address))


@exported
def cuMemcpyDtoHAsync(host: Address, address: Address, size: c_size_t, stream: Handle):
    def run():
        ctypes.memmove(host, system.machine.read(address, size).tobytes(), size)

    system.enqueue(system.own_stream(stream), _transfer(run, size, address))


@exported
def cuMemcpy2DAsync(pointer: POINTER(Copy2D), stream: Handle):
    copy = Copy2D.from_buffer_copy(pointer.contents)
    host, device = sorted((copy.source, copy.target), key=lambda side: side.memory)
    require((host.memory, device.memory) == (1, 2), "NOT_SUPPORTED", "a copy that is not to or from the host")
    require(host.pitch == copy.width <= device.pitch < 2**31, "INVALID_VALUE", "the pitches")
    rows = np.ctypeslib.as_array(ctypes.cast(host.host, POINTER(c_uint8)), (copy.height, copy.width))

    def run():
        if copy.source.memory == host.memory:
            system.machine.write_rows(device.device, device.pitch, rows)
        else:
            rows[...] = system.machine.read_rows(device.device, device.pitch, *rows.shape)

    span = (copy.height - 1) * device.pitch + copy.width
    system.enqueue(system.own_stream(stream), _transfer(run, span, device.device))


@exported
def cuMemcpyDtoDAsync(destination: Address, source: Address, size: c_size_t, stream: Handle):
    require(abs(destination - source) >= size, "INVALID_VALUE", "the ranges overlap")

    def run():
        system.machine.write(destination, system.machine.read(source, size))
        system.clock += size

    system.enqueue(system.own_stream(stream), _transfer(run, size, destination, source))


# Streams and events


def not_captured(handle):
    stream = system.stream(handle)
    system.forbid_during([stream.capture], "CAPTURE_UNSUPPORTED", "the stream is capturing")
    return stream


@exported
def cuStreamCreate(stream: Handles, flags: c_uint):
    stream[0] = system.register(system.new_stream(system.current(), blocking=not flags & 1))


@exported
def cuStreamGetId(stream: Handle, number: Handles):
    number[0] = not_captured(stream).id


@exported
def cuStreamGetDevice(stream: Handle, device: Ints):
    device[0] = not_captured(stream).ordinal


@exported
def cuStreamSynchronize(stream: Handle):
    system.unsafe()
    system.finish(not_captured(stream).last)


@exported
def cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint):
    system.wait(system.stream(stream), system.find(event, Event).mark)


@exported
def cuEventCreate(event: Handles, flags: c_uint):
    event[0] = system.register(Event(system.current(), timed=not flags & 2))


@exported
def cuEventDestroy(event: Handle):
    system.find(event, Event, forget=True)


@exported
def cuEventRecord(event: Handle, stream: Handle):
    event, stream = system.find(event, Event), system.stream(stream)
    require(event.ordinal == stream.ordinal, "INVALID_HANDLE", "the event is another context's")
    event.mark = system.record(stream)


def _mark(event):
    system.unsafe()
    mark = system.find(event, Event).mark
    require(not isinstance(mark, Capture), "CAPTURED_EVENT", "the event was recorded in a capture")
    return mark


@exported
def cuEventQuery(event: Handle):
    mark = _mark(event)
    require(mark is None or mark.ended_at is not None, "NOT_READY", "")


@exported
def cuEventSynchronize(event: Handle):
    system.finish(_mark(event))


@exported
def cuEventElapsedTime(milliseconds: POINTER(c_float), start: Handle, end: Handle):
    require(all(system.find(e, Event).timed and _mark(e) for e in (start, end)), "INVALID_HANDLE", "untimed")
    cuEventQuery(start), cuEventQuery(end)
    milliseconds[0] = _mark(end).ended_at - _mark(start).ended_at + 1


# Captures


@exported
def cuThreadExchangeStreamCaptureMode(mode: Ints):
    mode[0], system.thread.mode = system.thread.mode, mode[0]


@exported
def cuStreamIsCapturing(stream: Handle, status: Ints):
    stream = system.stream(stream)
    peers = system.implicit_peers(stream) if stream.legacy else []
    require(not any(peer.capture for peer in peers), "CAPTURE_IMPLICIT", "a blocking stream is capturing")
    status[0] = 0 if not stream.capture else 1 if stream.capture.valid else 2


@exported
def cuStreamGetCaptureInfo(
    stream: Handle,
    status: Ints,
    number: Handles,
    graph: Handles,
    nodes: Handles,
    edges: Handles,
    count: Handles,
):
    cuStreamIsCapturing(stream, status)
    number[0] = system.stream(stream).capture.id if status[0] else 0
    graph[0] = nodes[0] = edges[0] = count[0] = 0


def begin_capture(stream, mode):
    require(not stream.legacy and not stream.capture, "CAPTURE_UNSUPPORTED", "this stream cannot be captured")
    stream.capture = Capture(next(system.numbers), mode, threading.get_ident())


def end_capture(stream):
    capture = stream.capture
    require(
        capture.mode == RELAXED or capture.thread == threading.get_ident(), "ILLEGAL_STATE", "other thread"
    )
    for joined in system.streams:
        joined.capture = None if joined.capture is capture else joined.capture
    require(capture.valid, "CAPTURE_INVALIDATED", "the capture was spoilt")
    return capture.work


# Kernels


@exported
def cuModuleLoadData(module: Handles, image: Address):
    system.unsafe()
    module[0] = system.register(kernels.load(image, system.current()))


@exported
def cuModuleUnload(module: Handle):
    system.unsafe()
    require(system.find(module, Module).ordinal == system.current(), "INVALID_CONTEXT", "another's module")
    system.require_idle(system.find(module, Module, forget=True))


@exported
def cuModuleGetFunction(function: Handles, module: Handle, name: c_char_p):
    module = system.find(module, Module)
    require(f".entry {name.decode()}(" in module.ptx, "NOT_FOUND", name)
    function[0] = system.register(Function(module, name.decode()))


@exported
def cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int):
    require(attribute == 8 and 0 <= value <= kernels.shared_limit(system.current()), "INVALID_VALUE", value)
    system.find(function, Function).dynamic_shared = value


@exported
def cuLaunchKernelEx(config: POINTER(LaunchConfig), function: Handle, parameters: Address, extra: Address):
    config, function = config[0], system.find(function, Function)
    for attribute in config.attributes[: config.count]:
        require((attribute.id, attribute.value[0]) == (6, 1), "INVALID_VALUE", "an unknown launch attribute")
        kernels.require_overlap(function)
        system.calls["overlapping launches"] += 1
    system.enqueue(system.own_stream(config.stream), kernels.launch_of(function, config, parameters))


@exported
def cuTensorMapEncodeTiled(
    to: Address, kind: c_int, rank: c_uint, address: Address, sizes: Handles, strides: Handles,
    box: Words, steps: Words, interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int,
):  # fmt: skip
    access = (box[:rank], steps[:rank], interleave, swizzle, promotion, fill)
    kernels.encode(system.machine.encode_tiled, to, kind, rank, address, sizes, strides, *access)


@exported
def cuTensorMapEncodeIm2col(
    to: Address, kind: c_int, rank: c_uint, address: Address, sizes: Handles, strides: Handles,
    lower: Ints, upper: Ints, channels: c_uint, pixels: c_uint,
    steps: Words, interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int,
):  # fmt: skip
    box = (lower[: rank - 2], upper[: rank - 2], channels, pixels)
    access = (*box, steps[:rank], interleave, swizzle, promotion, fill)
    kernels.encode(system.machine.encode_im2col, to, kind, rank, address, sizes, strides, *access)


def leaks():
    """What the program made and has not released. Contexts and their streams last as long as a process."""
    objects = [thing for thing in system.objects.values() if not isinstance(thing, Stream | Function)]
    return objects + [block for block in system.allocations.values() if not block.by_library]
