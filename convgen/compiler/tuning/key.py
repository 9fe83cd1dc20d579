"""All that a product's schedule depends on, as data.

These field names and values are a file format. They are spelled out here, so that no comment's wording and no
class's name reaches a user's file. A change to them takes a new version and a migration.
"""

from collections.abc import Iterator
from math import gcd, isfinite
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from convgen.ir import expr
from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.shapes import Shape
from convgen.ir.window import Padding
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor

TUNED_OPS = (Conv, ConvTranspose, Matmul, Attention)
# JSON has no word for a number that is not finite.
Number = float | Literal["inf", "-inf", "nan"]


class TensorData(BaseModel, frozen=True, extra="forbid"):
    dtype: str
    shape: Shape  # of one sample
    strides: Shape  # in elements, the batch's first
    alignment: int | None = None  # of the first element, in bytes, up to 16


class StepData(BaseModel, frozen=True, extra="forbid"):
    """A call of the epilogue, or a further tensor that one reads."""

    op: str  # an activation, a primitive, or "bias" for adding a weight
    number: Number | None = None
    tensor: TensorData | None = None


class TaskData(BaseModel, frozen=True, extra="forbid"):
    op: Literal["conv", "conv_transpose"]
    kernel_size: Shape
    stride: Shape
    dilation: Shape
    padding: Padding
    padding_mode: str
    groups: int
    algorithm: str | None = None
    input: TensorData
    output: TensorData
    epilogue: tuple[StepData, ...]

    def outline(self) -> "TaskData":
        """Without what version 1 did not record: the algorithm, alignments and the epilogue's tensors."""
        return self.model_copy(
            update={
                "algorithm": None,
                "input": self.input.model_copy(update={"alignment": None}),
                "output": self.output.model_copy(update={"alignment": None}),
                "epilogue": tuple(step.model_copy(update={"tensor": None}) for step in self.epilogue),
            }
        )


class MatricesData(BaseModel, frozen=True, extra="forbid"):
    """A product of computed tensors."""

    op: Literal["matmul", "attention"]
    input: TensorData
    other_inputs: tuple[TensorData, ...]
    output: TensorData
    scores: tuple[StepData, ...] | None = None
    is_causal: bool | None = None
    epilogue: tuple[StepData, ...]

    def outline(self) -> "MatricesData":
        return self


AnyTaskData = Annotated[TaskData | MatricesData, Field(discriminator="op")]


class TaskKey(NamedTuple):
    arch: str
    batch: int
    task: TaskData | MatricesData

    def outline(self) -> "TaskKey":
        return self._replace(task=self.task.outline())


def key_of(task: Task[Any]) -> TaskKey:
    """For a task whose op is one of TUNED_OPS."""
    task = task.typical
    data = _matrices(task) if isinstance(task.op, Matmul | Attention) else _convolution(task)
    return TaskKey(task.target.name, task.batch, data)


def _matrices(task: Task[Matmul | Attention]) -> MatricesData:
    attention = task.op if isinstance(task.op, Attention) else None
    return MatricesData(
        op="attention" if attention else "matmul",
        input=_tensor(task.input),
        other_inputs=tuple(map(_tensor, task.inputs[1:])),
        output=_tensor(task.output),
        scores=_all_steps(attention.scores) if attention else None,
        is_causal=attention.causal if attention else None,
        epilogue=_all_steps(task.epilogue),
    )


def _convolution(task: Task[Conv | ConvTranspose]) -> TaskData:
    op, window = task.op, task.op.window
    return TaskData(
        op="conv" if isinstance(op, Conv) else "conv_transpose",
        kernel_size=window.kernel,
        stride=window.stride,
        dilation=window.dilation,
        padding=window.padding,
        padding_mode=op.padding_mode if isinstance(op, Conv) else "zeros",
        groups=op.groups,
        algorithm=op.algorithm,
        input=_tensor(task.input),
        output=_tensor(task.output),
        epilogue=_all_steps(task.epilogue),
    )


def _tensor(tensor: Tensor) -> TensorData:
    alignment = gcd(16, tensor.offset * tensor.dtype.bytes)
    return TensorData(
        dtype=tensor.dtype.value, shape=tensor.shape[1:], strides=tensor.strides, alignment=alignment
    )


def _all_steps(expression: expr.Expr) -> tuple[StepData, ...]:
    return tuple(step for call in expression.calls for step in _steps(call))


def _steps(call: expr.Call) -> Iterator[StepData]:
    loads = [each for each in call.arguments if isinstance(each, Load)]
    numbers = [each.value for each in call.arguments if isinstance(each, expr.Number)]
    for load in loads:
        is_bias = call.function == "add" and load.is_weight
        yield StepData(op="bias" if is_bias else call.function, tensor=_tensor(load.tensor))
    if loads:
        return
    if numbers and call.function in expr.ARITHMETIC:
        digits = f"{numbers[0]:.6g}"
        number = float(digits) if isfinite(numbers[0]) else digits
        yield StepData.model_validate({"op": call.function, "number": number})
    else:
        yield StepData(op=call.function)
