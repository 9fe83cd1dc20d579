"""What a convolution and its gradients have in common."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from convgen.ir.shapes import Layout, Shape


class Layer(NamedTuple):
    stride: Shape
    dilation: Shape
    before: Shape  # the padding, which crops the result of a transposed convolution
    after: Shape
    groups: int
    padding_mode: str
    channels_last: bool  # of the results
    device: str
    arch: str | None
    tfloat32: bool | None  # None: as PyTorch's settings say

    def check(self) -> None:
        """PyTorch's layers leave these to their first call, too."""
        if min(*self.stride, *self.dilation) < 1 or min(*self.before, *self.after) < 0:
            raise RuntimeError(
                f"a convolution's stride {self.stride} and dilation {self.dilation} must be positive, "
                f"and its padding {self.before} must not be negative"
            )

    def conv_shape(self, x: Sequence[int], weight: Sequence[int]) -> Shape:
        sizes = ((size - span) // stride + 1 for size, stride, span in self._axes(x, weight))
        return x[0], weight[0], *sizes

    def transposed_shape(self, x: Sequence[int], weight: Sequence[int], extra: Sequence[int]) -> Shape:
        axes = zip(self._axes(x, weight), extra, strict=True)
        sizes = ((size - 1) * stride + span + more for (size, stride, span), more in axes)
        return x[0], weight[1] * self.groups, *sizes

    def weight_shape(self, x: Sequence[int], y: Sequence[int], kernel: Sequence[int]) -> Shape:
        return y[1], x[1] // self.groups, *kernel

    def spare_cells(self, x: Sequence[int], weight: Sequence[int], y: Sequence[int]) -> Shape:
        """At the end of each axis of x, past the last window that gave a cell of y."""
        axes = zip(self._axes(y, weight), x[2:], strict=True)
        return tuple(whole - (size - 1) * stride - span for (size, stride, span), whole in axes)

    def unpadded(self) -> "Layer":
        zeros = (0,) * len(self.stride)
        return self._replace(before=zeros, after=zeros, padding_mode="zeros")

    def empty(self, shape: Sequence[int], dtype: Any, device: Any) -> Any:
        """A tensor that lies as its results do."""
        layout = Layout.CHANNELS_LAST if self.channels_last else Layout.CHANNELS_FIRST
        return torch.empty_permuted(shape, layout.order(len(shape)), dtype=dtype, device=device)

    def _axes(self, x: Sequence[int], weight: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """Each one's size and stride, and the size that holds just one window once it is padded."""
        for axis, size in enumerate(x[2:]):
            reach = (weight[2 + axis] - 1) * self.dilation[axis] + 1
            yield size, self.stride[axis], reach - self.before[axis] - self.after[axis]


# Its fields, as the last arguments of a custom op.
SCHEMA = (
    "int[] stride, int[] dilation, int[] before, int[] after, int groups, str padding_mode, "
    "bool channels_last, str device, str? arch, bool? tfloat32"
)
