"""A placed node, as the task that a kernel family is given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convgen.ir.conv import Conv, Linear
from convgen.ir.dtypes import DType
from convgen.ir.epilogue import Activation, Binary
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Elementwise
from convgen.ir.size import BATCH, Size
from convgen.ir.weight import Weight
from convgen.ir.window import Window
from convgen.kernels.core.task import Combine, Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed
from convgen.program.target import Target


def task_of(graph: Graph, node: Node, tensors: Mapping[str, Tensor], target: Target) -> Task[Any]:
    op = node.op
    inputs = tuple(tensors[name].named(f"input{i + 1 if i else ''}") for i, name in enumerate(node.inputs))
    if isinstance(op, Elementwise):
        inputs = (inputs[0].broadcast(node.shape),)
    elif not op.reads_any_type:  # float32 and tfloat32 lie alike, and the layer says which it multiplies
        inputs = tuple(replace(tensor, dtype=node.dtype) for tensor in inputs)
    samples = Size.of(node.shape[0]) if graph.fixed_batch else BATCH
    task = Task(op, inputs, tensors[node.name].named("output"), _epilogue(node, tensors), samples, target)
    if not isinstance(op, Linear):
        return task
    task = task.with_channel_axis(len(node.shape) - 1)
    window = Window.pointwise(len(task.output.sizes))
    weight = op.weight.reshape(*op.weight.shape, *window.kernel)
    return replace(task, op=Conv(window, 1, weight, op.bias, algorithm=op.algorithm))


def _epilogue(node: Node, tensors: Mapping[str, Tensor]) -> tuple[Activation | Combine, ...]:
    steps = list(node.epilogue)
    if (bias := node.op.output_bias(len(node.shape))) is not None:
        steps.insert(0, Binary("add", bias))

    lowered: list[Activation | Combine] = []
    names: list[str] = []
    for step in steps:
        if isinstance(step, Activation):
            lowered.append(step)
            continue
        names.append(name := _parameter_name(step))
        name += str(names.count(name)) if names.count(name) > 1 else ""
        operand, is_weight = _operand(step.operand, node, tensors), isinstance(step.operand, Weight)
        operand = operand.named(name) if isinstance(operand, Tensor) else operand
        lowered.append(Combine(name, step.operator, operand, step.swapped, is_weight))
    return tuple(lowered)


def _parameter_name(step: Binary) -> str:
    if step.operator == "add":
        return "residual" if isinstance(step.operand, str) else "bias"
    return {"sub": "term", "mul": "scale", "div": "divisor", "prelu": "slope"}[step.operator]


def _operand(operand: str | Weight | float, node: Node, tensors: Mapping[str, Tensor]) -> Tensor | float:
    if isinstance(operand, str):
        return tensors[operand].broadcast(node.shape)
    if isinstance(operand, Weight):
        packed = Packed(operand.transpose(*node.order), DType.FLOAT32)
        tensor = Tensor.dense(packed, operand.shape, packed.dtype, node.order).broadcast(node.shape)
        return replace(tensor, strides=(0, *tensor.strides[1:]))
    return operand
