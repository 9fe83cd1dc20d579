"""A convolution as the matrix product that TMA can feed, whatever the tiles."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from math import prod

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight
from convgen.kernels.core.phases import Phase, cells_gathered, phases_of
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tensor_maps import PixelBox, unmappable
from convgen.kernels.core.work import per_task
from convgen.program.records import Packed


@dataclass(frozen=True)
class WgmmaProblem:
    """Rows are the positions of one box of input pixels. Every phase takes that box, with its own taps."""

    task: Task[Conv | ConvTranspose]

    @cached_property
    def phases(self) -> list[Phase]:
        return phases_of(self.task)

    @cached_property
    def pixel_box(self) -> PixelBox:
        corner = tuple(map(min, zip(*(phase.corner for phase in self.phases), strict=True)))
        return PixelBox(corner, self.phases[0].positions, self.phases[0].window.stride)

    @property
    def pixels(self) -> int:
        """Rows in one sample."""
        return prod(self.pixel_box.positions)

    @cached_property
    def tap_offsets(self) -> list[Shape]:
        """From a position to the input cell of each tap, phase after phase."""
        offsets: list[Shape] = []
        for phase in self.phases:
            axes = zip(
                phase.corner, self.pixel_box.corner, phase.window.reach, phase.window.dilation, strict=True
            )
            offsets += product(*(range(own - first, own - first + reach, d) for own, first, reach, d in axes))
        return offsets

    @cached_property
    def gathered_bytes(self) -> int:
        """Of the left matrix, without its zeros."""
        return cells_gathered(self.task.input, self.phases) * self.task.dtype.bytes

    @property
    def first_taps(self) -> list[int]:
        """Where each phase's taps start, and where the last one's end."""
        return [0, *accumulate(phase.window.taps for phase in self.phases)]

    @property
    def reads_rows(self) -> bool:
        """Whether the input already is the product's left matrix, as for a 1x1 or a linear layer."""
        source = self.task.input
        in_place = self.pixel_box == PixelBox.over(source.sizes) and not any(map(any, self.tap_offsets))
        return in_place and source.pitch is not None

    @cached_property
    def residual(self) -> str | None:
        """The operand of the epilogue that TMA brings in: the first that is shaped as the output is."""
        like_output = (
            name
            for name, tensor in self.task.operands.items()
            if tensor.dtype is self.task.output.dtype and not unmappable(tensor)
        )
        return next(like_output, None)

    @property
    def fetched(self) -> list[Load]:
        """The operands that each thread loads for itself."""
        return [load for load in self.task.loads if load.name != self.residual]

    @property
    def staged(self) -> dict[str, Tensor]:
        """The tensors that pass through shared memory in the epilogue."""
        residual = {self.residual: self.task.operands[self.residual]} if self.residual else {}
        return {**residual, "output": self.task.output}

    @property
    def writes_rows(self) -> bool:
        return len(self.phases) == 1 and all(tensor.pitch for tensor in self.staged.values())

    def weights(self, depth: int) -> Packed:
        """Rows of `depth` input channels, by [phase][group of `depth`][tap][output channel].

        A step's weights are then contiguous, and all taps read a group of channels while L2 holds it.
        """
        parts = []
        for phase in self.phases:
            grouped = phase.weight.pad_to_multiple(3, depth).reshape(
                phase.columns, phase.window.taps, -1, depth
            )
            parts.append(grouped.transpose(2, 1, 0, 3).reshape(-1, depth))
        return Packed(Weight.concatenate(parts), self.task.dtype)


problem_of = per_task(WgmmaProblem)
