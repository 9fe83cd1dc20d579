"""A task as the matrix product that TMA can feed, whatever the tiles."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight
from convgen.kernels.core.phases import Phase
from convgen.kernels.core.statistics import Statistics, producer_of
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tensor_maps import unmappable
from convgen.kernels.core.work import instructions_of, per_task
from convgen.kernels.gemm.shortcut import joined
from convgen.kernels.gemm.wgmma.sequel import Sequel
from convgen.kernels.gemm.wgmma.source import Source
from convgen.program.records import Packed

MOST_HELD = 2  # operands of a prologue whose values for a whole step are in registers


@dataclass(frozen=True)
class WgmmaProblem:
    task: Task[Conv | ConvTranspose]

    @cached_property
    def typical(self) -> "WgmmaProblem":
        return WgmmaProblem(self.task.typical) if self.task.open_sizes else self

    @cached_property
    def producer(self) -> Task[Conv | ConvTranspose]:
        """The task without its statistic."""
        return producer_of(self.task)

    @cached_property
    def sources(self) -> list[Source]:
        """The sum runs over one after another."""
        return list(map(Source, self.producer.stages[: 1 if self.sequel else None]))

    @cached_property
    def sequel(self) -> Sequel | None:
        return Sequel.of(self.producer)

    @cached_property
    def ending(self) -> Task[Conv | ConvTranspose]:
        """The stage whose epilogue takes the sum, and whose output takes the result."""
        if self.sequel:
            return self.sequel.task
        ending = joined(self.producer) if self.producer.later else self.producer
        assert ending
        return ending

    @property
    def carries(self) -> bool:
        """Whether the first convolution's results wait in registers, rather than start the second's sums."""
        return bool(self.producer.later) and self.task.in_eight_bits

    @property
    def starts_corrected(self) -> bool:
        """Whether the first sums start as what the input's zero point adds to them."""
        return bool(self.sequel and self.task.op.input_zero_point)

    @property
    def phases(self) -> list[Phase]:
        return self.sources[0].phases

    @property
    def positions(self) -> Shape:
        return self.phases[0].positions

    @property
    def pixels(self) -> int:
        """Rows in one sample."""
        return prod(self.positions)

    @property
    def plane_pixels(self) -> int:
        """Rows at one position of the outermost axis."""
        return prod(self.positions[1:])

    @cached_property
    def held(self) -> list[Load]:
        """The operands of the prologue that a thread loads before it waits for a step's stage."""
        loads = self.task.prologue.loads if self.task.prologue else []
        return [load for load in loads if load.per_channel][:MOST_HELD]

    @cached_property
    def prologue_instructions(self) -> int:
        """For each cell of the left matrix: to convert it both ways, and the expression."""
        return 2 + instructions_of(self.task.prologue.expr) if self.task.prologue else 0

    @cached_property
    def residual(self) -> str | None:
        """The operand of the epilogue that TMA brings in: the first that is shaped as the output is."""
        like_output = (
            name
            for name, tensor in self.ending.operands.items()
            if tensor.dtype is self.ending.output.dtype and not unmappable(tensor)
        )
        return next(like_output, None)

    @property
    def fetched(self) -> list[Load]:
        """The operands of the epilogue that each thread loads for itself."""
        return [load for load in self.ending.loads if load.name != self.residual]

    @property
    def staged(self) -> dict[str, Tensor]:
        """The tensors that pass through shared memory in the epilogue."""
        residual = {self.residual: self.ending.operands[self.residual]} if self.residual else {}
        return {**residual, **({"output": self.ending.output} if self.ending.stored else {})}

    @property
    def writes_rows(self) -> bool:
        return len(self.phases) == 1 and all(tensor.pitch for tensor in self.staged.values())

    def statistics(self, strip: int) -> Statistics | None:
        return Statistics.of_strips(self.task, strip, len(self.phases))

    def steps(self, depth: int) -> int:
        """Of all phases together."""
        return sum(source.steps(depth) for source in self.sources)

    def weights(self, depth: int) -> Packed:
        return self.packed(Weight.concatenate([source.weights(depth) for source in self.sources]))

    def packed(self, rows: Weight) -> Packed:
        """In eight bits, each 16 filters are dealt so that a lane's sums are four adjacent channels."""
        if self.task.in_eight_bits:
            depth = rows.shape[1]
            rows = rows.reshape(-1, 4, 2, 2 * depth).transpose(0, 2, 1, 3).reshape(-1, depth)
        return Packed(rows, self.task.weight_dtype)


problem_of = per_task(WgmmaProblem)
