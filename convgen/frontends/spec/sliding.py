"""Sliding windows as tensors, and the convolutions that are made of them."""

from dataclasses import replace
from math import prod

from convgen.frontends.spec.convolutions import Convolution, cropping, filter_window
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Length, Natural, OneOrMore, Positive
from convgen.frontends.spec.windows import WrittenPadding
from convgen.ir.conv import Conv
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.graph import Node
from convgen.ir.matmul import Matmul
from convgen.ir.op import Op
from convgen.ir.open_extents import typical
from convgen.ir.shapes import FEW_CHANNELS, Shape, is_open, show
from convgen.ir.sliding import Correlation, DeformedUnfold, Fold, Unfold
from convgen.ir.views import Reshape, Transpose
from convgen.ir.window import Window


class _Sliding(Layer):
    stride: OneOrMore[Positive] = (1,)
    dilation: OneOrMore[Positive] = (1,)
    padding: WrittenPadding = (0,)

    def _window(self, scope: Scope, kernel: Shape, transposed: bool = False) -> Window:
        return filter_window(scope, kernel, self.stride, self.dilation, self.padding, transposed)


class UnfoldLayer(_Sliding):
    arity = range(1, 4)

    kernel_size: OneOrMore[Positive]

    @property
    def keeps_type(self) -> bool:
        return len(self.sources or ()) < 2

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType) if self.keeps_type else FLOATS

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:1]

    def build(self, scope: Scope) -> Node:
        return scope.add(_unfolding(scope, self._window(scope, self.kernel_size), run=1), *scope.inputs)


class FoldLayer(_Sliding):
    kernel_size: OneOrMore[Positive]
    output_size: tuple[Length, ...]

    def build(self, scope: Scope) -> Node:
        sizes = tuple(scope.length("output_size", size) for size in self.output_size)
        if not 1 <= len(sizes) <= 3 or min(typical(sizes)) < 1:
            raise BadKey("output_size", "give a size from 1 up for each of one to three spatial axes")
        if len(scope.shape) not in (3, 2 + len(sizes)):
            raise BadKey("from", f"{show(scope.shape)} must list its windows on one axis, or on {len(sizes)}")
        batch, cells, *given = scope.shape
        result = replace(scope, inputs=(replace(scope.input, shape=(batch, 1, *sizes)),))
        window = self._window(result, self.kernel_size)
        counts = _positions(window, sizes)
        pairs = zip(given, counts if len(given) > 1 else [prod(counts)], strict=True)
        if not all(scope.require(have, "==", want, "needs a column for each window") for have, want in pairs):
            raise BadKey(
                "output_size", f"it has {show(counts)} windows, but the input has {show(tuple(given))}"
            )
        if not scope.require(cells % window.taps, "==", 0, "needs whole windows"):
            raise BadKey("kernel_size", f"its {window.taps} taps do not divide the input's {cells} channels")
        return scope.add(Fold(window, 1, sizes), _reshaped(scope, scope.input, cells, *counts))


class DeformConvLayer(Convolution):
    arity = range(2, 4)

    def operands(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:1]

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:1]

    def build(self, scope: Scope) -> Node:
        if self.weight_dtype or self.weight_zero_point:
            raise BadKey("weight_dtype", "a deformable convolution has no form in eight bits; leave it out")
        window, run = self._window(scope, transposed=False), scope.shape[1] // self.groups
        outputs = self.out_channels
        weight, bias = self._weights(scope, (outputs, run, *window.kernel), outputs, run * window.taps)
        columns = _step(scope, _unfolding(scope, window, run), *scope.inputs)
        rows = weight.reshape(outputs, run, -1).transpose(0, 2, 1).reshape(outputs, -1, *[1] * window.rank)
        product = Conv(Window.pointwise(window.rank), self.groups, rows, bias, algorithm=self.algorithm)
        return scope.add(product, columns)


