"""ONNX's norms and reductions."""

from math import prod

import numpy as np
import onnx

from convgen.errors import SpecError
from convgen.frontends.importing import norms
from convgen.frontends.importing.elementwise import binary, power
from convgen.frontends.importing.writer import Value, axis_of
from convgen.frontends.onnx.node import Node, converts

# Kernels keep their statistics in float32.
_STASH = (onnx.TensorProto.FLOAT,)


# Momentum acts in training alone.
@converts("BatchNormalization", "epsilon momentum", training_mode=(0,), spatial=(1,))
def _batch_norm(node: Node) -> Value:
    if node.output_count > 1:
        raise SpecError("training mode is not supported; export the model in eval mode")
    weight, bias, mean, variance = (node.weight(formal.name) for formal in node.schema.inputs[1:])
    return norms.batch_norm(node.writer, node.x, weight, bias, mean, variance, node.get("epsilon"))


@converts("InstanceNormalization", "epsilon")
def _instance_norm(node: Node) -> Value:
    return norms.instance_norm(
        node.writer, node.x, node.weight("scale"), node.weight("B"), node.get("epsilon")
    )


@converts("GroupNormalization", "epsilon num_groups", stash_type=_STASH)
def _group_norm(node: Node) -> Value:
    weight, bias, groups = node.weight("scale"), node.weight("bias"), node.get("num_groups")
    if node.version < 21:  # one value for each group
        weight, bias = (np.repeat(values, node.x.shape[1] // groups) for values in (weight, bias))
    return norms.group_norm(node.writer, node.x, groups, weight, bias, node.get("epsilon"))


@converts("LayerNormalization", "axis epsilon", stash_type=_STASH)
def _layer_norm(node: Node) -> list[Value]:
    writer, x, eps = node.writer, node.x, node.get("epsilon")
    weight, bias = (*node.inputs[1:], None)[:2]
    y = norms.layer_norm(writer, x, node.get("axis"), weight, bias, eps)
    if node.output_count == 1:
        return [y]
    axes = range(x.ndim)[node.get("axis") :]
    mean = norms.mean(writer, x, axes, keepdim=True)
    variance = norms.mean(writer, power(writer, binary(writer, "sub", x, mean), 2), axes, keepdim=True)
    return [y, mean, power(writer, binary(writer, "add", variance, eps), -0.5)]


@converts("Softmax", "axis")
def _softmax(node: Node) -> Value:
    x = node.x
    axis = axis_of(node.get("axis"), x.ndim)
    if node.version >= 13:
        return norms.softmax(node.writer, x, axis)
    flattened = x.reshape((*x.shape[:axis], prod(x.shape[axis:])))
    return norms.softmax(node.writer, flattened, axis).reshape(x.shape)


@converts("ArgMax", "axis keepdims", select_last_index=(0,))
def _argmax(node: Node) -> Value:
    return norms.argmax(node.writer, node.x, node.get("axis"), bool(node.get("keepdims")))


@converts("ReduceMean ReduceSum", "axes keepdims noop_with_empty_axes")
def _reduce(node: Node) -> Value:
    axes = node.get("axes") or ([] if node.get("noop_with_empty_axes") else range(node.x.ndim))
    reduce = norms.mean if node.op == "ReduceMean" else norms.total
    return reduce(node.writer, node.x, axes, bool(node.get("keepdims"))) if axes else node.x


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Value:
    return norms.mean(node.writer, node.x, range(2, node.x.ndim), keepdim=True)
