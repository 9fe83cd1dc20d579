"""Finds each product's fastest schedule by timing it, and whether each fusion beats its layers apart.

A candidate is checked before its time counts.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from convgen.compiler.lowering.choice import Choice, Chooser, candidates, choose, is_distrusted, kernels_for
from convgen.compiler.lowering.piece import Piece
from convgen.compiler.tuning import APART, Entry, Tuning, key_of
from convgen.errors import CompileError, DeviceError, KernelFault, SpecError
from convgen.kernels.core.task import Task
from convgen.measure.agreement import first_disagreement
from convgen.measure.rig import Result, Rig
from convgen.measure.tolerance import is_erratic
from convgen.measure.trial import Trial, comparable, reference_of, trial_apart, trial_of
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
_APART = -1  # among the ranks of the finalists
_last_expected: list[tuple[Program, Binary, Rig, list[Result]]] = []


@dataclass(frozen=True)
class Outcome:
    layer: str
    entry: Entry | None  # None if every candidate failed
    timed: int
    offered: int
    rejected: list[str]
    faulty: dict[str, str]  # kernels that faulted or hung, and how. They are not tried again


def tunable(pieces: Iterable[Piece]) -> list[Piece]:
    """One for each entry of a tuning file. A fusion comes after its parts, so that it meets them tuned."""
    with_parts = comparable(each for piece in pieces for each in (*piece.parts, piece))
    possible = (piece for piece in with_parts if _can_run(piece) and not is_erratic(piece))
    return list({key_of(piece.task): piece for piece in possible}.values())


def _can_run(piece: Piece) -> bool:
    """A part cannot, if its spec asks for a family that only fuses."""
    try:
        choose(piece.task)
    except SpecError:
        return False
    return True


def tune(
    pieces: list[Piece],
    gpu: Gpu,
    seconds: float,
    worker: Worker,
    distrusted: Collection[str] = (),
    patience: float = CANDIDATE_SECONDS,
    known: Tuning | None = None,
) -> Iterator[Outcome]:
    """Each piece gets an equal share of the time that is left, and at least one candidate.

    A fusion's parts run as this search found fastest, or else as is `known`.
    """
    deadline, found = time.monotonic() + seconds, known or Tuning()
    with ThreadPoolExecutor(_AHEAD) as compilers:
        for index, piece in enumerate(pieces):
            now = time.monotonic()
            search = _Search(piece, gpu, partial(worker.call, patience), distrusted)
            share = (deadline - now) / (len(pieces) - index)
            search.run(compilers, now + share, partial(found.choose, distrusted=distrusted))
            distrusted = {*distrusted, *search.faulty}
            outcome = search.outcome()
            found = found.with_entry(outcome.entry) if outcome.entry else found
            yield outcome


def ranked(task: Task[Any], distrusted: Collection[str] = ()) -> list[Choice]:
    """The cost model's choice, then each family's best, then each family's second best, and so on."""
    try:
        first, families = choose(task, distrusted), defaultdict(list)
    except SpecError:  # every kernel that fuses it has failed
        return []
    for choice in candidates(task):
        is_first = (choice.family, choice.schedule) == (first.family, first.schedule)
        is_slow = choice.family.name in _SLOW or choice.family.stands_in
        if not (is_first or is_slow or is_distrusted(choice.family.name, task, distrusted)):
            families[choice.family.name].append(choice)
    return [first, *filter(None, chain(*zip_longest(*families.values())))]


