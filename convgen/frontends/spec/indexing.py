"""Layers that find indices, and layers that follow them."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.rearranging import Moving
from convgen.frontends.spec.tables import BadKey, Flag, Integer, Keyword, Length, OneOrMore, Positive
from convgen.ir.dtypes import DType
from convgen.ir.graph import Node
from convgen.ir.indexing import Argsort, Combination, Gather, OneHot, Scatter
from convgen.ir.op import Constant
from convgen.ir.shapes import Shape, resized, show
from convgen.ir.views import Reshape

INDEX_TYPES = (DType.INT32, DType.INT64)


class GatherLayer(Moving):
    arity = range(2, 9)

    axis: OneOrMore[Integer] = (1,)

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:1]

    def build(self, scope: Scope) -> Node:
        op = Gather(scope.axes("axis", self.axis))
        indices = _indices(scope, op.axes, scope.inputs[1:])
        _require_broadcast(scope, op.without_axes(scope.shape), *(each.shape for each in indices))
        return scope.add(op, scope.input, *indices)


class ScatterLayer(Moving):
    arity = range(3, 10)

    axis: OneOrMore[Integer] = (1,)
    reduce: Keyword[Combination] = "replace"

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:2]

    def build(self, scope: Scope) -> Node:
        op, updates = Scatter(scope.axes("axis", self.axis), self.reduce), scope.inputs[1]
        indices = _indices(scope, op.axes, scope.inputs[2:])
        shapes = [each.shape for each in (updates, *indices)]
        _require_broadcast(scope, op.without_axes(scope.shape), *shapes)
        single = [a for a, size in enumerate(op.without_axes(scope.shape)) if size == 1 and a != op.axes[0]]
        if wide := [axis for axis in single for shape in shapes if shape[axis] != 1]:
            raise BadKey("from", f"the updates and the indices must have one cell on axis {wide[0]}")
        return scope.add(op, scope.input, updates, *indices)


class EmbeddingLayer(Layer):
    num_embeddings: Positive
    embedding_dim: Positive

    def build(self, scope: Scope) -> Node:
        _require_integers(scope.input)
        weight = scope.weight("weight", (self.num_embeddings, self.embedding_dim), -1.0, 1.0)
        ids = _reshaped(scope, scope.input, (scope.shape[0], *(scope.shape[1:] or (1,)), 1))
        rows = len(ids.shape) - 2
        batch = 1 if scope.draft.fixed_batch else scope.draft.batch
        table = Constant(batch, weight.reshape(*[1] * (rows - 1), *weight.shape))
        sources = scope.add(table, name=scope.helper_name("table")), ids
        if len(scope.shape) > 1:
            return scope.add(Gather((rows,)), *sources)
        row = scope.add(Gather((rows,)), *sources, name=scope.helper_name("row"))
        return scope.add(Reshape((*scope.shape, self.embedding_dim)), row)


class OneHotLayer(Layer):
    num_classes: Length
    axis: Integer = -1  # of the result

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)

    def build(self, scope: Scope) -> Node:
        _require_integers(scope.input)
        if not 0 < abs(self.axis) <= len(scope.shape):
            raise BadKey(
                "axis", f"{self.axis} is the batch or no axis of the result; use 1 to {len(scope.shape)}"
            )
        axis, classes = self.axis % (len(scope.shape) + 1), scope.length("num_classes", self.num_classes)
        if not scope.require(classes, ">=", 1, "needs a class"):
            raise BadKey("num_classes", "use a number from 1 up")
        ids = _reshaped(scope, scope.input, (*scope.shape[:axis], 1, *scope.shape[axis:]))
        return scope.add(OneHot(axis, classes), ids)


class ArgsortLayer(Layer):
    axis: Integer = -1
    descending: Flag = False
    k: Length | None = None

    @property
    def result_types(self) -> tuple[DType, ...]:
        return INDEX_TYPES

    def build(self, scope: Scope) -> Node:
        return scope.add(_argsort(scope, self.axis, self.k, self.descending), scope.input)


class SortLayer(Moving):
    axis: Integer = -1
    descending: Flag = False

    def build(self, scope: Scope) -> Node:
        return _add_sorted(scope, _argsort(scope, self.axis, None, self.descending))


class TopkLayer(Moving):
    k: Length
    axis: Integer = -1
    largest: Flag = True

    def build(self, scope: Scope) -> Node:
        return _add_sorted(scope, _argsort(scope, self.axis, self.k, self.largest))


def _argsort(scope: Scope, axis: int, k: int | str | None, descending: bool) -> Argsort:
    axis = scope.axis("axis", axis)
    cells = scope.shape[axis]
    count = cells if k is None else scope.length("k", k)
    if not (
        scope.require(count, ">=", 1, "keeps k cells") and scope.require(cells, ">=", count, "keeps k cells")
    ):
        raise BadKey("k", f"the axis has {cells} cells; use a number from 1 to that")
    return Argsort(axis, count, descending)


def _add_sorted(scope: Scope, op: Argsort) -> Node:
    order = replace(scope, dtype=DType.INT32).add(op, scope.input, name=f"{scope.name}.indices")
    return scope.add(Gather((op.axis,)), scope.input, order)


def _indices(scope: Scope, axes: Sequence[int], nodes: Sequence[Node]) -> list[Node]:
    """A plain list of them for each sample lies along the first of the axes."""
    if len(nodes) != len(axes):
        raise BadKey("from", f"it ends with {len(nodes)} layers of indices; give one for each axis in 'axis'")
    for node in nodes:
        _require_integers(node)
    ones = (1,) * (len(scope.shape) - 1)
    return [
        _reshaped(scope, node, resized((node.shape[0], *ones), axes[0], node.shape[1]))
        if len(node.shape) == 2 < len(scope.shape)
        else node
        for node in nodes
    ]


def _reshaped(scope: Scope, node: Node, shape: Shape) -> Node:
    return replace(scope, dtype=node.dtype).add(Reshape(shape), node, name=scope.helper_name("indices"))


def _require_integers(node: Node) -> None:
    if not node.dtype.is_integer:
        raise BadKey(
            "from", f"{node.name!r} is {node.dtype}, but indices are integers; cast it, or set input_dtype"
        )


def _require_broadcast(scope: Scope, *shapes: Shape) -> None:
    listed = " and ".join(show(node.shape) for node in scope.inputs)
    if len(set(map(len, shapes))) > 1:
        raise BadKey("from", f"{listed} differ in rank; reshape the smaller")
    for sizes in zip(*shapes, strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(scope.agree(first, other, "combines tensors that must agree") is None for other in others):
            raise BadKey("from", f"{listed} do not broadcast; make each axis that is not indexed equal, or 1")
