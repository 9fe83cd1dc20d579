"""What a kernel family is asked to compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any, Generic, NamedTuple, TypeVar

from convgen.ir.dtypes import DType
from convgen.ir.expr import ARITHMETIC, Call, Expr, Number, X
from convgen.ir.op import Op
from convgen.ir.open_extents import open_extents, typical
from convgen.ir.size import Size
from convgen.kernels.core.tensor import Tensor
from convgen.program.target import Target

OpT = TypeVar("OpT", bound=Op, covariant=True)


@dataclass(frozen=True)
class Load(Expr):
    """An operand of an epilogue. Its tensor is broadcast to the output's shape."""

    name: str  # of the kernel's parameter
    tensor: Tensor
    is_weight: bool = False  # rather than another layer's value

    @property
    def per_channel(self) -> bool:
        """Whether every row reads the same values, as with a bias, so that a kernel can load them once."""
        return not any(self.tensor.strides[:1] + self.tensor.strides[2:])


@dataclass(frozen=True)
class Prologue:
    """An expression on a task's first input. Its result is rounded to `dtype`, and padded only then."""

    expr: Expr
    dtype: DType

    @property
    def loads(self) -> list[Load]:
        """Their tensors are broadcast to the input's shape."""
        return self.expr.leaves(Load)

    @property
    def operands(self) -> dict[str, Tensor]:
        return {load.name: load.tensor for load in self.loads}

    @property
    def varies_by_pixel(self) -> bool:
        """Whether an operand does."""
        axes = (axis for t in self.operands.values() for axis in zip(t.sizes, t.strides[2:], strict=True))
        return any(stride for size, stride in axes if size != 1)


class Link(NamedTuple):
    """One stage of a task reads another's output, as the parameter of this name."""

    reader: int
    name: str
    source: int


