"""One convolution's share of a sum: the input rows that TMA gathers, and the weights that they meet."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.shapes import Shape, ceil_div, most
from convgen.ir.weight import Weight
from convgen.kernels.core.phases import Phase, cells_gathered, phases_of
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor_maps import PixelBox
from convgen.kernels.core.zero_points import ZeroPoints


@dataclass(frozen=True)
class Source:
    """Rows are the positions of one box of input pixels. Every phase takes that box, with its own taps."""

    task: Task[Conv | ConvTranspose]  # of one stage

    @property
    def name(self) -> str:
        """Of its input's map."""
        return f"{self.task.prefix}input"

    @cached_property
    def phases(self) -> list[Phase]:
        return phases_of(self.task)

    @cached_property
    def zero_points(self) -> ZeroPoints:
        return ZeroPoints(self.task)

    @cached_property
    def pixel_box(self) -> PixelBox:
        corner = tuple(map(min, zip(*(phase.corner for phase in self.phases), strict=True)))
        return PixelBox(corner, self.phases[0].positions, self.phases[0].window.stride)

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

    @property
    def first_taps(self) -> list[int]:
        """Where each phase's taps start, and where the last one's end."""
        return [0, *accumulate(phase.window.taps for phase in self.phases)]

    @cached_property
    def gathered_bytes(self) -> int:
        """Of the left matrix, without its zeros."""
        return cells_gathered(self.task.input, self.phases) * self.task.dtype.bytes

    @property
    def reads_rows(self) -> bool:
        """Whether the input already is the product's left matrix, as for a 1x1 or a linear layer."""
        source = self.task.input
        in_place = self.pixel_box == PixelBox.over(source.sizes) and not any(map(any, self.tap_offsets))
        return in_place and source.pitch is not None

    @cached_property
    def reads_padding(self) -> bool:
        """At any call."""
        box, farthest = self.pixel_box, map(max, zip(*self.tap_offsets, strict=True))
        axes = zip(box.corner, box.upper_corner(self.task.input.sizes), farthest, strict=True)
        return any(most(-first) > 0 or most(last + offset) > 0 for first, last, offset in axes)

    def steps(self, depth: int) -> int:
        """Of all phases together."""
        return len(self.tap_offsets) * ceil_div(self.task.op.in_channels, depth)

    def weights(self, depth: int) -> Weight:
        """Rows of `depth` input channels, by [group of `depth`][tap][output channel].

        A step's weights are then contiguous, and all taps read a group of channels while L2 holds it.
        """
        by_tap = Weight.concatenate([phase.weight.transpose(2, 1, 0, 3) for phase in self.phases])
        grouped = by_tap.pad_to_multiple(3, depth).reshape(*by_tap.shape[:2], -1, depth)
        return grouped.transpose(2, 0, 1, 3).reshape(-1, depth)