class _Dynamic(_Sliding):
    """Its second input has its filters. A group's product is a `Matmul`, unless it is too narrow for one."""

    arity = range(2, 3)
    casts_inputs = True

    groups: Positive = 1

    def _sizes(self, scope: Scope, transposed: bool) -> tuple[int, int, Shape]:
        """A group's input and output channels, and the kernel."""
        shape, channels = scope.inputs[1].shape, scope.shape[1]
        form = "in, out / groups" if transposed else "out, in / groups"
        misfit = BadKey(
            "from",
            f"filters of {show(shape)} do not suit {show(scope.shape)} in {self.groups} groups; "
            f"give [N, {form}, kernel...]",
        )
        if len(shape) != scope.spatial_rank() + 3 or shape[0] not in (1, scope.shape[0]):
            raise misfit
        _, whole, part, *kernel = shape
        if any(map(is_open, kernel)):
            raise BadKey("from", f"the filters are {show(shape)}, but no kernel may depend on a named size")
        inputs, outputs = (whole // self.groups, part) if transposed else (part, whole // self.groups)
        equations = ((whole % self.groups, 0), (channels, inputs * self.groups))
        if not all(scope.require(a, "==", b, "needs filters for its channels") for a, b in equations):
            raise misfit
        return inputs, outputs, tuple(kernel)

    def _is_narrow(self, channels: int, window: Window) -> bool:
        """With so few `channels` to share them, columns would cost more than their product."""
        return typical(channels) <= FEW_CHANNELS and window.taps * self.groups > 1

    def _product(self, scope: Scope, x: Node, matrices: Node) -> tuple[Reshape, Node]:
        """Each group of each pixel's channels times its matrix, and the view that gives that its pixels."""
        batch, _, *sizes = x.shape
        depth, width = matrices.shape[-2:]
        rows = _turned(scope, _reshaped(scope, x, self.groups, depth, prod(sizes)))
        result = _turned(scope, _step(scope, Matmul(scope.dtype), rows, matrices))
        return Reshape((batch, self.groups * width, *sizes)), result


class DynamicConvLayer(_Dynamic):
    def build(self, scope: Scope) -> Node:
        inputs, outputs, kernel = self._sizes(scope, transposed=False)
        window, (x, filters) = self._window(scope, kernel), scope.inputs
        unfolding = _unfolding(replace(scope, inputs=(x,)), window, inputs)
        if self._is_narrow(outputs, window):
            return scope.add(Correlation(window, self.groups, transposed=False), x, filters)
        columns = x if window == Window.pointwise(window.rank) else _step(scope, unfolding, x)
        matrices = _turned(scope, _taps_first(scope, filters, self.groups))
        return scope.add(*self._product(scope, columns, matrices))


class DynamicConvTransposeLayer(_Dynamic):
    output_padding: OneOrMore[Natural] = (0,)

    def build(self, scope: Scope) -> Node:
        inputs, outputs, kernel = self._sizes(scope, transposed=True)
        window = cropping(scope, self._window(scope, kernel, True), self.padding, self.output_padding)
        (x, filters), sizes = scope.inputs, window.covered(scope.shape[2:])
        if min(typical(sizes)) < 1:
            raise BadKey("padding", "it crops the whole output away; lower it")
        if self._is_narrow(inputs, window):
            return scope.add(Correlation(window, self.groups, transposed=True), x, filters)
        columns = _step(scope, *self._product(scope, x, _taps_first(scope, filters, self.groups)))
        return scope.add(Fold(window, outputs, sizes), columns)


def _unfolding(scope: Scope, window: Window, run: int) -> Unfold:
    """The scope's inputs are the cells, and perhaps offsets and a mask."""
    x, *moves = scope.inputs
    counts = _positions(window, x.shape[2:])
    if not moves:
        return Unfold(window, run)
    each, channels = window.taps * window.rank, x.shape[1]
    groups = max(typical(moves[0].shape[1:2] or (0,))[0] // each, 1)
    for node, width in zip(moves, (groups * each, groups * window.taps), strict=False):
        wanted = (x.shape[0], width, *counts)
        fits = (
            scope.require(a, "==", b, "moves every window") for a, b in zip(node.shape, wanted, strict=True)
        )
        if len(node.shape) != len(wanted) or not all(fits):
            raise BadKey("from", f"{node.name!r} is {show(node.shape)}, but its windows need {show(wanted)}")
    if not scope.require(channels % groups, "==", 0, "shares its offsets evenly"):
        raise BadKey("from", f"the offsets have {groups} groups, which do not divide {channels} channels")
    return DeformedUnfold(window, run, groups)


def _positions(window: Window, sizes: Shape) -> Shape:
    if min(typical(counts := window.positions(sizes))) < 1:
        raise BadKey(
            "padding", f"the kernel spans {show(window.reach)}, more than {show(sizes)} with its padding"
        )
    return counts


def _taps_first(scope: Scope, filters: Node, groups: int) -> Node:
    """A matrix for each group. Along its rows, each tap has a run of channels."""
    _, whole, part, *kernel = filters.shape
    turned = _turned(scope, _reshaped(scope, filters, whole, part, prod(kernel)))
    return _reshaped(scope, turned, groups, whole // groups, prod(kernel) * part)


def _turned(scope: Scope, node: Node) -> Node:
    return _step(replace(scope, dtype=node.dtype), Transpose((0, 1, 3, 2)), node)


def _reshaped(scope: Scope, node: Node, *sample: int) -> Node:
    return _step(replace(scope, dtype=node.dtype), Reshape((node.shape[0], *sample)), node)


def _step(scope: Scope, op: Op, *inputs: Node) -> Node:
    return scope.add(op, *inputs, name=scope.helper_name(op.kind))
