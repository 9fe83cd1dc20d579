"""Finds each convolution's fastest schedule by timing it. A candidate is checked before its time counts."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain, zip_longest
from typing import Any

from convgen.dtypes import Array
from convgen.errors import CompileError, DeviceError, KernelFault
from convgen.kernels.task import Task
from convgen.lowering.choice import Choice, candidates, choose
from convgen.lowering.lower import Piece
from convgen.nvrtc import Binary
from convgen.program import Program
from convgen.runtime.gpu.device import Gpu, open_gpu
from convgen.runtime.gpu.timing import race
from convgen.trials.agreement import disagreement, result_of
from convgen.trials.rig import Rig
from convgen.trials.trial import DIRECT, Trial, trial_of
from convgen.tuning import Entry, key_of
from convgen.worker import Worker

CANDIDATE_SECONDS = 60
FINALISTS = 3
MARGIN = 0.02  # a smaller gain over the cost model's choice may be noise
_SLOW = ("direct", "im2col")  # tried only where they are the cost model's choice
_last_expected: list[tuple[Program, Binary, Array]] = []


@dataclass(frozen=True)
class Outcome:
    layer: str
    entry: Entry | None  # None if every candidate failed
    timed: int
    offered: int
    rejected: list[str]


def tune(pieces: list[Piece], gpu: Gpu, seconds: float, worker: Worker) -> Iterator[Outcome]:
    """Each piece gets an equal share of the time that is left, and at least one candidate."""
    deadline = time.monotonic() + seconds
    for index, piece in enumerate(pieces):
        now = time.monotonic()
        yield _tune_piece(piece, gpu, now + (deadline - now) / (len(pieces) - index), worker)


def ranked(task: Task[Any]) -> list[Choice]:
    """The cost model's choice, then each family's best, then each family's second best, and so on."""
    first, families = choose(task), defaultdict(list)
    for choice in candidates(task):
        if choice.family.name not in _SLOW and (choice.family, choice.schedule) != (
            first.family,
            first.schedule,
        ):
            families[choice.family.name].append(choice)
    return [first, *filter(None, chain(*zip_longest(*families.values())))]


def _tune_piece(piece: Piece, gpu: Gpu, deadline: float, worker: Worker) -> Outcome:
    choices, reference = ranked(piece.task), trial_of(piece, DIRECT, gpu)
    timed: dict[int, tuple[float, Trial]] = {}
    rejected = []
    with ThreadPoolExecutor(ahead := os.cpu_count() or 1) as compilers:
        compiling = [compilers.submit(trial_of, piece, choice, gpu) for choice in choices[:ahead]]
        for rank, choice in enumerate(choices):
            if timed and time.monotonic() > deadline:
                break
            compiling += [
                compilers.submit(trial_of, piece, later, gpu) for later in choices[rank + ahead :][:1]
            ]
            try:
                trial = compiling.pop(0).result()
                verdict = worker.call(CANDIDATE_SECONDS, examine, gpu.ordinal, trial, reference)
            except (CompileError, DeviceError, KernelFault) as error:
                verdict = str(error)
            if isinstance(verdict, str):
                rejected.append(f"{choice.family.name} ({choice.schedule}): {verdict}")
            else:
                timed[rank] = verdict, trial
    if not timed:
        return Outcome(piece.name, None, 0, len(choices), rejected)

    # Those times were taken one after another. The best of them, and the model's choice, now take turns.
    finalists = sorted({*sorted(timed, key=lambda rank: timed[rank][0])[:FINALISTS], *({0} & timed.keys())})
    trials = [timed[rank][1] for rank in finalists]
    times = dict(zip(finalists, worker.call(CANDIDATE_SECONDS, final, gpu.ordinal, trials), strict=True))
    winner = min(times, key=lambda rank: times[rank] * (1 + MARGIN * (rank > 0)))
    arch, batch, task = key_of(piece.task)
    entry = Entry(
        arch=arch,
        batch=batch,
        task=task,
        family=choices[winner].family.name,
        schedule=asdict(choices[winner].schedule),
        layer=piece.name,
        card=gpu.card,
        us=round(times[winner], 2),
        untuned_us=round(times[0], 2) if 0 in times else None,
    )
    return Outcome(piece.name, entry, len(timed), len(choices), rejected)


def examine(ordinal: int, trial: Trial, reference: Trial) -> float | str:
    """A rough time, or how the result is wrong."""
    gpu = open_gpu(ordinal)
    if cause := disagreement(result_of(gpu, trial), _expected(gpu, reference)):
        return cause
    with Rig(gpu, trial) as rig:
        return race(gpu, {"trial": rig.contender(rig.copies())}, brief=True)["trial"]


def final(ordinal: int, trials: list[Trial]) -> list[float]:
    gpu = open_gpu(ordinal)
    with ExitStack() as held:
        rigs = [held.enter_context(Rig(gpu, trial)) for trial in trials]
        return list(race(gpu, {str(n): rig.contender(rig.copies()) for n, rig in enumerate(rigs)}).values())


def _expected(gpu: Gpu, reference: Trial) -> Array:
    """The last one is kept: a piece's candidates come one after another, and `direct` is slow."""
    if not _last_expected or _last_expected[0][:2] != (reference.program, reference.binary):
        _last_expected[:] = [(reference.program, reference.binary, result_of(gpu, reference))]
    return _last_expected[0][2]
