"""All that a task's schedule depends on, as data.

These field names and values are a file format. They are spelled out here, so that no comment's wording and no
class's name reaches a user's file. A change to them takes a new version and a migration.
Only an op that is no product goes by its own `kind` and fields, so that a new fusion needs no line here.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from math import gcd, isfinite
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, Field

from convgen.ir import expr
from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight
from convgen.ir.window import Padding
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor

TUNED_OPS = (Conv, ConvTranspose, ConvWeightGrad, Matmul, Attention)
# JSON has no word for a number that is not finite.
Number = float | Literal["inf", "-inf", "nan"]
_Operand = Literal["input", "weight"]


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
    op: Literal["conv", "conv_transpose", "conv_weight_grad"]
    kernel_size: Shape
    stride: Shape
    dilation: Shape
    padding: Padding
    padding_mode: str
    groups: int
    algorithm: str | None = None
    weight_dtype: str | None = None  # in eight bits
    zero_points: tuple[_Operand, ...] | None = None
    input: TensorData
    dy: TensorData | None = None  # the second input of a weight's gradient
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
    gate: tuple[StepData, ...] | None = None
    is_causal: bool | None = None
    epilogue: tuple[StepData, ...]

    def outline(self) -> "MatricesData":
        return self


class OtherData(BaseModel, frozen=True, extra="forbid"):
    """A stage that is no product, such as a pool."""

    op: Literal["other"]
    kind: str
    settings: tuple[int | str, ...]  # the whole numbers and the words among its fields, in order
    inputs: tuple[TensorData, ...]
    output: TensorData
    epilogue: tuple[StepData, ...]


class StageData(BaseModel, frozen=True, extra="forbid"):
    prologue: tuple[StepData, ...] | None = None
    task: TaskData | MatricesData | OtherData = Field(discriminator="op")
    reads: tuple[int, ...]  # earlier stages, from 0
    stored: bool


class FusedData(BaseModel, frozen=True, extra="forbid"):
    op: Literal["fused"]
    stages: tuple[StageData, ...] = Field(min_length=1)

    def outline(self) -> "FusedData":
        return self


AnyTaskData = Annotated[TaskData | MatricesData | FusedData, Field(discriminator="op")]


class TaskKey(NamedTuple):
    arch: str
    batch: int
    task: TaskData | MatricesData | FusedData
    named_sizes: bool = False  # then the task holds their typical values

    def outline(self) -> "TaskKey":
        return self._replace(task=self.task.outline(), named_sizes=False)

    def wider(self) -> tuple["TaskKey", ...]:
        """The keys whose entries can serve it, best first: its own, that for fixed sizes, and version 1's."""
        keys = (self, self._replace(named_sizes=False), self.outline())
        return (*keys, *(key._replace(task=old) for key in keys if (old := _as_transposed(key.task))))


def _as_transposed(task: TaskData | MatricesData | FusedData) -> TaskData | None:
    """Stored files know a transposed convolution of stride 1 as that, and not as the plain one that it is."""
    if not isinstance(task, TaskData) or (task.op, task.padding_mode, max(task.stride)) != (
        "conv",
        "zeros",
        1,
    ):
        return None
    axes = zip(task.kernel_size, task.dilation, task.padding, strict=True)
    crops = tuple(tuple((taps - 1) * dilation - side for side in sides) for taps, dilation, sides in axes)
    return task.model_copy(update={"op": "conv_transpose", "padding": crops})


def has_key(task: Task[Any]) -> bool:
    return task.is_fused or isinstance(task.op, TUNED_OPS)


def key_of(task: Task[Any]) -> TaskKey:
    """For a task that `has_key`."""
    typical = task.typical
    data = _fused(typical) if task.is_fused else _product(typical)
    return TaskKey(task.target.name, typical.batch, data, bool(task.open_sizes))


def keys_for(task: Task[Any]) -> tuple[TaskKey, ...]:
    """Best first. A product keeps its entry when it takes in a prologue or a statistic, but not a product."""
    first, *later = (isinstance(stage.op, TUNED_OPS) for stage in task.stages)
    alone = [replace(task, prologue=None, later=())] if task.is_fused and first and not any(later) else []
    return tuple(key for each in (task, *alone) for key in key_of(each).wider())


def _fused(task: Task[Any]) -> FusedData:
    stages = (
        StageData(
            prologue=_all_steps(stage.prologue.expr) if stage.prologue else None,
            task=_product(stage) if isinstance(stage.op, TUNED_OPS) else _other(stage),
            reads=tuple(link.source for link in task.links if link.reader == index),
            stored=stage.stored,
        )
        for index, stage in enumerate(task.stages)
    )
    return FusedData(op="fused", stages=tuple(stages))


def _product(task: Task[Any]) -> TaskData | MatricesData:
    return _matrices(task) if isinstance(task.op, Matmul | Attention) else _convolution(task)


def _other(task: Task[Any]) -> OtherData:
    return OtherData(
        op="other",
        kind=task.op.kind,
        settings=tuple(_settings(task.op)),
        inputs=tuple(map(_tensor, task.inputs)),
        output=_tensor(task.output),
        epilogue=_all_steps(task.epilogue),
    )


def _settings(part: object) -> Iterator[int | str]:
    if isinstance(part, int | str):
        yield int(part) if isinstance(part, int) else part
    elif isinstance(part, tuple):
        for each in part:
            yield from _settings(each)
    elif is_dataclass(part) and not isinstance(part, Weight | expr.Expr):
        yield from _settings(tuple(getattr(part, each.name) for each in fields(part)))


def _matrices(task: Task[Matmul | Attention]) -> MatricesData:
    attention = task.op if isinstance(task.op, Attention) else None
    return MatricesData(
        op="attention" if attention else "matmul",
        input=_tensor(task.input),
        other_inputs=tuple(map(_tensor, task.inputs[1:])),
        output=_tensor(task.output),
        scores=_all_steps(attention.scores) if attention else None,
        gate=_all_steps(attention.gate) if attention and attention.gate else None,
        is_causal=attention.causal if attention else None,
        epilogue=_all_steps(task.epilogue),
    )


def _convolution(task: Task[Conv | ConvTranspose | ConvWeightGrad]) -> TaskData:
    op, window = task.op, task.op.window
    zero_points = {name: getattr(op, f"{name}_zero_point", None) for name in get_args(_Operand)}
    return TaskData(
        op="conv"
        if isinstance(op, Conv)
        else "conv_transpose"
        if isinstance(op, ConvTranspose)
        else "conv_weight_grad",
        kernel_size=window.kernel,
        stride=window.stride,
        dilation=window.dilation,
        padding=window.padding,
        padding_mode="zeros" if isinstance(op, ConvTranspose) else op.padding_mode,
        groups=op.groups,
        algorithm=op.algorithm,
        weight_dtype=getattr(op, "weight_dtype", None),
        zero_points=tuple(name for name, recipe in zero_points.items() if recipe) or None,
        input=_tensor(task.input),
        dy=_tensor(task.inputs[1]) if isinstance(op, ConvWeightGrad) else None,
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
