"""Timing by the GPU's own events. Contenders take turns, so that heat and clocks treat them alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil
from statistics import median

from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import call, cuda

ROUNDS = 9
SAMPLE_US = 5000  # far above an event's resolution
MOST_REPEATS = 1000


@dataclass(frozen=True)
class Contender:
    enqueue: Callable[[], object]  # onto the GPU's own stream
    runs: int = 1  # of the work, each time


def race(gpu: Gpu, contenders: Mapping[str, Contender], brief: bool = False) -> dict[str, float]:
    """The median microseconds for one run of each. `brief` takes a single sample."""
    with gpu.current():
        start, end = (call(cuda.cuEventCreate, 0) for _ in range(2))

        def sample(contender: Contender, repeats: int) -> float:
            contender.enqueue()  # keeps the GPU busy while the timed work is queued, and warms it up
            call(cuda.cuEventRecord, start, gpu.stream)
            for _ in range(repeats):
                contender.enqueue()
            call(cuda.cuEventRecord, end, gpu.stream)
            call(cuda.cuEventSynchronize, end)
            return 1000 * float(call(cuda.cuEventElapsedTime, start, end)) / repeats

        try:
            pilot = {name: sample(contender, 1) for name, contender in contenders.items()}
            samples: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(1 if brief else ROUNDS):
                for name, contender in contenders.items():
                    repeats = ceil(SAMPLE_US / max(pilot[name], SAMPLE_US / MOST_REPEATS))
                    samples[name].append(sample(contender, repeats))
        finally:
            cuda.cuEventDestroy(start)
            cuda.cuEventDestroy(end)
    return {name: median(samples[name]) / contenders[name].runs for name in contenders}
