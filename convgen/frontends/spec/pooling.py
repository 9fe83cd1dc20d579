"""Pooling and unpooling."""

from typing import Literal

from convgen.base import limits
from convgen.frontends.spec.indexing import INDEX_TYPES
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.positions import needs_64_bits
from convgen.frontends.spec.tables import BadKey, Flag, Length, OneOrMore, Positive
from convgen.frontends.spec.windows import WrittenPadding, window_of
from convgen.ir.dtypes import FLOATS, WITHIN_FLOAT32, DType
from convgen.ir.graph import Node
from convgen.ir.indexing import MaxIndices
from convgen.ir.open_extents import typical
from convgen.ir.pooling import AdaptivePool, AvgPool, MaxPool, MaxTaps, MaxUnpool, Pool
from convgen.ir.reductions import Maximum, Mean
from convgen.ir.shapes import Shape, show
from convgen.ir.window import Window


class _PoolLayer(Layer):
    kernel_size: OneOrMore[Positive]
    stride: OneOrMore[Positive] | None = None  # default: the kernel's size
    dilation: OneOrMore[Positive] = (1,)
    padding: WrittenPadding = (0,)
    ceil_mode: Flag = False

    def _window(self, scope: Scope) -> Window:
        stride = self.kernel_size if self.stride is None else self.stride
        return window_of(scope, self.kernel_size, stride, self.dilation, self.padding)

    def _add(self, scope: Scope, op: Pool) -> Node:
        if not op.is_global(scope.shape):
            _check_taps("kernel_size", op.window)
        return scope.add(op, scope.input)


class MaxPoolLayer(_PoolLayer):
    @property
    def result_types(self) -> tuple[DType, ...]:
        return WITHIN_FLOAT32

    def build(self, scope: Scope) -> Node:
        return self._add(scope, MaxPool(self._window(scope), self.ceil_mode))


class MaxPoolIndicesLayer(_PoolLayer):
    @property
    def result_types(self) -> tuple[DType, ...]:
        return INDEX_TYPES

    def build(self, scope: Scope) -> Node:
        pool = MaxPool(self._window(scope), self.ceil_mode)
        if not pool.is_global(scope.shape):
            _check_taps("kernel_size", pool.window)
        return scope.add(MaxIndices(pool), scope.input)


class AvgPoolLayer(_PoolLayer):
    count_include_pad: Flag = True

    def build(self, scope: Scope) -> Node:
        return self._add(scope, AvgPool(self._window(scope), self.ceil_mode, self.count_include_pad))


class GlobalAvgPoolLayer(Layer):
    def build(self, scope: Scope) -> Node:
        return scope.add(Mean(tuple(range(2, 2 + scope.spatial_rank())), keepdim=True), scope.input)


class AdaptivePoolLayer(Layer):
    output_size: OneOrMore[Length]

    @property
    def result_types(self) -> tuple[DType, ...]:
        return WITHIN_FLOAT32 if "max" in self.op else FLOATS

    def build(self, scope: Scope) -> Node:
        sizes = tuple(scope.length("output_size", n) for n in scope.per_axis("output_size", self.output_size))
        if min(typical(sizes)) < 1:
            raise BadKey("output_size", "use sizes from 1 up")
        return add_adaptive_pool(scope, "max" if "max" in self.op else "avg", sizes)


def add_adaptive_pool(scope: Scope, fold: Literal["avg", "max"], sizes: Shape) -> Node:
    """One window over the whole input is a reduction, which many threads share."""
    if all(size == 1 for size in sizes):
        whole = Mean if fold == "avg" else Maximum
        return scope.add(whole(tuple(range(2, len(scope.shape))), keepdim=True), scope.input)
    largest = [(source + 1) * size for source, size in zip(scope.shape[2:], sizes, strict=True)]
    return scope.add(AdaptivePool(fold, sizes, needs_64_bits(scope, largest, ())), scope.input)


class MaxUnpoolLayer(Layer):
    indices: str

    def build(self, scope: Scope) -> Node:
        pool = scope.draft.node("indices", self.indices)
        if not isinstance(pool.op, MaxPool):
            raise BadKey("indices", f"{self.indices!r} is no max_pool layer; name one")
        window, pooled = pool.op.window, scope.draft.nodes[pool.inputs[0]]
        _check_taps("indices", window)
        taps = scope.add(MaxTaps(window, pool.op.ceil_mode), pooled, name=scope.helper_name("taps"))
        # Finding the taps beside the pool lets its large input die there.
        nodes = scope.draft.nodes
        names = list(nodes)
        for name in names[names.index(pool.name) : -1]:
            nodes[name] = nodes.pop(name)
        for pair in zip(scope.shape, taps.shape, strict=False):
            scope.agree(*pair, "must have the pool's size")
        return scope.add(MaxUnpool(window, pooled.shape[2:]), scope.input, taps)


def _check_taps(key: str, window: Window) -> None:
    if window.taps > limits.KERNEL_TAPS:
        raise BadKey(
            key, f"a window of {show(window.kernel)} passes the limit of {limits.KERNEL_TAPS:,} taps"
        )
