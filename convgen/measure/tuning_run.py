"""Tuning a whole model, into the tuning file in its folder."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from convgen.compiler.driver import lower_model, spec_of
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.lowering.piece import Piece
from convgen.compiler.tuning import TaskKey, add_entry, key_of, read_for_update, tuning_path
from convgen.frontends.model import Model
from convgen.measure.tune import Outcome, tunable, tune
from convgen.measure.worker import Worker
from convgen.program.target import Target
from convgen.runtime.gpu.device import Gpu

# From what is being done and its number of steps, to a function that hears of each.
Showing = Callable[[str, int], AbstractContextManager[Callable[[object], None]]]


class TuningRun:
    def __init__(self, model: Model, dtype: str | None, target: Target) -> None:
        assert model.folder
        self._lower = partial(lower_model, model, dtype, target)
        graph = spec_of(model, dtype).graph
        self._path = tuning_path(model.folder, graph.name)
        nearly = pieces_of(graph, target, fusing="nearly")
        self.pieces = tunable([*pieces_of(graph, target), *nearly, *self._lower().pieces])
        self._tried: set[TaskKey | None] = set()

    def skip_known(self) -> None:
        """Leaves out the layers that the file has already."""
        self._tried |= {entry.key for entry in read_for_update(self._path).entries}
        self.pieces = self._untried(self.pieces)

    def run(self, gpu: Gpu, seconds: float, showing: Showing) -> list[Outcome]:
        outcomes, deadline = list[Outcome](), time.monotonic() + seconds
        with Worker() as worker:
            while pieces := self.pieces:
                faulty = {kernel for outcome in outcomes for kernel in outcome.faulty}
                left, known = deadline - time.monotonic(), read_for_update(self._path)
                with showing("tuning", len(pieces)) as advance:
                    for outcome in tune(pieces, gpu, left, worker, faulty, known=known):
                        outcomes.append(outcome)
                        if outcome.entry:  # each time, so that an interrupted run keeps what it found
                            add_entry(self._path, outcome.entry)
                        advance(outcome)
                # A group that is taken apart can leave room for a fusion that only an estimate speaks for.
                self._tried |= {key_of(piece.task) for piece in pieces}
                self.pieces = self._untried(tunable(self._lower().pieces))
        return outcomes

    def _untried(self, pieces: list[Piece]) -> list[Piece]:
        return [piece for piece in pieces if key_of(piece.task) not in self._tried]


def tune_new_layers(model: Model, target: Target, gpu: Gpu, seconds_each: float) -> None:
    tuning = TuningRun(model, None, target)
    tuning.skip_known()
    tuning.run(gpu, seconds_each * len(tuning.pieces), lambda *_: nullcontext(lambda _: None))
