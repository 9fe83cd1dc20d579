"""Layers that move elements and compute nothing."""

from collections import Counter
from itertools import accumulate, cycle
from math import prod

from convgen.base import limits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Integer, Length, OneOrMore, Positive
from convgen.ir.dtypes import DType
from convgen.ir.graph import Node
from convgen.ir.open_extents import typical
from convgen.ir.resampling import Pad, Repeat
from convgen.ir.shapes import Shape, ceil_div, extent, is_open, larger, most, smaller
from convgen.ir.views import Concat, Reshape, Slice, Transpose


class Moving(Layer):
    @property
    def keeps_type(self) -> bool:
        return True

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)


class _Rearranging(Moving):
    casts_inputs = True


class ConcatLayer(_Rearranging):
    arity = range(1, 1000)

    axis: Integer = 1

    def build(self, scope: Scope) -> Node:
        axis = scope.axis("axis", self.axis)
        for part in scope.inputs:
            for other, pair in enumerate(zip(scope.shape, part.shape, strict=False)):
                if other != axis:
                    scope.agree(*pair, "joins tensors that must agree")
        return scope.add(Concat(axis), *scope.inputs)


class FlattenLayer(_Rearranging):
    axis: Integer = 1

    def build(self, scope: Scope) -> Node:
        axis = scope.axis("axis", self.axis)
        return scope.add(Reshape((*scope.shape[:axis], prod(scope.shape[axis:]))), scope.input)


class ReshapeLayer(_Rearranging):
    shape: tuple[Length, ...]
    batch: Positive | None = None  # a new first axis, where the spec says fixed_batch

    def build(self, scope: Scope) -> Node:
        if self.batch is not None and not scope.draft.fixed_batch:
            raise BadKey("batch", "the batch can change only in a spec with fixed_batch = true")
        wanted = [scope.length("shape", size) for size in self.shape]
        if wanted.count(-1) > 1 or any(typical(size) < 1 for size in wanted if size != -1):
            raise BadKey("shape", "use sizes from 1 up, and -1 for at most one of them")
        for size in filter(is_open, wanted):
            scope.require(size, ">=", 1, "needs a result that is not empty")
        shape = (self.batch or scope.shape[0], *wanted)
        rest = _quotient(scope.shape, [size for size in shape if size != -1]) if -1 in shape else 0
        shape = tuple(rest if size == -1 else size for size in shape)
        scope.require(prod(shape), "==", prod(scope.shape), "must keep the number of elements")
        return scope.add(Reshape(shape), scope.input)


