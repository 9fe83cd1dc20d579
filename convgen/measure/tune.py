"""Finds each convolution's fastest schedule by timing it. A candidate is checked before its time counts."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from convgen.compiler.lowering.choice import Choice, candidates, choose
from convgen.compiler.lowering.grouping import Piece
from convgen.compiler.tuning import Entry, key_of
from convgen.errors import CompileError, DeviceError, KernelFault
from convgen.kernels.core.task import Task
from convgen.measure.agreement import disagreement
from convgen.measure.rig import Result, Rig
from convgen.measure.trial import Trial, reference_for, trial_of
from convgen.measure.worker import Worker
from convgen.nvrtc import Binary
from convgen.program.records import Program
from convgen.runtime.gpu.device import Gpu, open_gpu
from convgen.runtime.gpu.timing import race

CANDIDATE_SECONDS = 60
FINALISTS = 3
MARGIN = 0.02  # a smaller gain over the cost model's choice may be noise
OUTCLASSED = 1.4  # a family whose first few are so much slower than the best gets no more turns
_AHEAD = os.cpu_count() or 1  # candidates that compile while one is timed
_SLOW = ("direct", "im2col")  # tried only where they are the cost model's choice
_last_expected: list[tuple[Program, Binary, Rig, Result]] = []


@dataclass(frozen=True)
class Outcome:
    layer: str
    entry: Entry | None  # None if every candidate failed
    timed: int
    offered: int
    rejected: list[str]
    faulty: dict[str, str]  # families that faulted or hung, and how. They are not tried again


def tune(
    pieces: list[Piece],
    gpu: Gpu,
    seconds: float,
    worker: Worker,
    distrusted: Collection[str] = (),
    patience: float = CANDIDATE_SECONDS,
) -> Iterator[Outcome]:
    """Each piece gets an equal share of the time that is left, and at least one candidate."""
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(_AHEAD) as compilers:
        for index, piece in enumerate(pieces):
            now = time.monotonic()
            search = _Search(piece, gpu, partial(worker.call, patience), distrusted)
            search.time_candidates(compilers, now + (deadline - now) / (len(pieces) - index))
            distrusted = {*distrusted, *search.faulty}
            yield search.outcome()


def ranked(task: Task[Any], distrusted: Collection[str] = ()) -> list[Choice]:
    """The cost model's choice, then each family's best, then each family's second best, and so on."""
    first, families = choose(task, distrusted), defaultdict(list)
    for choice in candidates(task):
        is_first = (choice.family, choice.schedule) == (first.family, first.schedule)
        if choice.family.name not in (*_SLOW, *distrusted) and not (is_first or choice.family.stands_in):
            families[choice.family.name].append(choice)
    return [first, *filter(None, chain(*zip_longest(*families.values())))]


class _Search:
    """One piece's candidates. They go by their rank, and the cost model's choice is 0."""

    def __init__(self, piece: Piece, gpu: Gpu, call: Callable[..., Any], distrusted: Collection[str]) -> None:
        self.piece, self.gpu, self.call = piece, gpu, call
        self.choices = ranked(piece.task, distrusted)
        self.timed: dict[int, tuple[float, Trial]] = {}
        self.rejected: list[str] = []
        self.faulty: dict[str, str] = {}

    def time_candidates(self, compilers: Executor, deadline: float) -> None:
        reference = compilers.submit(trial_of, self.piece, reference_for(self.piece), self.gpu)
        waiting = filter(self._has_a_chance, range(len(self.choices)))
        compiling: deque[tuple[int, Future[Trial]]] = deque()
        while not self.timed or time.monotonic() < deadline:
            for rank in islice(waiting, _AHEAD - len(compiling)):
                compiling.append((rank, compilers.submit(trial_of, self.piece, self.choices[rank], self.gpu)))
            if not compiling:
                break
            rank, trial = compiling.popleft()
            if self._has_a_chance(rank):
                self._time(rank, trial, reference.result())
        self.call(forget_expected)

    def outcome(self) -> Outcome:
        entry = self._winner() if self.timed else None
        return Outcome(self.piece.name, entry, len(self.timed), len(self.choices), self.rejected, self.faulty)

    def _has_a_chance(self, rank: int) -> bool:
        family = self.choices[rank].family
        own = [us for other, (us, _) in self.timed.items() if self.choices[other].family is family]
        outclassed = len(own) >= FINALISTS and min(own) > OUTCLASSED * min(
            us for us, _ in self.timed.values()
        )
        return family.name not in self.faulty and not outclassed

    def _time(self, rank: int, compiling: Future[Trial], reference: Trial) -> None:
        choice = self.choices[rank]
        try:
            verdict = self.call(examine, self.gpu.ordinal, compiling.result(), reference)
        except (CompileError, DeviceError) as error:
            verdict = str(error)
        except KernelFault as fault:
            verdict = self.faulty[choice.family.name] = str(fault)
        if isinstance(verdict, str):
            self.rejected.append(f"{choice.family.name} ({choice.schedule}): {verdict}")
        else:
            self.timed[rank] = verdict, compiling.result()

    def _winner(self) -> Entry:
        """The times so far were taken one after another. The best, and the model's choice, now take turns."""
        fastest = sorted(self.timed, key=lambda rank: self.timed[rank][0])[:FINALISTS]
        finalists = sorted({*fastest, *({0} & self.timed.keys())})
        trials = [self.timed[rank][1] for rank in finalists]
        times = dict(zip(finalists, self.call(final, self.gpu.ordinal, trials), strict=True))
        winner = min(times, key=lambda rank: times[rank] * (1 + MARGIN * (rank > 0)))
        arch, batch, task = key_of(self.piece.task)
        return Entry(
            arch=arch,
            batch=batch,
            task=task,
            family=self.choices[winner].family.name,
            schedule=asdict(self.choices[winner].schedule),
            layer=self.piece.name,
            card=self.gpu.card,
            us=round(times[winner], 2),
            untuned_us=round(times[0], 2) if 0 in times else None,
        )


def examine(ordinal: int, trial: Trial, reference: Trial) -> float | str:
    """A rough time, or how the result is wrong."""
    gpu = open_gpu(ordinal)
    with Rig(gpu, trial) as rig:
        if cause := disagreement(gpu, rig.result(), _expected(gpu, reference), reference.rounding):
            return cause
        return race(gpu, {"trial": rig.contender(rig.copies())}, brief=True)["trial"]


def final(ordinal: int, trials: list[Trial]) -> list[float]:
    gpu = open_gpu(ordinal)
    with ExitStack() as held:
        rigs = [held.enter_context(Rig(gpu, trial)) for trial in trials]
        return list(race(gpu, {str(n): rig.contender(rig.copies()) for n, rig in enumerate(rigs)}).values())


def _expected(gpu: Gpu, reference: Trial) -> Result:
    """The last one is kept: a piece's candidates come one after another, and `direct` is slow."""
    if _last_expected and _last_expected[0][:2] != (reference.program, reference.binary):
        forget_expected()
    if not _last_expected:
        rig = Rig(gpu, reference)
        _last_expected.append((reference.program, reference.binary, rig, rig.result()))
    return _last_expected[0][3]


def forget_expected() -> None:
    if _last_expected:
        _last_expected.pop()[2].close()
