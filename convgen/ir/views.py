"""Ops that only rename memory. None has a kernel: lowering turns each into strides and offsets."""

from dataclasses import dataclass
from math import prod

from convgen.errors import SpecError
from convgen.ir.op import Op
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, ceil_div, most, show


@dataclass(frozen=True)
class View(Op):
    """Another way to read its one input."""

    takes_epilogue = False
    reads_any_type = False


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape  # with the batch

    def output_shape(self, *inputs: Shape) -> Shape:
        if typical(prod(self.shape)) != typical(prod(inputs[0])):  # a rule holds calls to it
            raise SpecError(
                f"{show(inputs[0])} cannot become {show(self.shape)}; keep the number of elements"
            )
        return self.shape


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]  # as in numpy.transpose; the batch stays first

    def output_shape(self, *inputs: Shape) -> Shape:
        return tuple(inputs[0][axis] for axis in self.axes)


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
        return (*inputs[0][: self.axis], size, *inputs[0][self.axis + 1 :])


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
