"""A program made ready to be tried. Making one needs no context on the GPU, and it pickles."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.choice import Choice, Chooser, choose, for_any_family, offered
from convgen.compiler.lowering.lower import lower_apart, lower_piece
from convgen.compiler.lowering.piece import Piece
from convgen.compiler.lowering.ranking import ranked
from convgen.compiler.tuning import TaskKey, has_key, key_of
from convgen.ir.dtypes import Array, DType
from convgen.kernels.conv.direct import Direct
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.registry import FAMILIES
from convgen.measure.tolerance import Tolerance, is_erratic, tolerance_of
from convgen.nvrtc import Binary
from convgen.program.records import Group, Program, Region
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.fitting import binary_for

DIRECT = Choice(Direct(), Schedule(), "it is the reference")


@dataclass(frozen=True)
class Trial:
    program: Program  # at the typical sizes
    binary: Binary
    weights: Array  # seeded, so that two programs for one layer hold the same values
    results: tuple[Region, ...]  # that are compared
    tolerance: Tolerance = field(default_factory=Tolerance)  # for those that are compared with this one

    @classmethod
    def of(cls, program: Program, binary: Binary, dtype: DType) -> "Trial":
        """Its results are all that its last group stores."""
        wanted = {
            source.key: source for array in program.weights.values() for source in array.recipe.sources()
        }
        weights, typical = pack_weights(program, seeded_checkpoint(wanted, dtype)), program.typical
        results = (region for last in typical.groups[-1:] for region in (*last.also.values(), last.result))
        return cls(typical, binary, weights, tuple(results))

    @property
    def batch(self) -> int:
        return 1 if self.program.fixed_batch else self.program.batch


def comparable(pieces: Iterable[Piece]) -> list[Piece]:
    """One of each distinct piece of a net that can be compared with its `reference_of`."""
    found: dict[tuple[TaskKey, tuple[str, ...]], Piece] = {}
    for piece in pieces:
        if piece.task.is_fused or (has_key(piece.task) and not is_erratic(piece)):
            found.setdefault((key_of(piece.task), tuple(piece.task.open_sizes)), piece)
    return list(found.values())


def plainest(task: Task[Any]) -> Choice:
    """For an unfused task: the family that takes every task of its op, with no tensor cores."""
    if isinstance(task.op, Direct.ops):
        return DIRECT
    for family in FAMILIES:
        if family.stands_in and isinstance(task.op, family.ops) and not family.objection(task):
            return replace(DIRECT, family=family, schedule=ranked(task, family)[0].schedule)
    return choose(task)


def choice_in(group: Group, piece: Piece) -> Choice:
    """The choice that a program made."""
    choice = offered(for_any_family(piece.task), group.family, group.schedule)
    assert choice, "a program's schedules come from its families"
    return choice


def trial_of(piece: Piece, choice: Choice, gpu: Gpu) -> Trial:
    program, device_code = lower_piece(piece, choice)
    return Trial.of(program, binary_for(gpu, program, device_code), piece.graph.dtype)


def trial_apart(piece: Piece, chooser: Chooser, gpu: Gpu) -> Trial:
    """Each node alone, with the results that the piece stores."""
    program, device_code = lower_apart(piece, chooser)
    trial = Trial.of(program, binary_for(gpu, program, device_code), piece.graph.dtype)
    results = {group.name: group.result for group in trial.program.groups}
    return replace(trial, results=tuple(results[node.name] for node in piece.stored))


def reference_of(piece: Piece, gpu: Gpu) -> Trial:
    return replace(trial_apart(piece, plainest, gpu), tolerance=tolerance_of(piece))
