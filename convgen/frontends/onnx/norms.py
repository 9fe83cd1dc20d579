"""ONNX's norms and reductions."""

from math import prod

import numpy as np
import onnx

from convgen.errors import SpecError
from convgen.frontends.importing import indexing, norms, windows
from convgen.frontends.importing.elementwise import binary, formula, power
from convgen.frontends.importing.rearranging import sliced
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.onnx.node import Node, converts

# Kernels keep their statistics in float32.
_STASH = (onnx.TensorProto.FLOAT,)
_REDUCTIONS = {f"Reduce{name}": name.lower() for name in ("Sum", "Prod", "Max", "Min", "LogSumExp")}


# Momentum acts in training alone.
@converts("BatchNormalization", "epsilon momentum training_mode", spatial=(1,))
def _batch_norm(node: Node) -> Value:
    if node.get("training_mode") or node.output_count > 1:
        return _standardised(node)
    weight, bias, mean, variance = (node.weight(formal.name) for formal in node.schema.inputs[1:])
    return norms.batch_norm(node.writer, node.x, weight, bias, mean, variance, node.get("epsilon"))


def _standardised(node: Node) -> Value:
    """By the input's own statistics. Even in eval mode, that is how a net standardises its filters."""
    if isinstance(node.x, Tensor):
        raise SpecError("training mode is not supported; export the model in eval mode")
    x = np.moveaxis(node.x, 1, -1).astype(np.float64)
    axes = tuple(range(x.ndim - 1))
    weight, bias = (node.weight(formal.name).astype(np.float64) for formal in node.schema.inputs[1:3])
    y = (x - x.mean(axes)) / np.sqrt(x.var(axes) + node.get("epsilon")) * weight + bias
    return np.asarray(np.moveaxis(y, -1, 1), node.x.dtype)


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


@converts("RMSNormalization", "axis epsilon", stash_type=_STASH)
def _rms_norm(node: Node) -> Value:
    return norms.rms_norm(node.writer, node.x, node.get("axis"), node.value(1), node.get("epsilon"))


@converts("LpNormalization", "axis", p=(1, 2))
def _lp_norm(node: Node) -> Value:
    length = norms.vector_norm(node.writer, node.x, node.get("p"), [node.get("axis")], keepdim=True)
    return formula(node.writer, "where({length} == 0, 0, {x} / {length})", x=node.x, length=length)


@converts("Softmax LogSoftmax Hardmax", "axis")
def _softmax(node: Node) -> Value:
    writer, x = node.writer, node.x
    axis = axis_of(node.get("axis"), x.ndim)
    rows = x if node.version >= 13 else x.reshape((*x.shape[:axis], prod(x.shape[axis:])))
    if node.op == "Hardmax":
        best = norms.index_of(writer, "argmax", rows, axis, keepdim=False)
        return indexing.one_hot(writer, best, rows.shape[axis], axis).reshape(x.shape)
    return norms.along(writer, "softmax" if node.op == "Softmax" else "log_softmax", rows, axis).reshape(
        x.shape
    )


@converts("ArgMax ArgMin", "axis keepdims select_last_index")
def _arg_extreme(node: Node) -> Value:
    writer, axis, backwards = node.writer, node.get("axis"), node.get("select_last_index")
    x = _flipped(node, node.x, axis) if backwards else node.x
    index = norms.index_of(writer, node.op.lower(), x, axis, bool(node.get("keepdims")))
    return binary(writer, "sub", writer.number(x.shape[axis] - 1), index) if backwards else index


@converts("ReduceMean ReduceL1 ReduceL2 " + " ".join(_REDUCTIONS), "axes keepdims noop_with_empty_axes")
def _reduce(node: Node) -> Value:
    writer, x, keepdim = node.writer, node.x, bool(node.get("keepdims"))
    axes = node.get("axes") or ([] if node.get("noop_with_empty_axes") else range(x.ndim))
    if node.op in ("ReduceL1", "ReduceL2"):
        return norms.vector_norm(writer, x, int(node.op[-1]), axes, keepdim)
    if not axes:
        return x
    if node.op == "ReduceMean":
        return norms.mean(writer, x, axes, keepdim)
    return norms.reduced(writer, _REDUCTIONS[node.op], x, axes, keepdim)


@converts("CumSum", "exclusive reverse")
def _cumsum(node: Node) -> Value:
    writer, axis = node.writer, axis_of(np.ravel(node.get("axis"))[0], node.x.ndim)
    x = _flipped(node, node.x, axis) if node.get("reverse") else node.x
    if node.get("exclusive"):
        x = windows.pad(writer, x, [(int(a == axis), 0) for a in range(x.ndim)], "constant", 0.0)
        x = sliced(writer, x, axis, slice(-1))
    y = norms.along(writer, "cumsum", x, axis)
    return _flipped(node, y, axis) if node.get("reverse") else y


def _flipped(node: Node, x: Value, axis: int) -> Value:
    return sliced(node.writer, x, axis, slice(None, None, -1))


@converts("GlobalLpPool", "p")
def _global_lp_pool(node: Node) -> Value:
    return norms.vector_norm(node.writer, node.x, node.get("p"), range(2, node.x.ndim), keepdim=True)


@converts("GlobalMaxPool")
def _global_max_pool(node: Node) -> Value:
    return norms.reduced(node.writer, "max", node.x, range(2, node.x.ndim), keepdim=True)


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Value:
    return norms.mean(node.writer, node.x, range(2, node.x.ndim), keepdim=True)
