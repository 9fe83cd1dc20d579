"""A trial on the GPU, with its buffers."""

import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import Shape, ceil_div
from convgen.measure.trial import Trial
from convgen.program.records import Role
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.runtime.gpu.replay import Replay
from convgen.runtime.gpu.script import Script
from convgen.runtime.gpu.steps import KernelStep
from convgen.runtime.gpu.timing import Contender, laps

PERIOD = 1_000_003  # of the random values; a prime, so that no stride lands on the same value again
MOST_COPIES = 256


@dataclass(frozen=True)
class Result:
    """A tensor on the GPU."""

    address: int
    shape: Shape
    strides: Shape  # in elements
    dtype: DType


class Rig(ExitStack):
    """Holds its memory until its `with` block ends."""

    def __init__(self, gpu: Gpu, trial: Trial, batch: int | None = None) -> None:
        super().__init__()
        self._gpu, self._trial, self._batch = gpu, trial, batch or trial.batch
        self._executor = GpuExecutor(trial.program, trial.binary, trial.weights, gpu)

    def results(self) -> list[Result]:
        """From random inputs and a poisoned workspace."""
        program, edges = self._trial.program, self._edges()
        workspace = self._workspace()
        with self._gpu.current():
            for script in self._scripts(edges, workspace):
                script.enqueue(self._gpu.stream)
        self._gpu.wait()
        return [
            Result(
                edges[region.start.buffer] + region.start.offset,
                program.shape_of(region, self._batch),
                region.strides,
                region.dtype,
            )
            for region in self._trial.results
        ]

    def copies(self) -> int:
        """Enough sets of inputs, outputs and weights to push each out of L2 before its next run."""
        buffers = self._trial.program.buffers.values()
        size = sum(
            b.size(batch=self._batch) for b in buffers if b.role in (Role.INPUT, Role.OUTPUT, Role.WEIGHTS)
        )
        return min(1 + ceil_div(2 * self._gpu.l2_bytes, size), MOST_COPIES)

    def contender(self, copies: int) -> Contender:
        """One CUDA graph that runs the program on each set in turn."""
        workspace, scripts = self._workspace(), []
        with self._gpu.current():
            for _ in range(copies):
                scripts += self._scripts(self._edges(), workspace, self._weights())
            replay = Replay(self._gpu, scripts)
        self.callback(replay.close)
        return Contender(lambda: replay.launch(self._gpu.stream), copies)

    def launch_times(self) -> list[float]:
        """The microseconds of each launch within a run, which leaves it what the ones before put in L2."""
        with self._gpu.current():
            scripts = self._scripts(self._edges(), self._workspace())
        steps = [step for script in scripts for step in script.steps]
        times = laps(
            self._gpu, [partial(step.enqueue, self._gpu.stream) for step in steps], self.contender(1)
        )
        kernels = [us for us, step in zip(times, steps, strict=True) if isinstance(step, KernelStep)]
        count = sum(1 for _ in self._trial.program.launches)
        return [sum(kernels[launch::count]) for launch in range(count)]  # over the batch's chunks

    def _allocate(self, size: int) -> int:
        address = self._gpu.allocate(size)
        self.callback(self._gpu.free, address)
        return address

    def _workspace(self) -> int:
        return self._allocate(self._trial.program.workspace_bytes(self._batch))

    def _weights(self) -> dict[str, int]:
        program = self._trial.program
        self._gpu.write(start := self._allocate(program.weights_bytes), self._trial.weights)
        return {name: start + int(program.buffers[name].offset) for name in program.weights}

    def _edges(self) -> dict[str, int]:
        program = self._trial.program
        sizes = {name: program.buffers[name].size(batch=self._batch) for name in self._executor.edges}
        edges = {name: self._allocate(size) for name, size in sizes.items()}
        for name, region in program.inputs.items():
            buffer = region.start.buffer
            self._fill(edges[buffer], sizes[buffer], _random_bytes(name, region.dtype))
        return edges

    def _scripts(
        self, edges: dict[str, int], workspace: int, weights: dict[str, int] | None = None
    ) -> list[Script]:
        executor = self._executor
        in_order = [edges[name] for name in executor.edges]
        return executor.scripts(executor.extents.at(self._batch), in_order, workspace, weights)

    def _fill(self, address: int, size: int, pattern: Array) -> None:
        self._gpu.write(address, pattern[:size])
        filled = pattern.size
        while filled < size:
            self._gpu.copy(address + filled, address, min(filled, size - filled))
            filled *= 2


@lru_cache(8)
def _random_bytes(name: str, dtype: DType) -> Array:
    random = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    if dtype in (DType.UINT8, DType.INT8):  # the whole range, as a picture or a quantized tensor has
        return random.integers(256, size=PERIOD, dtype=np.uint8)
    return dtype.operand(random.standard_normal(PERIOD, np.float32)).view(np.uint8)
