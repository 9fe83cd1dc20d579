"""What a kernel family is asked to compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Generic, TypeVar

from convgen.ir.dtypes import DType
from convgen.ir.expr import ARITHMETIC, Call, Expr, Number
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
class Task(Generic[OpT]):
    """One op and its epilogue, on tensors that have their places.

    An op's bias is the first step of the epilogue. A linear layer arrives as a pointwise convolution.
    """

    op: OpT
    inputs: tuple[Tensor, ...]
    output: Tensor
    epilogue: Expr
    samples: Size  # the batch at run time
    target: Target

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
        """Of its first input, and so of a product's operands."""
        return self.input.dtype

    @property
    def batch(self) -> int:
        """The spec's batch. It may choose the schedule, but the kernel must be right for any."""
        return self.output.shape[0]

    @property
    def rows(self) -> Size:
        return self.samples * self.output.pixels

    @property
    def multiply_adds(self) -> int:
        """At the spec's batch."""
        return self.op.multiply_adds(self.output.shape, *(tensor.shape for tensor in self.inputs))

    @property
    def loads(self) -> list[Load]:
        return self.epilogue.leaves(Load)

    @property
    def operands(self) -> dict[str, Tensor]:
        """The tensors that the epilogue reads, by the names of their parameters."""
        return {load.name: load.tensor for load in self.loads}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.operands.values(), self.output)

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
        """The same task, with every tensor seen in another way."""
        epilogue = self.epilogue.substitute(
            {each: replace(each, tensor=view(each.tensor)) for each in self.loads}
        )
        inputs = tuple(map(view, self.inputs))
        return replace(self, inputs=inputs, output=view(self.output), epilogue=epilogue)

    def describe(self) -> list[str]:
        """Lines for a comment in CUDA, so they hold no text of the user's."""
        steps = list(map(_describe, calls := self.epilogue.calls))
        if calls != self.epilogue.trunk[1:]:
            steps = [f"an expression of {', '.join(dict.fromkeys(call.function for call in calls))}"]
        return [
            ", then ".join([str(self.op), *steps]),
            *(f"in:  {tensor}" for tensor in self.inputs),
            f"out: {self.output}",
        ]


def _describe(call: Call) -> str:
    words = [call.function]
    for argument in call.arguments:
        if isinstance(argument, Load):
            words.append(argument.name)
        elif isinstance(argument, Number) and call.function in ARITHMETIC:
            words.append(f"{argument.value:g}")
    return "bias" if words == ["add", "bias"] else " ".join(words)