class _Search:
    """One piece's candidates. They go by their rank, and the cost model's choice is 0."""

    def __init__(self, piece: Piece, gpu: Gpu, call: Callable[..., Any], distrusted: Collection[str]) -> None:
        self.piece, self.gpu, self.call = piece, gpu, call
        self.choices = ranked(piece.task, distrusted)
        self.timed: dict[int, tuple[float, Trial]] = {}
        self.apart: Trial | None = None  # a fusion's layers alone, once they are found right
        self.rejected: list[str] = []
        self.faulty: dict[str, str] = {}

    def run(self, compilers: Executor, deadline: float, for_parts: Chooser) -> None:
        piece = self.piece
        reference = compilers.submit(reference_of, piece, self.gpu)
        if piece.parts and all(map(_can_run, piece.parts)):
            apart = compilers.submit(trial_apart, piece, for_parts, self.gpu)
            if self._examined(APART, None, apart, reference.result()) is not None:
                self.apart = apart.result()
        self._time_candidates(compilers, deadline, reference)
        self.call(forget_expected)

    def _time_candidates(self, compilers: Executor, deadline: float, reference: Future[Trial]) -> None:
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

    def outcome(self) -> Outcome:
        entry = self._winner() if self.timed or self.apart else None
        return Outcome(self.piece.name, entry, len(self.timed), len(self.choices), self.rejected, self.faulty)

    def _has_a_chance(self, rank: int) -> bool:
        family = self.choices[rank].family
        own = [us for other, (us, _) in self.timed.items() if self.choices[other].family is family]
        outclassed = len(own) >= FINALISTS and min(own) > OUTCLASSED * min(
            us for us, _ in self.timed.values()
        )
        return kernels_for(family.name, self.piece.task) not in self.faulty and not outclassed

    def _time(self, rank: int, compiling: Future[Trial], reference: Trial) -> None:
        choice = self.choices[rank]
        name, blamed = choice.family.name, kernels_for(choice.family.name, self.piece.task)
        if (us := self._examined(f"{name} ({choice.schedule})", blamed, compiling, reference)) is not None:
            self.timed[rank] = us, compiling.result()

    def _examined(
        self, name: str, blamed: str | None, trial: Future[Trial], reference: Trial
    ) -> float | None:
        """A rough time, unless it is rejected."""
        try:
            verdict: float | str = self.call(examine, self.gpu.ordinal, trial.result(), reference)
        except (CompileError, DeviceError) as error:
            verdict = str(error)
        except KernelFault as fault:
            verdict = str(fault)
            if blamed:
                self.faulty[blamed] = verdict
        if isinstance(verdict, str):
            self.rejected.append(f"{name}: {verdict}")
            return None
        return verdict

    def _winner(self) -> Entry:
        """The times so far were taken one after another. The best, and the model's choice, now take turns."""
        fastest = sorted(self.timed, key=lambda rank: self.timed[rank][0])[:FINALISTS]
        ranks = sorted({*fastest, *({0} & self.timed.keys())})
        trials = {rank: self.timed[rank][1] for rank in ranks} | ({_APART: self.apart} if self.apart else {})
        times = dict(zip(trials, self.call(final, self.gpu.ordinal, list(trials.values())), strict=True))
        winner = min(times, key=lambda rank: times[rank] * (1 + MARGIN * (rank != 0)))
        choice = None if winner == _APART else self.choices[winner]
        return Entry(
            **key_of(self.piece.task)._asdict(),
            family=choice.family.name if choice else APART,
            schedule=asdict(choice.schedule) if choice else {},
            us=round(times[winner], 2),
            apart_us=round(times[_APART], 2) if self.apart else None,
            layer=self.piece.name,
            card=self.gpu.card,
            untuned_us=round(times[0], 2) if 0 in times else None,
        )


def examine(ordinal: int, trial: Trial, reference: Trial) -> float | str:
    """A rough time, or how the result is wrong."""
    gpu = open_gpu(ordinal)
    with Rig(gpu, trial) as rig:
        if cause := first_disagreement(gpu, rig.results(), _expected(gpu, reference), reference.tolerance):
            return cause
        return race(gpu, {"trial": rig.contender(rig.copies())}, brief=True)["trial"]


def final(ordinal: int, trials: list[Trial]) -> list[float]:
    gpu = open_gpu(ordinal)
    with ExitStack() as held:
        rigs = [held.enter_context(Rig(gpu, trial)) for trial in trials]
        return list(race(gpu, {str(n): rig.contender(rig.copies()) for n, rig in enumerate(rigs)}).values())


def _expected(gpu: Gpu, reference: Trial) -> list[Result]:
    """The last one is kept: a piece's candidates come one after another, and `direct` is slow."""
    if _last_expected and _last_expected[0][:2] != (reference.program, reference.binary):
        forget_expected()
    if not _last_expected:
        rig = Rig(gpu, reference)
        _last_expected.append((reference.program, reference.binary, rig, rig.results()))
    return _last_expected[0][3]


def forget_expected() -> None:
    if _last_expected:
        _last_expected.pop()[2].close()
