"""Weights as recipes.

Compiling never sees a weight's values. It records, as plain data, how to make each array that a kernel
reads from the tensors of a checkpoint. The methods are NumPy's; the arithmetic is float64.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape, round_up

SCALE = "scale"


@dataclass(frozen=True)
class Weight:
    step: str
    shape: Shape
    operands: tuple["Weight", ...] = ()
    numbers: tuple[int | float, ...] = ()
    key: str = ""
    holds: str = ""  # if not just any numbers: those of an eight-bit type, or a SCALE's, positive and finite

    @staticmethod
    def stored(key: str, shape: Shape, low: float, high: float, holds: str = "") -> "Weight":
        """A tensor of the checkpoint. Seeded stand-ins for it are drawn from [low, high)."""
        return Weight("stored", shape, numbers=(low, high), key=key, holds=holds)

    @staticmethod
    def full(shape: Shape, value: float) -> "Weight":
        return Weight("full", shape, numbers=(value,))

    @staticmethod
    def concatenate(parts: Sequence["Weight"], axis: int = 0) -> "Weight":
        size = sum(part.shape[axis] for part in parts)
        return Weight("concatenate", _with(parts[0].shape, axis, size), tuple(parts), (axis,))

    @property
    def size(self) -> int:
        return prod(self.shape)

    def reshape(self, *shape: int) -> "Weight":
        return Weight("reshape", self._phantom().reshape(shape).shape, (self,))

    def transpose(self, *axes: int) -> "Weight":
        return Weight("transpose", tuple(self.shape[axis] for axis in axes), (self,), axes)

    def pad(self, axis: int, before: int, after: int) -> "Weight":
        """Zeros on both sides of one axis."""
        if before == after == 0:
            return self
        shape = _with(self.shape, axis, before + self.shape[axis] + after)
        return Weight("pad", shape, (self,), (axis, before, after))

    def pad_to_multiple(self, axis: int, multiple: int) -> "Weight":
        return self.pad(axis, 0, round_up(self.shape[axis], multiple) - self.shape[axis])

    def take(self, indices: Sequence[int], axis: int) -> "Weight":
        return Weight("take", _with(self.shape, axis, len(indices)), (self,), (axis, *map(int, indices)))

    def sum(self, axis: int) -> "Weight":
        return Weight("sum", tuple(np.delete(self.shape, axis).tolist()), (self,), (axis,))

    def sqrt(self) -> "Weight":
        return Weight("sqrt", self.shape, (self,))

    def __add__(self, other: "Weight") -> "Weight":
        return self._with_other("add", other)

    def __sub__(self, other: "Weight") -> "Weight":
        return self._with_other("subtract", other)

    def __mul__(self, other: "Weight") -> "Weight":
        return self._with_other("multiply", other)

    def __truediv__(self, other: "Weight") -> "Weight":
        return self._with_other("divide", other)

    def sources(self) -> Iterator["Weight"]:
        """The checkpoint's tensors that this is made from."""
        if self.step == "stored":
            yield self
        for operand in self.operands:
            yield from operand.sources()

    def evaluate(self, checkpoint: Mapping[str, Array]) -> Array:
        if self.step == "stored":
            return np.asarray(checkpoint[self.key]).astype(np.float64)
        with np.errstate(all="ignore"):
            return STEPS[self.step](self, *(operand.evaluate(checkpoint) for operand in self.operands))

    def _with_other(self, step: str, other: "Weight") -> "Weight":
        return Weight(step, np.broadcast_shapes(self.shape, other.shape), (self, other))

    def _phantom(self) -> Array:
        """An array of this shape that takes no memory, so that NumPy can work out a new shape."""
        return np.broadcast_to(False, self.shape)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _pad(array: Array, axis: int, before: int, after: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (before, after)
    return np.pad(array, widths)


STEPS: dict[str, Callable[..., Array | Any]] = {
    "full": lambda weight: np.full(weight.shape, weight.numbers[0], np.float64),
    "eye": lambda weight: np.eye(weight.shape[0]),  # in folders that 0.1.0 built
    "concatenate": lambda weight, *parts: np.concatenate(parts, weight.numbers[0]),
    "reshape": lambda weight, array: array.reshape(weight.shape),
    "transpose": lambda weight, array: array.transpose(weight.numbers),
    "pad": lambda weight, array: _pad(array, *weight.numbers),
    "take": lambda weight, array: array.take(np.array(weight.numbers[1:], int), weight.numbers[0]),
    "sum": lambda weight, array: array.sum(weight.numbers[0]),
    "sqrt": lambda _, array: np.sqrt(array),
    "add": lambda _, left, right: left + right,
    "subtract": lambda _, left, right: left - right,
    "multiply": lambda _, left, right: left * right,
    "divide": lambda _, left, right: left / right,
}