@dataclass(frozen=True)
class Task(Generic[OpT]):
    """One op and its epilogue, on tensors that have their places.

    An op's bias is the first step of the epilogue. A linear layer arrives as a pointwise convolution.
    A *fused* task has a prologue or later stages too, and only a family whose `fuses` says so meets one.
    """

    op: OpT
    inputs: tuple[Tensor, ...]
    output: Tensor
    epilogue: Expr
    samples: Size  # the batch at run time
    target: Target
    prologue: Prologue | None = None
    later: tuple["Task[Any]", ...] = ()  # stages that the same launches compute after this one
    stored: bool = True  # or else only later stages read its output, which has no memory
    prefix: str = ""  # of a later stage's parameters

    @cached_property
    def typical(self) -> "Task[OpT]":
        """In plain ints, at the typical sizes. It may choose the schedule, which must be right for any."""
        return typical(self)

    @cached_property
    def open_sizes(self) -> dict[str, Size]:
        """By the names that its kernels know them by. Empty if no call changes it, but for the batch."""
        return {name: size for each in open_extents(self) for name, size in each.names.items()}

    @property
    def input(self) -> Tensor:
        return self.inputs[0]

    @property
    def dtype(self) -> DType:
        """Of its first input, after any prologue, and so of a product's operands."""
        return self.prologue.dtype if self.prologue else self.input.dtype

    @property
    def stages(self) -> tuple["Task[Any]", ...]:
        """Each alone, this one first."""
        return (replace(self, later=()), *self.later) if self.later else (self,)

    @property
    def is_fused(self) -> bool:
        return bool(self.prologue or self.later)

    @property
    def weight_dtype(self) -> DType:
        """Of a product."""
        return getattr(self.op, "weight_dtype", None) or self.dtype

    @property
    def in_eight_bits(self) -> bool:
        """Whether any stage is a product of eight-bit operands."""
        return any(stage.op.in_eight_bits for stage in (self, *self.later))

    @property
    def kinds(self) -> str:
        """Of its ops in order, as in "elementwise conv conv". A prologue counts as the first."""
        return " ".join(f"{'elementwise ' * bool(stage.prologue)}{stage.op.kind}" for stage in self.stages)

    @cached_property
    def links(self) -> tuple[Link, ...]:
        return tuple(
            Link(reader, name, source)
            for reader, stage in enumerate(self.stages)
            for name, tensor in stage.reads.items()
            for source, earlier in enumerate(self.stages[:reader])
            if tensor.has_cells_of(earlier.output)
        )

    @property
    def is_chain(self) -> bool:
        """Whether each stage's input is the output of the one before, and nothing else links them."""
        return self.links == tuple(Link(i, f"{s.prefix}input", i - 1) for i, s in enumerate(self.later, 1))

    @property
    def reads(self) -> dict[str, Tensor]:
        """All that this one stage reads, by the names of their parameters."""
        inputs = {f"{self.prefix}input{i + 1 if i else ''}": tensor for i, tensor in enumerate(self.inputs)}
        return {**inputs, **(self.prologue.operands if self.prologue else {}), **self.operands}

    @property
    def writes(self) -> dict[str, Tensor]:
        """The outputs of all the stages that store theirs, by the names of their parameters."""
        return {f"{stage.prefix}output": stage.output for stage in self.stages if stage.stored}

    @property
    def batch(self) -> int:
        """The spec's batch. It may choose the schedule, but the kernel must be right for any."""
        return (self.input if self.op.sums_batch else self.output).shape[0]

    @property
    def rows(self) -> Size:
        return self.samples * self.output.pixels

    @property
    def multiply_adds(self) -> int:
        """Of all its stages, at the spec's batch."""
        return sum(s.op.multiply_adds(s.output.shape, *(t.shape for t in s.inputs)) for s in self.stages)

    @property
    def loads(self) -> list[Load]:
        return self.epilogue.leaves(Load)

    @property
    def operands(self) -> dict[str, Tensor]:
        """The tensors that the epilogue reads, by the names of their parameters."""
        return {load.name: load.tensor for load in self.loads}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those that all its stages read from memory, and then those that they write to it."""
        if not self.is_fused:
            return (*self.inputs, *self.operands.values(), self.output)
        inner = {link.name for link in self.links}
        read = (tensor for stage in self.stages for name, tensor in stage.reads.items() if name not in inner)
        return (*read, *self.writes.values())

    @property
    def is_large(self) -> bool:
        """Whether one sample needs offsets of 64 bits, even if only between its stages."""
        return any(t.is_large for stage in self.stages for t in (*stage.reads.values(), stage.output))

    @property
    def on_integers(self) -> bool:
        """Whether it takes integers to integers, and float32 might not hold them on the way."""
        types = [tensor.dtype for tensor in self.tensors]
        wide = any(dtype.bytes > 1 for dtype in types)
        return wide and not self.epilogue and all(dtype.is_integer for dtype in types)

    @property
    def width(self) -> int:
        """The most channels, up to 16 bytes, that one access can move in the output and in every input."""
        return gcd(self.output.width, *(tensor.width for tensor in self.inputs))

    def copies_async(self, elements: int) -> bool:
        """Whether cp.async can move so many at once. Below its four bytes, copies pass through registers."""
        return self.target.features.cp_async and elements * self.dtype.bytes >= 4

    def with_channel_axis(self, axis: int) -> "Task[OpT]":
        """The same task, seen with another axis of every tensor as its channels."""
        return self.mapped(lambda tensor: tensor.with_channel_axis(axis))

    def mapped(self, view: Callable[[Tensor], Tensor]) -> "Task[OpT]":
        """The same task, with every tensor of its first stage seen in another way."""

        def seen(expr: Expr) -> Expr:
            return expr.substitute(
                {each: replace(each, tensor=view(each.tensor)) for each in expr.leaves(Load)}
            )

        return replace(
            self,
            inputs=tuple(map(view, self.inputs)),
            output=view(self.output),
            epilogue=seen(self.epilogue),
            prologue=self.prologue and replace(self.prologue, expr=seen(self.prologue.expr)),
        )

    def describe(self) -> list[str]:
        """Lines for a comment in CUDA, so they hold no text of the user's."""
        inner = {link.name for link in self.links}
        inputs = (stage.input for stage in self.later if f"{stage.prefix}input" not in inner)
        steps = (
            step
            for stage in self.stages
            for step in (
                *_steps(stage.prologue.expr if stage.prologue else X),
                stage.op,
                *_steps(stage.epilogue),
            )
        )
        return [
            ", then ".join(map(str, steps)),
            *(f"in:  {tensor}" for tensor in (*self.inputs, *inputs)),
            *(f"out: {tensor}" for tensor in self.writes.values()),
        ]


def _steps(expr: Expr) -> list[str]:
    if expr.calls == expr.trunk[1:]:
        return list(map(_describe, expr.calls))
    return [f"an expression of {', '.join(dict.fromkeys(call.function for call in expr.calls))}"]


def _describe(call: Call) -> str:
    words = [call.function]
    for argument in call.arguments:
        if isinstance(argument, Load):
            words.append(argument.name)
        elif isinstance(argument, Number) and call.function in ARITHMETIC:
            words.append(f"{argument.value:g}")
    return "bias" if words[0] == "add" and words[-1].endswith("bias") else " ".join(words)
