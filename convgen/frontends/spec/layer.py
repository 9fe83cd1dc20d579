"""The keys that every layer has, and what a layer sees while it adds its nodes."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.tables import BadKey, Keyword, OneOrMore, Table, suggestion
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.expr import Expr, X
from convgen.ir.graph import Node, fresh_name
from convgen.ir.op import Elementwise, Op
from convgen.ir.shapes import Shape, show
from convgen.ir.weight import Weight

T = TypeVar("T")


@dataclass
class Draft:
    """A graph under construction."""

    dtype: DType
    batch: int
    fixed_batch: bool
    layer_names: set[str]
    nodes: dict[str, Node]
    weight_shapes: dict[str, Shape]
    wide: Collection[str] = ()  # the layers that give float32, though they name no type
    narrow: Mapping[str, DType] = field(default_factory=dict)  # each layer's type, had none been widened
    boxes: set[str] = field(default_factory=set)  # boxes, and the layers that take their type

    def node(self, key: str, name: str) -> Node:
        """The node that a key of the spec names."""
        if name in self.nodes:
            return self.nodes[name]
        if name in self.layer_names:
            raise BadKey(key, f"the layer {name!r} has no result yet; move it above the layers that read it")
        raise BadKey(key, f"no layer or input is called {name!r}; {suggestion(name, self.nodes)}")


@dataclass(frozen=True)
class Scope:
    draft: Draft
    name: str
    weight_prefix: str
    inputs: tuple[Node, ...]
    dtype: DType

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        return self.input.shape

    def spatial_rank(self) -> int:
        if not 3 <= len(self.shape) <= 5:
            raise BadKey(
                "from",
                f"{self.input.name!r} is {show(self.shape)}; this op needs a batch, channels and one to "
                "three spatial sizes",
            )
        return len(self.shape) - 2

    def per_axis(self, key: str, values: tuple[T, ...]) -> tuple[T, ...]:
        rank = self.spatial_rank()
        if len(values) not in (1, rank):
            raise BadKey(key, f"{len(values)} values for {rank} spatial axes; give one, or one for each")
        return values * (rank // len(values))

    def axis(self, key: str, axis: int) -> int:
        """An axis of the input other than the batch, counted from the front."""
        rank = len(self.shape)
        if not 0 < abs(axis) < rank:
            raise BadKey(key, f"{axis} is the batch or no axis of {show(self.shape)}; use 1 to {rank - 1}")
        return axis % rank

    def axes(self, key: str, axes: tuple[int, ...]) -> tuple[int, ...]:
        found = tuple(self.axis(key, axis) for axis in axes)
        if not found or len(set(found)) < len(found):
            raise BadKey(key, "name at least one axis, and each only once")
        return found

    def weight(self, suffix: str, shape: Shape, low: float, high: float) -> Weight:
        key = f"{self.weight_prefix}.{suffix}"
        if prod(shape) > limits.WEIGHT_ELEMENTS:
            raise SpecError(
                f"{key!r} would be {show(shape)}; the limit is {limits.WEIGHT_ELEMENTS:,} elements"
            )
        if (earlier := self.draft.weight_shapes.setdefault(key, shape)) != shape:
            raise BadKey("weights", f"{key!r} is {show(earlier)} in another layer, but {show(shape)} here")
        return Weight.stored(key, shape, low, high)

    def add(self, op: Op, *inputs: Node, epilogue: Expr = X, name: str | None = None) -> Node:
        """Add the layer's own node, or with `name` another that belongs to it."""
        name = self.name if name is None else name
        if name in self.draft.nodes:
            raise BadKey("name", f"{name!r} is taken; give each layer a name of its own")
        shape = op.output_shape(*(node.shape for node in inputs))
        if len(shape) > limits.RANK or prod(shape[not self.draft.fixed_batch :]) > limits.LAUNCH_ELEMENTS:
            raise SpecError(
                f"the result is {show(shape)}; the limits are {limits.RANK} axes and "
                f"{limits.LAUNCH_ELEMENTS:,} elements in one sample"
            )
        dtype = op.output_dtype(self.dtype)
        node = Node(name, op, tuple(node.name for node in inputs), shape, dtype, epilogue, layers=(name,))
        self.draft.nodes[name] = node
        return node

    def cast(self, source: Node) -> Node:
        """A node that holds the source's value in the layer's type."""
        if source.dtype.numpy == self.dtype.numpy:
            return source
        return self.add(Elementwise(source.shape), source, name=self.helper_name("cast"))

    def helper_name(self, role: str) -> str:
        """A free name for a node that the layer needs beside its own."""
        return fresh_name(f"{self.name}:{role}", self.draft.nodes, self.draft.layer_names)


class Layer(Table):
    """A table of `[[layers]]`. A subclass adds its op's keys."""

    arity: ClassVar[range] = range(1, 2)  # how many names `from` takes
    casts_inputs: ClassVar[bool] = False  # to its own type, as a product does

    op: Keyword[str]
    name: str | None = None
    sources: OneOrMore[str] | None = Field(None, alias="from")
    dtype: Keyword[DType] | None = None
    activation: Any = None  # read by activation_of
    weights: str | None = None  # the prefix of its keys in the checkpoint; default: its name

    @property
    def keeps_type(self) -> bool:
        """Whether it only moves elements. Its result then has their type, unless it names another."""
        return False

    @property
    def result_types(self) -> tuple[DType, ...]:
        """Those that its `dtype` may name."""
        return FLOATS

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        """If boxes are among these, its result is float32 too."""
        return sources

    @abstractmethod
    def build(self, scope: Scope) -> Node:
        """Add the layer's nodes, and return the one that the next layer reads by default."""
