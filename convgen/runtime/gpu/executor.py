"""A program on a GPU: its launches queued on any stream, from any thread, with no wait."""

import threading
from collections.abc import Callable, Mapping, Sequence

from convgen.ir.size import Size
from convgen.nvrtc import Binary
from convgen.program.records import Divisor, Launch, Pointer, Program
from convgen.runtime.executor import Chunk, Executor, Observer, PackedWeights
from convgen.runtime.gpu.device import Gpu, workspace_addresses
from convgen.runtime.gpu.driver import cuda, fail
from convgen.runtime.gpu.lanes import Lane, Lanes
from convgen.runtime.gpu.replay import EdgeUse, Replay, Script
from convgen.runtime.gpu.steps import ClearStep, KernelStep
from convgen.runtime.gpu.streams import Keeper, is_capturing


class GpuExecutor(Executor):
    """`edges` are always the addresses of the inputs and then the outputs, each a multiple of 16."""

    def __init__(self, program: Program, binary: Binary, weights: PackedWeights, gpu: Gpu) -> None:
        super().__init__(program, binary, weights, gpu)
        self.gpu, self.keeper = gpu, Keeper(gpu)
        self._lock = threading.Lock()
        self._lanes = Lanes(gpu)
        self.edges = [region.start.buffer for region in (*program.inputs.values(), *program.outputs.values())]
        self._owned.callback(self._lanes.close)
        self._owned.callback(self.keeper.close)
        for launch in program.launches:
            gpu.function(self._module, launch)  # the driver loads lazily, and a first call should not wait

    def launch(
        self, stream: int, batch: int, edges: Sequence[int], borrow: Callable[[int], int] | None = None
    ) -> bool:
        """Queues one run, and tells whether the stream is capturing.

        `borrow` lends a capture its workspace, out of memory that lives as long as the caller's graph.
        """
        # This is every call's path, so it goes without `call` and `Gpu.current`.
        if status := cuda.cuCtxPushCurrent(self.gpu.context)[0]:
            fail("cuCtxPushCurrent", status)
        try:
            if is_capturing(stream):
                self._capture(stream, batch, edges, borrow)
                return True
            status, stream_id = cuda.cuStreamGetId(stream)
            if status:
                fail("cuStreamGetId", status)
            with self._lock:
                lane = self._lanes.by_stream.get(stream_id)
                if lane is None or (batch, self._values) not in lane.replays:
                    lane = self._prepare(stream_id, batch, edges)
                lane.replays[batch, self._values].launch(stream, edges)
                if status := cuda.cuEventRecord(lane.done, stream)[0]:
                    fail("cuEventRecord", status)
            return False
        finally:
            cuda.cuCtxPopCurrent()

    def script(
        self, batch: int, edges: Sequence[int], workspace: int, weights: Mapping[str, int] | None = None
    ) -> Script:
        """The context must be current. `weights` gives the addresses of another copy of them."""
        program, script = self.program, Script(edges)
        inside = {**workspace_addresses(program, batch, workspace), **(weights or {})}
        for chunk in self.chunks(dict(zip(self.edges, edges, strict=True)), inside, batch):
            if zeroed := program.zeroed_bytes(batch):
                script.steps.append(ClearStep(workspace, zeroed))
            for launch in program.launches:
                self._add(script, launch, chunk)
        return script

    def run_edges(self, edges: Mapping[str, int], batch: int, observe: Observer | None) -> None:
        """An observer sees the groups one at a time. The results still come from the path that calls take."""
        if batch == 0:
            return
        if observe:
            super().run_edges(edges, batch, observe)
            for region in self.program.outputs.values():
                buffer = self.program.buffers[region.start.buffer]
                self.gpu.retire(edges[buffer.name], buffer.size(batch=batch))
        self.launch(self.gpu.stream, batch, [edges[name] for name in self.edges])
        self.gpu.wait()

    def _prepare(self, stream_id: int, batch: int, edges: Sequence[int]) -> Lane:
        with self.gpu.current():
            lane = self._lanes.open(stream_id)
            if (batch, self._values) not in lane.replays:
                lane.make_room(self.program.workspace_bytes(batch))
                lane.replays[batch, self._values] = Replay(self.gpu, self.script(batch, edges, lane.address))
        return lane

    def _capture(
        self, stream: int, batch: int, edges: Sequence[int], borrow: Callable[[int], int] | None
    ) -> None:
        workspace = 0
        if size := self.program.workspace_bytes(batch):
            with self._lock:
                workspace = borrow(size) if borrow else self._lanes.for_capture(stream, size)
        self.script(batch, edges, workspace).enqueue(stream)

    def _add(self, script: Script, launch: Launch, chunk: Chunk) -> None:
        gpu = self.gpu
        parameters = [self._encode(argument, chunk, gpu.sm_count) for argument in launch.arguments]
        blocks = launch.grid(batch=chunk.batch, sm_count=gpu.sm_count)
        step = KernelStep(gpu.function(self._module, launch), launch, blocks, parameters)
        script.steps.append(step)
        for index, argument in enumerate(launch.arguments):
            if isinstance(argument, Size | Divisor):
                continue
            pointer = argument if isinstance(argument, Pointer) else argument.base
            if pointer.buffer not in self.edges:
                continue
            if isinstance(argument, Pointer):
                setter = step.pointer_setter(index)
            else:
                setter = step.map_setter(
                    index, argument, [n(batch=chunk.batch, sm_count=gpu.sm_count) for n in argument.sizes]
                )
            edge = self.edges.index(pointer.buffer)
            offset = chunk.addresses[pointer.buffer] - script.edges[edge] + pointer.offset
            script.uses.setdefault(step, []).append(EdgeUse(edge, offset, setter))
