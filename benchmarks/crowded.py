"""Samples that crowd a whole card, one for each tile shape that the suite picks for a persistent kernel.

In those of families.py no block takes a second tile on a real GPU. Here each takes several, so its rings
wrap from one tile to the next, and both consumers have turns. The oracle is too slow, so `direct` judges.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from benchmarks.first_contact import DEVICE, convolution_of
from benchmarks.layers import Row, spec_of
from convgen.compiler.lowering.choice import Choice, choose, offered
from convgen.compiler.lowering.lower import lower_piece
from convgen.compiler.lowering.piece import Piece
from convgen.measure.agreement import compare
from convgen.measure.bench import WrongResult
from convgen.measure.trial import reference_of, trial_of
from convgen.program.records import Launch
from convgen.program.target import Target
from convgen.runtime.selection import gpu_named

TILES_PER_BLOCK = 4  # two for each consumer


@dataclass(frozen=True)
class Crowded:
    name: str
    spec: dict[str, Any]  # a row's layer, with a residual
    target: Target
    family: str
    schedule: dict[str, int]
    batch: int = 1

    def planned(self) -> tuple[Piece, Choice]:
        piece = convolution_of(self.spec, self.target)
        choice = offered(piece.task, self.family, self.schedule)
        assert choice, "a residual takes no schedule away"
        return piece, choice

    def launch(self) -> Launch:
        return next(lower_piece(*self.planned())[0].launches)


def samples(rows: Iterable[Row], target: Target, sm_count: int) -> Iterator[Crowded]:
    seen = set()
    for row in rows:
        task = (piece := convolution_of(spec := spec_of(row), target)).task
        choice = choose(task)
        shape = choice.family.name, str(choice.schedule)
        if shape in seen or not next(lower_piece(piece, choice)[0].launches).is_persistent:
            continue
        seen.add(shape)
        inputs = {"input": spec.pop("input"), "residual": list(task.output.shape)}
        layers = [{**spec["layers"][0], "from": "input"}, {"op": "add", "from": ["layer", "residual"]}]
        spec |= {"inputs": inputs, "layers": layers}
        sample = Crowded(f"crowded_{row['name']}", spec, target, choice.family.name, vars(choice.schedule))
        yield replace(sample, batch=_crowding_batch(sample.launch(), sm_count))


def _crowding_batch(launch: Launch, sm_count: int) -> int:
    return next(
        n for n in count(1) if launch.tiles(n) > TILES_PER_BLOCK * launch.grid(batch=n, sm_count=sm_count)
    )


def against_direct(sample: Crowded) -> None:
    gpu, (piece, choice) = gpu_named(DEVICE), sample.planned()
    if cause := compare(gpu.ordinal, trial_of(piece, choice, gpu), reference_of(piece, gpu), sample.batch):
        raise WrongResult(cause)
