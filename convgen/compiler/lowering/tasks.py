"""A placed node, as the task that a kernel family is given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convgen.ir.conv import Linear
from convgen.ir.doubles import DoubleMap, moves_bits
from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, Operand, X, call
from convgen.ir.graph import Graph, Node
from convgen.ir.integers import IntegerMap
from convgen.ir.op import Elementwise
from convgen.ir.reductions import LayerNorm
from convgen.ir.size import BATCH, Size
from convgen.ir.weight import Weight
from convgen.kernels.core.task import Load, Prologue, Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed
from convgen.program.target import Target

# A parameter is named for the first call that reads it.
_ROLES = {"add": "residual", "sub": "term", "mul": "scale", "div": "divisor", "prelu": "slope"}


def task_of(
    graph: Graph,
    node: Node,
    tensors: Mapping[str, Tensor],
    target: Target,
    prefix: str = "",
    before: Node | None = None,
) -> Task[Any]:
    """`before` is an elementwise node that gives its first input, and becomes its prologue."""
    op, names = node.op, (*(before or node).inputs[:1], *node.inputs[1:])
    inputs = tuple(tensors[name].named(f"{prefix}input{i + 1 if i else ''}") for i, name in enumerate(names))
    if isinstance(op, Elementwise | IntegerMap | DoubleMap):
        inputs = tuple(tensor.broadcast(node.shape) for tensor in inputs)
    asked = (op.operand_type(place) if op.reads_any_type else node.dtype for place in range(len(inputs)))
    # float32 and tfloat32 lie alike, and the layer says which it multiplies.
    inputs = tuple(
        replace(tensor, dtype=dtype) if dtype and dtype.numpy == tensor.dtype.numpy else tensor
        for tensor, dtype in zip(inputs, asked, strict=True)
    )
    prologue = None
    if before:
        expr = _with_loads(before.epilogue, before, tensors, f"{prefix}input_")
        prologue = Prologue(expr, before.dtype if op.reads_any_type or op.in_eight_bits else node.dtype)
    bias = op.output_bias(len(node.shape))
    epilogue = node.epilogue if bias is None else call("add", X, Operand(bias)).then(node.epilogue)
    samples = graph[node.inputs[0]] if op.sums_batch else node
    task = Task(
        op,
        inputs,
        tensors[node.name].named(f"{prefix}output"),
        _with_loads(epilogue, node, tensors, prefix),
        BATCH if graph.follows_batch(samples.name) else Size.of(samples.shape[0]),
        target,
        prologue,
        prefix=prefix,
    )
    if node.dtype is DType.FLOAT64 and moves_bits(op):
        return task.mapped(lambda t: replace(t, dtype=DType.INT64) if t.dtype is node.dtype else t)
    if prefix and isinstance(op, LayerNorm) and len(op.axes) == 1:  # as the stage before it sees them
        return replace(task.with_channel_axis(*op.axes), op=replace(op, axes=(1,)))
    if not isinstance(op, Linear):
        return task
    task = task.with_channel_axis(len(node.shape) - 1)
    return replace(task, op=op.as_conv(len(task.output.sizes)))


def _with_loads(epilogue: Expr, node: Node, tensors: Mapping[str, Tensor], prefix: str) -> Expr:
    """With each operand as a parameter of the kernel."""
    loads: dict[Operand, Load] = {}
    names: list[str] = []
    for operand in epilogue.leaves(Operand):
        is_weight = isinstance(operand.source, Weight)
        reader = next((each.function for each in epilogue.calls if operand in each.arguments), "")
        names.append(name := "bias" if reader == "add" and is_weight else _ROLES.get(reader, "operand"))
        name = prefix + name + (str(names.count(name)) if names.count(name) > 1 else "")
        loads[operand] = Load(name, _tensor(operand.source, node, tensors).named(name), is_weight)
    return epilogue.substitute(loads)


def _tensor(source: str | Weight, node: Node, tensors: Mapping[str, Tensor]) -> Tensor:
    if isinstance(source, str):
        return tensors[source].broadcast(node.shape)
    packed = Packed(source.transpose(*node.order), DType.FLOAT32)
    tensor = Tensor.dense(packed, source.shape, packed.dtype, node.order).broadcast(node.shape)
    return replace(tensor, strides=(0, *tensor.strides[1:]))
