"""A program made ready to be tried. Making one needs no context on the GPU, and it pickles."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.choice import Choice, for_any_family, offered
from convgen.compiler.lowering.grouping import Piece
from convgen.compiler.lowering.lower import lower_piece
from convgen.compiler.lowering.ranking import ranked
from convgen.compiler.tuning import TaskKey, key_of
from convgen.compiler.tuning.key import TUNED_OPS
from convgen.ir.dtypes import Array, DType
from convgen.ir.expr import JUMPS, PARTIAL, POLES, Call, Number
from convgen.ir.matmul import Attention, Matmul
from convgen.kernels.conv.direct import Direct
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.gemm.attention.family import PlainAttention
from convgen.kernels.gemm.matmul import PlainMatmul
from convgen.nvrtc import Binary
from convgen.program.records import Group, Program
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.fitting import binary_for

DIRECT = Choice(Direct(), Schedule(), "it is the reference")
# Of one operand. That of tfloat32 allows for the rounded queries and keys too.
_ROUNDING = {DType.FLOAT16: 2**-11, DType.BFLOAT16: 2**-8, DType.TFLOAT32: 2**-8}


@dataclass(frozen=True)
class Trial:
    program: Program  # at the typical sizes
    binary: Binary
    weights: Array  # seeded, so that two programs for one layer hold the same values
    # What rounded operands may change where the reference rounds none, as a share of the results' size.
    rounding: float = 0

    @classmethod
    def of(cls, program: Program, binary: Binary, dtype: DType) -> "Trial":
        wanted = {
            source.key: source for array in program.weights.values() for source in array.recipe.sources()
        }
        return cls(program.typical, binary, pack_weights(program, seeded_checkpoint(wanted, dtype)))

    @property
    def batch(self) -> int:
        return 1 if self.program.fixed_batch else self.program.batch


def comparable(pieces: Iterable[Piece]) -> list[Piece]:
    """One of each distinct piece of a net that can be compared with its `reference_for`."""
    found: dict[tuple[TaskKey, tuple[str, ...]], Piece] = {}
    for piece in pieces:
        op, calls = piece.task.op, piece.task.epilogue.calls
        if isinstance(op, Attention) and op.zeroed_rows == "none":  # a random mask may then give NaN
            calls += op.scores.calls
        if isinstance(op, TUNED_OPS) and not piece.task.is_fused and not any(map(_magnifies_rounding, calls)):
            found.setdefault((key_of(piece.task), tuple(piece.task.open_sizes)), piece)
    return list(found.values())


def reference_for(piece: Piece) -> Choice:
    """A kernel with no tensor cores, that takes every task of the piece's op."""
    match piece.task.op:
        case Matmul():
            return replace(DIRECT, family=PlainMatmul())
        case Attention():
            return replace(
                DIRECT, family=PlainAttention(), schedule=ranked(piece.task, PlainAttention())[0].schedule
            )
    return DIRECT


def _rounding(task: Task[Any]) -> float:
    """A mean of values shrinks with the root of their number, but a large share's error does not."""
    if isinstance(task.op, Attention):
        roundings = 4 + 2 * sqrt(task.typical.inputs[1].shape[-2])
    else:
        roundings = isinstance(task.op, Matmul) and task.dtype is DType.TFLOAT32
    return roundings * _ROUNDING.get(task.dtype, 0)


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
    return replace(Trial.of(program, binary, piece.graph.dtype), rounding=_rounding(piece.task))
