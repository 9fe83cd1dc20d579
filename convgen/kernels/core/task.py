"""What a kernel family is asked to compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Generic, TypeVar

from convgen.ir.dtypes import DType
from convgen.ir.epilogue import Activation, Operator
from convgen.ir.op import Op
from convgen.ir.size import Size
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed
from convgen.program.target import Target

OpT = TypeVar("OpT", bound=Op, covariant=True)


@dataclass(frozen=True)
class Combine:
    """A binary step of an epilogue. Its tensor is broadcast to the output's shape."""

    name: str  # of the kernel's parameter
    operator: Operator
    operand: Tensor | float
    swapped: bool = False
    is_weight: bool = False  # rather than another layer's value

    @property
    def per_channel(self) -> bool:
        """Whether every row reads the same values, as with a bias, so that a kernel can load them once."""
        return isinstance(self.operand, Tensor) and not any(
            self.operand.strides[:1] + self.operand.strides[2:]
        )


@dataclass(frozen=True)
class Task(Generic[OpT]):
    """One op and its epilogue, on tensors that have their places.

    An op's bias is the first step of the epilogue. A linear layer arrives as a pointwise convolution.
    """

    op: OpT
    inputs: tuple[Tensor, ...]
    output: Tensor
    epilogue: tuple[Activation | Combine, ...]
    samples: Size  # the batch at run time
    target: Target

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
    def operands(self) -> dict[str, Tensor]:
        """The tensors that the epilogue reads, by the names of their parameters."""
        steps = (step for step in self.epilogue if isinstance(step, Combine))
        return {step.name: step.operand for step in steps if isinstance(step.operand, Tensor)}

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

        def moved(step: Activation | Combine) -> Activation | Combine:
            if isinstance(step, Combine) and isinstance(step.operand, Tensor):
                return replace(step, operand=view(step.operand))
            return step

        inputs, epilogue = tuple(map(view, self.inputs)), tuple(map(moved, self.epilogue))
        return replace(self, inputs=inputs, output=view(self.output), epilogue=epilogue)

    def describe(self) -> list[str]:
        """Lines for a comment in CUDA, so they hold no text of the user's."""
        steps = [step.name if isinstance(step, Activation) else _describe(step) for step in self.epilogue]
        return [
            ", then ".join([str(self.op), *steps]),
            *(f"in:  {tensor}" for tensor in self.inputs),
            f"out: {self.output}",
        ]


def _describe(step: Combine) -> str:
    if not isinstance(step.operand, Tensor):
        return f"{step.operator} {step.operand:g}"
    is_bias = step.name == "bias" and isinstance(step.operand.storage, Packed)
    return step.name if is_bias else f"{step.operator} {step.name}"
