"""Workspaces. Calls on one stream run in turn and can share one; calls on two streams cannot."""

from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import cuda, fail
from convgen.runtime.gpu.replay import Replay
from convgen.runtime.gpu.streams import has_passed, new_event

REPLAYS = 16  # the batch sizes that a lane remembers


class Lane:
    """A workspace, and the replays that point into it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.done = new_event()  # recorded after each call
        self.address = self._size = 0
        self.replays: dict[object, Replay] = {}

    def make_room(self, size: int) -> None:
        """For one more replay, which needs a workspace of this size."""
        if size > self._size:
            self._empty()
            self.address, self._size = self._gpu.reserve(size), size
        if len(self.replays) == REPLAYS:
            self.replays.pop(next(iter(self.replays))).close()

    def close(self) -> None:
        self._empty()
        self._gpu.release(cuda.cuEventDestroy, self.done)

    def _empty(self) -> None:
        if self.address or self.replays:
            self._gpu.release(cuda.cuEventSynchronize, self.done)
        while self.replays:
            self.replays.popitem()[1].close()
        if self.address:
            self._gpu.free(self.address)
        self.address = self._size = 0


class Lanes:
    """One lane for each stream that is busy with a net, and one workspace for each capture of it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.by_stream: dict[int, Lane] = {}  # by the stream's id, which is never reused as its handle is
        self._captured: dict[tuple[int, int, int], int] = {}

    def open(self, stream_id: int) -> Lane:
        """A new stream takes over an idle lane, so that streams which come and go leave nothing behind."""
        if stream_id not in self.by_stream:
            idle = next((key for key, lane in self.by_stream.items() if has_passed(lane.done)), None)
            self.by_stream[stream_id] = Lane(self._gpu) if idle is None else self.by_stream.pop(idle)
        return self.by_stream[stream_id]

    def for_capture(self, stream: int, size: int) -> int:
        """The caller's graph may be replayed on any stream at any time, so nothing else uses this memory."""
        status, _, capture, *_ = cuda.cuStreamGetCaptureInfo(stream)
        if status:
            fail("cuStreamGetCaptureInfo", status)
        key = (int(capture), stream, size)
        if key not in self._captured:
            self._captured[key] = self._gpu.reserve(size)
        return self._captured[key]

    def close(self) -> None:
        while self.by_stream:
            self.by_stream.popitem()[1].close()
        while self._captured:
            self._gpu.free(self._captured.popitem()[1])
