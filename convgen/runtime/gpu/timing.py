"""Timing by the GPU's own events. Contenders take turns, so that heat and clocks treat them alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from statistics import median
from typing import Any

from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import call, cuda

ROUNDS = 9
SAMPLE_US = 5000  # far above an event's resolution
MOST_REPEATS = 1000

Work = Callable[[], object]  # queues itself on the GPU's own stream


@dataclass(frozen=True)
class Contender:
    enqueue: Work
    runs: int = 1  # of the work, each time


def race(gpu: Gpu, contenders: Mapping[str, Contender], brief: bool = False) -> dict[str, float]:
    """The median microseconds for one run of each. `brief` takes a single sample."""
    with gpu.current():
        pilots = {name: _sample(gpu, contender, 1) for name, contender in contenders.items()}
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 if brief else ROUNDS):
            for name, contender in contenders.items():
                repeats = _repeats(pilots[name])
                samples[name].append(
                    pilots[name] if brief and repeats == 1 else _sample(gpu, contender, repeats)
                )
    return {name: median(samples[name]) / contenders[name].runs for name in contenders}


def laps(gpu: Gpu, parts: Sequence[Work], whole: Contender) -> list[float]:
    """The median microseconds of each part of the whole. Events between them keep them apart."""
    with gpu.current():
        lead = _repeated(whole.enqueue, _repeats(_sample(gpu, whole, 1)))
        rounds = [_durations(gpu, lead, parts) for _ in range(ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


def _sample(gpu: Gpu, contender: Contender, repeats: int) -> float:
    return _durations(gpu, contender.enqueue, [_repeated(contender.enqueue, repeats)])[0] / repeats


def _repeats(us: float) -> int:
    return ceil(SAMPLE_US / max(us, SAMPLE_US / MOST_REPEATS))


def _repeated(work: Work, times: int) -> Work:
    return lambda: [work() for _ in range(times)]


def _durations(gpu: Gpu, lead: Work, parts: Sequence[Work]) -> list[float]:
    """`lead` keeps the GPU busy while the timed work is queued, and warms it up."""
    with _events(len(parts) + 1) as events:
        for work, event in zip((lead, *parts), events, strict=True):
            work()
            call(cuda.cuEventRecord, event, gpu.stream)
        call(cuda.cuEventSynchronize, events[-1])
        return [1000 * float(call(cuda.cuEventElapsedTime, start, end)) for start, end in pairwise(events)]


@contextmanager
def _events(count: int) -> Iterator[list[Any]]:
    with ExitStack() as owned:
        events = []
        for _ in range(count):
            events.append(call(cuda.cuEventCreate, 0))
            owned.callback(cuda.cuEventDestroy, events[-1])
        yield events
