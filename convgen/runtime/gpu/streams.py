"""The caller's streams: naming them, ordering them, and keeping things alive until they are done."""

import threading
from collections import deque
from typing import Any

from convgen.errors import SpecError
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import LEGACY_STREAM, call, cuda, fail


def handle_of(stream: Any) -> int:
    """From a stream of PyTorch, CuPy, cuda.core or cuda.bindings, or from a plain handle."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int | cuda.CUstream) or int(handle) < 0:
        raise SpecError(f"stream: give a CUDA stream or its handle, not {stream!r:.80}")
    return int(handle) or LEGACY_STREAM


def is_capturing(stream: int) -> bool:
    status, state = cuda.cuStreamIsCapturing(stream)
    if status:
        fail("cuStreamIsCapturing", status)
    return bool(state)


def new_event() -> Any:
    return call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)


def has_passed(event: Any) -> bool:
    (status,) = cuda.cuEventQuery(event)
    if status and status != cuda.CUresult.CUDA_ERROR_NOT_READY:
        fail("cuEventQuery", status)
    return not status


def follow(gpu: Gpu, consumer: int, producer: int) -> None:
    """Makes one stream wait for what another has queued so far."""
    with gpu.current():
        if not is_capturing(consumer):
            if (ordinal := int(call(cuda.cuStreamGetDevice, consumer))) != gpu.ordinal:
                raise SpecError(f"the stream belongs to cuda:{ordinal}, but the arrays are on {gpu.name}")
        elif producer == LEGACY_STREAM or not is_capturing(producer):
            return  # a capture runs nothing now, and may not depend on work outside itself
        event = new_event()
        try:
            call(cuda.cuEventRecord, event, producer)
            call(cuda.cuStreamWaitEvent, consumer, event, 0)
        finally:
            cuda.cuEventDestroy(event)


class Keeper:
    """Holds arrays that a stream still uses, where their library does not know it and would reuse them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._queued: deque[tuple[Any, object]] = deque()
        self._captured: list[object] = []

    def keep(self, stream: int, arrays: object, scratch: object) -> None:
        """A captured call may be replayed at any time. Its arrays are then the caller's to keep."""
        with self._lock, self._gpu.current():
            while self._queued and has_passed(self._queued[0][0]):
                cuda.cuEventDestroy(self._queued.popleft()[0])
            if is_capturing(stream):
                self._captured.append(scratch)
            else:
                self._queued.append((event := new_event(), (arrays, scratch)))
                call(cuda.cuEventRecord, event, stream)

    def close(self) -> None:
        for event, _ in self._queued:
            self._gpu.release(cuda.cuEventSynchronize, event)
            self._gpu.release(cuda.cuEventDestroy, event)
        self._queued.clear()
        self._captured.clear()
