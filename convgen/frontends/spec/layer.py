"""The keys that every layer has, and what a layer sees while it adds its nodes."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.sizes import size_from
from convgen.frontends.spec.tables import BadKey, Keyword, OneOrMore, Table, suggestion
from convgen.ir.doubles import DoubleMap, moves_bits, takes_doubles
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.expr import Expr, Variable, X
from convgen.ir.graph import Node, fresh_name
from convgen.ir.named_sizes import Relation, Rule
from convgen.ir.op import Elementwise, Op
from convgen.ir.open_extents import with_extents
from convgen.ir.shapes import Shape, extent, is_open, least, show
from convgen.ir.size import Size
from convgen.ir.weight import Weight

T = TypeVar("T")

NOT_IN_FLOAT64 = "this op is not supported in float64; cast its inputs to float32, and its result back"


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
    unbatched: set[str] = field(default_factory=set)  # as in `Graph.unbatched`
    sizes: dict[str, int] = field(default_factory=dict)  # what each named size stands for
    weight_kinds: dict[str, str] = field(default_factory=dict)  # as in `Weight.holds`
    rules: list[Rule] = field(default_factory=list)
    equals: dict[Size, int] = field(default_factory=dict)  # open extents that a rule ties to simpler ones

    def simplest(self, value: T) -> T:
        """With one spelling for the extents that rules make equal."""
        return with_extents(value, lambda size: extent(self.equals.get(size, size))) if self.sizes else value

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

    @property
    def meets_doubles(self) -> bool:
        return DType.FLOAT64 in (self.dtype, *(node.dtype for node in self.inputs))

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

    def weight(self, suffix: str, shape: Shape, low: float, high: float, holds: str = "") -> Weight:
        key = f"{self.weight_prefix}.{suffix}"
        if any(map(is_open, shape)):
            raise SpecError(
                f"{key!r} would be {show(shape)}, but no weight's shape may depend on a named size"
            )
        if prod(shape) > limits.WEIGHT_ELEMENTS:
            raise SpecError(
                f"{key!r} would be {show(shape)}; the limit is {limits.WEIGHT_ELEMENTS:,} elements"
            )
        if (earlier := self.draft.weight_shapes.setdefault(key, shape)) != shape:
            raise BadKey("weights", f"{key!r} is {show(earlier)} in another layer, but {show(shape)} here")
        if (held := self.draft.weight_kinds.setdefault(key, holds)) != holds:
            kinds = held or "floats", holds or "floats"
            raise BadKey("weights", f"{key!r} holds {kinds[0]} in another layer, but {kinds[1]} here")
        return Weight.stored(key, shape, low, high, holds)

    def add(self, op: Op, *inputs: Node, epilogue: Expr = X, name: str | None = None) -> Node:
        """Add the layer's own node, or with `name` another that belongs to it."""
        name = self.name if name is None else name
        if name in self.draft.nodes:
            raise BadKey("name", f"{name!r} is taken; give each layer a name of its own")
        if DType.FLOAT64 in (self.dtype, *(node.dtype for node in inputs)):
            op = _on_doubles(op, epilogue)
            if moves_bits(op):
                inputs = (self.cast(inputs[0]), *inputs[1:])
        shape = self.draft.simplest(op.output_shape(*(self.draft.simplest(node.shape) for node in inputs)))
        is_whole = (
            self.draft.fixed_batch or op.sums_batch or any(n.name in self.draft.unbatched for n in inputs)
        )
        self._hold_to_limits(shape, is_whole)
        shape = tuple(map(extent, shape))
        for size in filter(is_open, shape):
            self.require(size, ">=", 1, "needs a result that is not empty")
        dtype = op.output_dtype(self.dtype)
        node = Node(name, op, tuple(node.name for node in inputs), shape, dtype, epilogue, layers=(name,))
        self.draft.nodes[name] = node
        if not self.draft.fixed_batch:
            self._note_if_unbatched(node)
        return node

    def _note_if_unbatched(self, node: Node) -> None:
        """A sum is whole only after a batch's last chunk, so no sample can be computed from it."""
        sums = self.draft.unbatched.intersection(node.reads)
        if sums and (len(sums) < len(set(node.reads)) or any(map(is_open, node.shape))):
            raise SpecError(
                f"{min(sums)!r} is summed over the batch, so it cannot meet a batch or a named size; "
                "set fixed_batch = true"
            )
        if sums or node.op.sums_batch:
            self.draft.unbatched.add(node.name)

    def _hold_to_limits(self, shape: Shape, is_whole: bool) -> None:
        """Only fixed sizes get offsets of 64 bits, and only one sample at a time."""
        where = "in one sample"
        limit = limits.SAMPLE_ELEMENTS
        if self.draft.sizes or (is_whole and shape[0] != 1):
            where = "in one sample of a net with named sizes" if self.draft.sizes else "in a fixed batch"
            limit = limits.LAUNCH_ELEMENTS
        elements = least(prod(shape[not is_whole :]))
        if len(shape) > limits.RANK or elements > limit or max(map(least, shape)) > limits.LAUNCH_ELEMENTS:
            raise SpecError(
                f"the result is {show(shape)}; the limits are {limits.RANK} axes, "
                f"{limits.LAUNCH_ELEMENTS:,} cells along each, and {limit:,} elements {where}"
            )

    def require(self, left: int, relation: Relation, right: int, why: str) -> bool:
        """Whether it holds at the typical sizes. If a call decides it, calls are held to it.

        `why` follows the layer's name, as in "layer 'up' joins tensors that must agree".
        """
        rule = Rule(Size.of(left), relation, Size.of(right), f"layer {self.name!r} {why}")
        if is_open(left) or is_open(right):
            self.draft.rules.append(rule)
        return rule.holds_typically

    def agree(self, first: int, second: int, why: str) -> int | None:
        """One extent for two that must be equal, or None if they are not. Every node then has that one."""
        draft = self.draft
        kept, other = sorted(
            draft.simplest((first, second)), key=lambda n: (str(n) not in draft.sizes, len(str(n)))
        )
        if kept == other:
            return kept
        if not (is_open(kept) and is_open(other) and self.require(other, "==", kept, why)):
            return None
        if str(other) in draft.sizes:
            raise SpecError(f"{other} must equal {kept}, since it {why}; give both axes one name")
        draft.equals = {size: kept if to == other else to for size, to in draft.equals.items()}
        draft.equals[Size.of(other)] = kept
        draft.nodes.update({n.name: replace(n, shape=draft.simplest(n.shape)) for n in draft.nodes.values()})
        return kept

    def length(self, key: str, written: int | str) -> int:
        """A number, or text that works one out from the named sizes."""
        if not isinstance(written, str):
            return written
        size = size_from(key, written, self.draft.sizes)
        for divisor in size.divisors:
            self.require(extent(divisor), ">=", 1, "divides by a size")
        return self.draft.simplest(extent(size))

    def cast(self, source: Node) -> Node:
        """A node that holds the source's value in the layer's type."""
        if source.dtype.numpy == self.dtype.numpy:
            return source
        return self.add(Elementwise(source.shape), source, name=self.helper_name("cast"))

    def helper_name(self, role: str) -> str:
        """A free name for a node that the layer needs beside its own."""
        return fresh_name(f"{self.name}:{role}", self.draft.nodes, self.draft.layer_names)


def _on_doubles(op: Op, epilogue: Expr) -> Op:
    """A copy or a cast is no `Elementwise` here, which the passes would fuse into float32 arithmetic."""
    if epilogue or not takes_doubles(op):
        raise SpecError(NOT_IN_FLOAT64)
    return DoubleMap(Variable("0"), op.shape) if isinstance(op, Elementwise) else op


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

    def operands(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        """Those that it casts, if it `casts_inputs`."""
        return sources

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        """If boxes are among these, its result is float32 too."""
        return sources

    @abstractmethod
    def build(self, scope: Scope) -> Node:
        """Add the layer's nodes, and return the one that the next layer reads by default."""
