"""A program made ready to be tried. Making one needs no context on the GPU, and it pickles."""

from collections.abc import Iterable
from dataclasses import dataclass

from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.choice import Choice, for_any_family, offered
from convgen.compiler.lowering.grouping import Piece
from convgen.compiler.lowering.lower import lower_piece
from convgen.compiler.tuning import TaskKey, key_of
from convgen.ir.dtypes import Array, DType
from convgen.ir.expr import JUMPS, PARTIAL, POLES, Call, Number
from convgen.kernels.conv.direct import Direct
from convgen.kernels.core.family import Schedule
from convgen.nvrtc import Binary
from convgen.program.records import Group, Program
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.fitting import binary_for

DIRECT = Choice(Direct(), Schedule(), "it is the reference")


@dataclass(frozen=True)
class Trial:
    program: Program
    binary: Binary
    weights: Array  # seeded, so that two programs for one layer hold the same values

    @classmethod
    def of(cls, program: Program, binary: Binary, dtype: DType) -> "Trial":
        wanted = {
            source.key: source for array in program.weights.values() for source in array.recipe.sources()
        }
        return cls(program, binary, pack_weights(program, seeded_checkpoint(wanted, dtype)))

    @property
    def batch(self) -> int:
        return 1 if self.program.fixed_batch else self.program.batch


def convolutions(pieces: Iterable[Piece]) -> list[Piece]:
    """One of each distinct piece of a net that can be compared with `direct`."""
    found: dict[TaskKey, Piece] = {}
    for piece in pieces:
        if (
            isinstance(piece.task.op, Direct.ops)
            and not piece.task.is_fused
            and not any(map(_magnifies_rounding, piece.task.epilogue.calls))
        ):
            found.setdefault(key_of(piece.task), piece)
    return list(found.values())


def _magnifies_rounding(call: Call) -> bool:
    """On random data, two right kernels could then differ without limit, or both give NaN."""
    if call.function == "div":
        return not isinstance(call.arguments[1], Number)
    return call.function in (*JUMPS, *PARTIAL, *POLES, "threshold", "hardshrink")


def choice_in(group: Group, piece: Piece) -> Choice:
    """The choice that a program made."""
    choice = offered(for_any_family(piece.task), group.family, group.schedule)
    assert choice, "a program's schedules come from its families"
    return choice


def trial_of(piece: Piece, choice: Choice, gpu: Gpu) -> Trial:
    program, device_code = lower_piece(piece, choice)
    binary = binary_for(gpu, program, device_code)
    return Trial.of(program, binary, piece.graph.dtype)