def _quotient(above: Shape, below: list[int]) -> int:
    """Of their products. Equal extents cancel first, since an open product cannot be taken apart."""
    shared = Counter(above) & Counter(below)
    dividend, divisor = (prod((Counter(side) - shared).elements()) for side in (above, below))
    return extent(dividend // divisor) or 1


class TransposeLayer(_Rearranging):
    dim0: Integer | None = None
    dim1: Integer | None = None
    dims: tuple[Integer, ...] | None = None  # as in torch.permute

    def build(self, scope: Scope) -> Node:
        rank = len(scope.shape)
        axes = list(range(rank))
        if self.dims is not None and self.dim0 is self.dim1 is None:
            if self.dims[:1] != (0,) or sorted(scope.axis("dims", a) for a in self.dims[1:]) != axes[1:]:
                raise BadKey("dims", f"list each of the {rank} axes once, with the batch, 0, first")
            axes = [axis % rank for axis in self.dims]
        elif self.dims is None and self.dim0 is not None and self.dim1 is not None:
            first, second = scope.axis("dim0", self.dim0), scope.axis("dim1", self.dim1)
            axes[first], axes[second] = second, first
        else:
            raise BadKey("dims", "give either dims, or both dim0 and dim1")
        return scope.add(Transpose(tuple(axes)), scope.input)


class SliceLayer(_Rearranging):
    axis: Integer = 1
    start: Length | None = None
    stop: Length | None = None
    step: Integer = 1

    def build(self, scope: Scope) -> Node:
        if self.step == 0:
            raise BadKey("step", "use any number but 0")
        axis = scope.axis("axis", self.axis)
        size, forwards = scope.shape[axis], self.step > 0
        ends = (0, size) if forwards else (size - 1, -1)
        start, stop = (
            end if written is None else _within(scope, scope.length(key, written), size, forwards)
            for key, written, end in zip(("start", "stop"), (self.start, self.stop), ends, strict=True)
        )
        count = ceil_div(stop - start, self.step)
        step = self.step if most(count) > 1 else 1
        return scope.add(Slice(axis, extent(start), extent(start + count * step), step), scope.input)


def _within(scope: Scope, index: int, size: int, forwards: bool) -> int:
    """As Python reads a slice's end."""
    if typical(index) < 0:
        scope.require(index, "<=", -1, "counts from the end")
        return larger(index + size, 0 if forwards else -1)
    scope.require(index, ">=", 0, "counts from the start")
    return smaller(index, size if forwards else size - 1)


class SplitLayer(_Rearranging):
    """The parts are NAME.0, NAME.1 and so on."""

    split_size_or_sections: OneOrMore[Positive]
    axis: Integer = 1

    def build(self, scope: Scope) -> Node:
        if self.activation is not None:
            raise BadKey("activation", "a split has several results; put it on the layer before")
        axis = scope.axis("axis", self.axis)
        size, sections = scope.shape[axis], self.split_size_or_sections
        if is_open(size):
            raise BadKey("axis", f"its size is {size}, which only a call gives; take each part with a slice")
        starts = range(0, size, sections[0]) if len(sections) == 1 else [0, *accumulate(sections[:-1])]
        if len(sections) != 1 and sum(sections) != size:
            raise BadKey("split_size_or_sections", f"make the sections add up to {size}")
        if len(starts) > limits.LAYERS:
            raise BadKey("split_size_or_sections", f"that passes the limit of {limits.LAYERS:,} parts")
        parts = [
            scope.add(Slice(axis, start, stop), scope.input, name=f"{scope.name}.{number}")
            for number, (start, stop) in enumerate(zip(starts, [*starts[1:], size], strict=True))
        ]
        return parts[-1]


class RollLayer(Moving):
    """Circular padding at one end of an axis, and a crop at the other."""

    shifts: OneOrMore[Length]
    axis: OneOrMore[Integer]

    def build(self, scope: Scope) -> Node:
        padding = [(0, 0)] * len(scope.shape)
        for axis, shift in _for_each_axis(scope, "shifts", self.shifts, self.axis).items():
            way = -1 if typical(shift) < 0 else 1
            scope.require(way * shift, ">=", 0, "rolls one way")
            cells = way * extent(way * shift % scope.shape[axis])
            padding[axis] = (cells, -cells)
        return scope.add(Pad(tuple(padding), "circular"), scope.input)


class RepeatLayer(Moving):
    repeats: OneOrMore[Length]
    axis: OneOrMore[Integer]

    def build(self, scope: Scope) -> Node:
        counts = _for_each_axis(scope, "repeats", self.repeats, self.axis)
        if not all(scope.require(count, ">=", 1, "needs a copy") for count in counts.values()):
            raise BadKey("repeats", "use numbers from 1 up")
        every_axis = tuple(counts.get(axis, 1) for axis in range(len(scope.shape)))
        return scope.add(Repeat(every_axis, self.op == "repeat_interleave"), scope.input)


def _for_each_axis(scope: Scope, key: str, lengths: tuple[int | str, ...], axes: Shape) -> dict[int, int]:
    if len(lengths) not in (1, len(axes)):
        raise BadKey(key, f"give one number, or one for each of the {len(axes)} axes")
    return {axis: scope.length(key, length) for axis, length in zip(scope.axes("axis", axes), cycle(lengths))}
