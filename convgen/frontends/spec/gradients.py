"""Layers that give the gradients of a convolution's parameters."""

from dataclasses import replace

from convgen.base import limits
from convgen.frontends.spec.convolutions import check_padding_fits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Keyword, OneOrMore, Positive
from convgen.frontends.spec.windows import WrittenPadding, window_of
from convgen.ir.conv import PaddingMode
from convgen.ir.gradients import ConvBiasGrad, ConvWeightGrad
from convgen.ir.graph import Node
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, is_open, show
from convgen.ir.window import Window


class ConvWeightGradLayer(Layer):
    arity = range(2, 3)

    kernel_size: OneOrMore[Positive]
    stride: OneOrMore[Positive] = (1,)
    dilation: OneOrMore[Positive] = (1,)
    padding: WrittenPadding = (0,)
    padding_mode: Keyword[PaddingMode] = "zeros"
    groups: Positive = 1
    algorithm: Keyword[str] = "auto"

    def build(self, scope: Scope) -> Node:
        x, dy = scope.inputs
        window = window_of(scope, self.kernel_size, self.stride, self.dilation, self.padding)
        check_padding_fits(scope, self.padding_mode, window.padding, x.shape[2:])
        window = _fitted(scope, window, x.shape, dy.shape, may_crop=self.padding_mode == "zeros")
        if is_open(x.shape[1]) or is_open(dy.shape[1]):
            raise BadKey("from", "a filter's channels cannot be a named size")
        if x.shape[1] % self.groups or dy.shape[1] % self.groups:
            raise BadKey("groups", f"use a number that divides both {x.shape[1]} and {dy.shape[1]} channels")
        if window.taps > limits.KERNEL_TAPS:
            raise BadKey(
                "kernel_size", f"{show(window.kernel)} passes the limit of {limits.KERNEL_TAPS:,} taps"
            )
        # Products of 16-bit numbers are exact in float32, so a wider result needs no wider operands.
        stay = x.dtype is dy.dtype and x.dtype.is_half and scope.dtype.holds(x.dtype)
        mode = self.padding_mode if any(map(any, window.padding)) else "zeros"
        op = ConvWeightGrad(window, self.groups, x.dtype if stay else scope.dtype, mode, self.algorithm)
        return scope.add(op, *(scope.inputs if stay else map(scope.cast, scope.inputs)))


class ConvBiasGradLayer(Layer):
    def build(self, scope: Scope) -> Node:
        if is_open(scope.shape[scope.axis("from", 1)]):
            raise BadKey("from", "a bias's channels cannot be a named size")
        return scope.add(ConvBiasGrad(), scope.input)


def _fitted(scope: Scope, window: Window, x: Shape, dy: Shape, may_crop: bool) -> Window:
    """The window, with one position for each cell of `dy` at every call.

    A transposed layer's `output_padding` leaves spare ones if it reaches the stride, as a dilation allows.
    """
    positions, padding = window.positions(x[2:]), []
    if min(typical(positions)) < 1:
        raise BadKey(
            "kernel_size", f"it spans {show(window.reach)}, more than the padded input of {show(x[2:])}"
        )
    axes = zip(dy[2:], positions, window.stride, window.dilation, window.padding, strict=False)
    for cells, wanted, stride, dilation, (before, after) in axes:
        spare = min(max(typical(wanted - cells), 0), (dilation - 1) // stride * may_crop)
        if scope.require(cells, "==", wanted - spare, "needs a cell of its second input for each position"):
            padding.append((before, after - spare * stride))
    if len(x) != len(dy) or x[0] != dy[0] or len(padding) < window.rank:
        raise BadKey(
            "from",
            f"on {show(x)} this window gives {show((x[0], 'channels', *positions))}, but the second input is "
            f"{show(dy)}; list the input and then the output's gradient, with the convolution's own keys",
        )
    return replace(window, padding=tuple(padding))
