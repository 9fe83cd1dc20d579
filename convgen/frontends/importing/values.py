"""What flows along a foreign graph's edges while it is imported."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing.extents import Extents, reshaped
from convgen.frontends.importing.opaque import Opaque
from convgen.ir.dtypes import Array


@dataclass(frozen=True)
class Tensor:
    """A layer's result under a shape that may not be the layer's. Each sample's elements keep their order."""

    layer: str
    shape: Extents

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Iterable[Any]) -> "Tensor":
        """One size may be -1."""
        return Tensor(self.layer, reshaped(self.shape, shape))


@dataclass(frozen=True)
class Positions(Tensor):
    """Where a max pool found its maxima. An unpool reads the pool itself, so they are written on demand."""

    pooled: Extents  # of the pool's input
    written: Callable[[], Tensor]

    def reshape(self, shape: Iterable[Any]) -> Tensor:
        return self.written().reshape(shape)


# An array is a value that is known before the net runs.
Value = Tensor | Array


def same_rows(array: Array) -> bool:
    if len(array) == 1 or isinstance(array, Opaque):
        return len(array) == 1
    return array.strides[0] == 0 or bool((array == array[:1]).all())


def as_value(value: Value | float) -> Value:
    return value if isinstance(value, Tensor | Opaque) else np.asarray(value)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise SpecError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank
