"""Ops that only rename memory. None has a kernel: lowering turns each into strides and offsets."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from convgen.errors import SpecError
from convgen.ir.op import Op
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Order, Shape, ceil_div, most, resized, show
from convgen.ir.size import Size


@dataclass(frozen=True)
class View(Op):
    """Another way to read its one input."""

    takes_epilogue = False
    reads_any_type = False

    @abstractmethod
    def order(self, source: Shape, order: Order) -> Order | None:
        """That of its axes, if the source's lie in `order`. None if no strides can then give it."""

    @abstractmethod
    def strides(self, source: Shape, strides: Shape) -> Shape:
        """From the source's, which must suit it."""

    def suits(self, source: Shape, strides: Shape) -> bool:
        return True

    def inverse(self, source: Shape) -> "View | None":
        """The view that gives the source back."""
        return None


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape  # with the batch

    def output_shape(self, *inputs: Shape) -> Shape:
        if typical(prod(self.shape)) != typical(prod(inputs[0])):  # a rule holds calls to it
            raise SpecError(
                f"{show(inputs[0])} cannot become {show(self.shape)}; keep the number of elements"
            )
        return self.shape

    def order(self, source: Shape, order: Order) -> Order | None:
        runs = {old[0] if old else None: (old, new) for old, new in self._runs(source)}
        lying = [runs[axis] for axis in (*order, None) if axis in runs]
        if [axis for old, _ in lying for axis in old] != [
            axis for axis in order if axis in self._long(source)
        ]:
            return None
        return (0, *(axis for _, new in lying for axis in new if axis))

    def strides(self, source: Shape, strides: Shape) -> Shape:
        result = [strides[0]] * len(self.shape)
        for old, new in self._runs(source):
            step = strides[old[-1]] if old else 1
            for axis in reversed(new):
                result[axis], step = step, step * self.shape[axis]
        return tuple(result)

    def suits(self, source: Shape, strides: Shape) -> bool:
        """Axes become one only if their cells are evenly spaced. A new batch is made of dense memory."""
        if source[0] != self.shape[0] and any(strides[axis] != 1 for axis in self._long(source)[-1:]):
            return False
        pairs = (pair for old, _ in self._runs(source) for pair in pairwise(old))
        return all(strides[outer] == strides[inner] * source[inner] for outer, inner in pairs)

    def inverse(self, source: Shape) -> View:
        return Reshape(source)

    def _long(self, source: Shape) -> list[int]:
        """The source's axes that it regroups. One of a single cell can lie anywhere."""
        return [axis for axis in range(source[0] == self.shape[0], len(source)) if source[axis] != 1]

    def _runs(self, source: Shape) -> list[tuple[list[int], list[int]]]:
        """The shortest runs of the source's axes and of its own that hold the same cells."""
        old, new, runs = self._long(source), list[int](), []
        if source[0] != self.shape[0]:
            return [(old, list(range(len(self.shape))))]
        for axis in range(1, len(self.shape)):
            new.append(axis)
            cells = Size.of(prod(self.shape[each] for each in new)).expanded
            for count in range(1, len(old)):
                if Size.of(prod(source[each] for each in old[:count])).expanded == cells:
                    runs.append((old[:count], new))
                    old, new = old[count:], []
                    break
        return [*runs, (old, new)]


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]  # as in numpy.transpose; the batch stays first

    def output_shape(self, *inputs: Shape) -> Shape:
        return tuple(inputs[0][axis] for axis in self.axes)

    def order(self, source: Shape, order: Order) -> Order:
        return tuple(map(self.axes.index, order))

    def strides(self, source: Shape, strides: Shape) -> Shape:
        return self.output_shape(strides)

    def inverse(self, source: Shape) -> View:
        return Transpose(tuple(map(self.axes.index, range(len(source)))))


@dataclass(frozen=True)
class Slice(View):
    """The cells range(start, stop, step) of one axis other than the batch. The step may be negative."""

    axis: int
    start: int
    stop: int
    step: int = 1

    def output_shape(self, *inputs: Shape) -> Shape:
        size = ceil_div(self.stop - self.start, self.step)
        if most(size) < 1:
            raise SpecError("the slice is empty; check its start and stop")
        return resized(inputs[0], self.axis, size)

    def order(self, source: Shape, order: Order) -> Order:
        return order

    def strides(self, source: Shape, strides: Shape) -> Shape:
        return resized(strides, self.axis, strides[self.axis] * self.step)


@dataclass(frozen=True)
class Concat(Op):
    """Its inputs are written into it where they belong."""

    takes_epilogue = False
    reads_any_type = False
    axis: int

    def output_shape(self, *inputs: Shape) -> Shape:
        axis = self.axis
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in inputs}) > 1:
            raise SpecError(
                f"cannot join {', '.join(map(show, inputs))}; they may differ only on axis {axis}"
            )
        return (*inputs[0][:axis], sum(shape[axis] for shape in inputs), *inputs[0][axis + 1 :])
