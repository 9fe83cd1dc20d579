"""The sliding window of a convolution or a pooling."""

from dataclasses import dataclass
from math import prod

from convgen.ir.shapes import Shape, show

Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Padding  # before and after, for each axis

    @classmethod
    def pointwise(cls, rank: int) -> "Window":
        return cls((1,) * rank, (1,) * rank, (1,) * rank, ((0, 0),) * rank)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """Cells from the first tap to the last, on each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def before(self) -> Shape:
        return tuple(before for before, _ in self.padding)

    def positions(self, sizes: Shape) -> Shape:
        """How often the window fits along each padded axis."""
        axes = zip(sizes, self.padding, self.reach, self.stride, strict=True)
        return tuple((size + sum(padding) - reach) // stride + 1 for size, padding, reach, stride in axes)

    def covered(self, counts: Shape) -> Shape:
        """The cells that so many windows span on each axis, less the padding."""
        axes = zip(counts, self.stride, self.reach, self.padding, strict=True)
        return tuple((count - 1) * stride + reach - sum(crop) for count, stride, reach, crop in axes)

    def __str__(self) -> str:
        parts = [show(self.kernel)]
        if max(self.stride) > 1:
            parts.append(f"stride {show(self.stride)}")
        if max(self.dilation) > 1:
            parts.append(f"dilation {show(self.dilation)}")
        if any(map(any, self.padding)):
            sides = (str(a) if a == b else f"({a},{b})" for a, b in self.padding)
            parts.append(f"padding {'x'.join(sides)}")
        return ", ".join(parts)
