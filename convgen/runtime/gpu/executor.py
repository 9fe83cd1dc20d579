"""A program on a GPU: its launches queued on any stream, from any thread, with no wait."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from convgen.nvrtc import Binary
from convgen.program.records import Program
from convgen.runtime.executor import Executor, Observer, PackedWeights
from convgen.runtime.extents import Extents
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import cuda, fail
from convgen.runtime.gpu.lanes import Lane, Lanes
from convgen.runtime.gpu.parameters import ParameterLayout
from convgen.runtime.gpu.replay import Replay
from convgen.runtime.gpu.script import Script
from convgen.runtime.gpu.streams import Keeper, is_capturing


class GpuExecutor(Executor):
    """`edges` are the addresses of the program's. Those of inputs and outputs are multiples of 16."""

    def __init__(self, program: Program, binary: Binary, weights: PackedWeights, gpu: Gpu) -> None:
        super().__init__(program, binary, weights, gpu)
        self.gpu, self.keeper = gpu, Keeper(gpu)
        self._lock = threading.Lock()
        self._lanes = Lanes(gpu)
        self._owned.callback(self._lanes.close)
        self._owned.callback(self.keeper.close)
        # All of this now, since a first call should not wait. The driver loads a function lazily.
        self._kernels = [(gpu.function(self._modules[each.kernel], each), each) for each in program.launches]
        self._layout = ParameterLayout(program, self.edges, self._weights, gpu.sm_count)
        with gpu.current():
            self._script = Script(self._layout, self._kernels)  # for every call that has no replay

    def launch(
        self, stream: int, extents: Extents, edges: Sequence[int], borrow: Callable[[int], int] | None = None
    ) -> bool:
        """Queues one run, and tells whether the stream is capturing.

        `borrow` lends a capture its workspace, out of memory that lives as long as the caller's graph.
        """
        # This is every call's path, so it goes without `call` and `Gpu.current`.
        if status := cuda.cuCtxPushCurrent(self.gpu.context)[0]:
            fail("cuCtxPushCurrent", status)
        try:
            if is_capturing(stream):
                self._capture(stream, extents, edges, borrow)
                return True
            status, stream_id = cuda.cuStreamGetId(stream)
            if status:
                fail("cuStreamGetId", status)
            with self._lock:
                lane = self._lanes.by_stream.get(stream_id) or self._lanes.open(stream_id)
                if replay := lane.replays.get(extents.sizes) or self._replay_if_due(lane, extents, edges):
                    replay.launch(stream, edges)
                else:
                    self._enqueue(stream, extents, edges, lane.address)
                if status := cuda.cuEventRecord(lane.done, stream)[0]:
                    fail("cuEventRecord", status)
            return False
        finally:
            cuda.cuCtxPopCurrent()

    def launch_in(self, stream: int, extents: Extents, edges: Sequence[int], workspace: int) -> None:
        """Queues one run in the caller's workspace. The caller keeps this executor until it has ended."""
        if status := cuda.cuCtxPushCurrent(self.gpu.context)[0]:
            fail("cuCtxPushCurrent", status)
        try:
            with self._lock:
                self._enqueue(stream, extents, edges, workspace)
        finally:
            cuda.cuCtxPopCurrent()

    def scripts(
        self, extents: Extents, edges: Sequence[int], workspace: int, weights: Mapping[str, int] | None = None
    ) -> list[Script]:
        """One for each chunk. The context must be current. `weights` gives the addresses of another copy."""
        layout = self._layout
        if weights:
            layout = ParameterLayout(self.program, self.edges, weights, self.gpu.sm_count)
        return [Script(layout, self._kernels).fill(workspace, *chunk) for chunk in _chunks(extents, edges)]

    def run_edges(self, edges: Mapping[str, int], extents: Extents, observe: Observer | None) -> None:
        """An observer sees the groups one at a time. The results still come from the path that calls take."""
        if not extents.sizes[0]:
            return
        addresses = [edges[name] for name in self.edges]
        if observe:
            super().run_edges(edges, extents, observe)
            for index in range(len(self.program.inputs), len(addresses)):
                self.gpu.retire(addresses[index], extents.bytes[index])
        self.launch(self.gpu.stream, extents, addresses)
        self.gpu.wait()

    def _replay_if_due(self, lane: Lane, extents: Extents, edges: Sequence[int]) -> Replay | None:
        """Either way, the lane's workspace is then large enough."""
        lane.make_room(extents.workspace_bytes)
        if not lane.is_due(extents.sizes):
            return None
        with self.gpu.current():
            return lane.keep(
                extents.sizes, Replay(self.gpu, self.scripts(extents, edges, lane.address), edges)
            )

    def _capture(
        self, stream: int, extents: Extents, edges: Sequence[int], borrow: Callable[[int], int] | None
    ) -> None:
        with self._lock:
            workspace = 0
            if size := extents.workspace_bytes:
                workspace = borrow(size) if borrow else self._lanes.for_capture(stream, size)
            self._enqueue(stream, extents, edges, workspace)

    def _enqueue(self, stream: int, extents: Extents, edges: Sequence[int], workspace: int) -> None:
        is_whole = extents.sizes[0] <= extents.max_batch
        for chunk in [(edges, (*extents.sizes, 0))] if is_whole else _chunks(extents, edges):
            self._script.fill(workspace, *chunk).enqueue(stream)


def _chunks(extents: Extents, edges: Sequence[int]) -> Iterator[tuple[list[int], tuple[int, ...]]]:
    """The edges and the sizes of each."""
    batch, *named = extents.sizes
    for first in range(0, batch, extents.max_batch):
        moved = [start + first * size for start, size in zip(edges, extents.sample_bytes, strict=True)]
        yield moved, (min(batch - first, extents.max_batch), *named, first)
