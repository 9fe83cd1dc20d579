"""Workspaces. Calls on one stream run in turn and can share one; calls on two streams cannot."""

from contextlib import suppress

from convgen.errors import DeviceError
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import cuda, fail
from convgen.runtime.gpu.replay import Replay
from convgen.runtime.gpu.streams import has_passed, new_event

REPLAYS = 16  # that a lane keeps
WATCHED = 64  # sizes with no replay, whose calls a lane counts
GROWTH = 1.5  # of a workspace, at the least. Each time, the lane waits for its work and loses its replays

Sizes = tuple[int, ...]


class Lane:
    """A workspace, and the replays that point into it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.done = new_event()  # recorded after each call
        self.address = self._size = 0
        self.replays: dict[Sizes, Replay] = {}
        self._calls: dict[Sizes, int] = {}

    def make_room(self, size: int) -> None:
        if size > self._size:
            ample = int(self._size * GROWTH)
            self._empty()
            if ample > size:
                with suppress(DeviceError):  # the GPU may still have room for what is needed
                    self.address, self._size = self._gpu.reserve(ample), ample
            if not self.address:
                self.address, self._size = self._gpu.reserve(size), size

    def is_due(self, sizes: Sizes) -> bool:
        """Counts a call that has no replay. One costs many calls' time, so only a size that repeats gets it.

        To push out another size's, it must repeat often, or many sizes in turn would build one at each call.
        """
        calls = self._calls.pop(sizes, 0) + 1
        if calls >= (2 if len(self.replays) < REPLAYS else REPLAYS):
            return True
        self._calls[sizes] = calls
        if len(self._calls) > WATCHED:
            del self._calls[next(iter(self._calls))]
        return False

    def keep(self, sizes: Sizes, replay: Replay) -> Replay:
        if len(self.replays) == REPLAYS:
            self.replays.pop(next(iter(self.replays))).close()
        self.replays[sizes] = replay
        return replay

    def close(self) -> None:
        self._empty()
        self._gpu.release(cuda.cuEventDestroy, self.done)

    def _empty(self) -> None:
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
        with self._gpu.current():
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
