"""A tensor's bytes as evenly spaced rows, so that copying one part of a concat does not cost the whole."""

from dataclasses import dataclass
from math import gcd

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape
from convgen.program.records import Region

MAX_PITCH = 2**31 - 1  # of a GPU's two-dimensional copy


@dataclass(frozen=True)
class Rows:
    """`count` runs of `width` bytes, which start `pitch` bytes apart."""

    count: int
    width: int
    pitch: int

    @classmethod
    def covering(cls, region: Region, shape: Shape) -> "Rows":
        """One row, unless several leave out at least half of its bytes."""
        item = region.dtype.bytes
        axes = sorted((stride * item, size) for stride, size in zip(region.strides, shape, strict=True))
        axes = [(stride, size) for stride, size in axes if size > 1]
        reaches = [stride * (size - 1) for stride, size in axes]
        best = cls(1, whole := item + sum(reaches), whole)
        for inner in range(len(axes)):
            width, pitch = item + sum(reaches[:inner]), gcd(*(stride for stride, _ in axes[inner:]))
            count = sum(reaches[inner:]) // pitch + 1
            if 2 * width <= pitch <= MAX_PITCH and count * width < best.count * best.width:
                best = cls(count, width, pitch)
        return best

    def tensor(self, data: Array, region: Region, shape: Shape) -> Array:
        """A view of the tensor in `data`, which holds the rows with no gaps between them."""
        steps = (divmod(stride * region.dtype.bytes, self.pitch) for stride in region.strides)
        strides = [rows * self.width + rest for rows, rest in steps]
        return np.ndarray(shape, region.dtype.numpy, data, strides=strides)
