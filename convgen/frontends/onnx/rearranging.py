"""ONNX's ops that move elements."""

from collections.abc import Sequence
from math import prod

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import rearranging
from convgen.frontends.importing.writer import Value, axis_of
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.shapes import ceil_div


@converts("Reshape", "allowzero")
def _reshape(node: Node) -> Value:
    sizes, copies = node.sizes(1), not node.get("allowzero")
    return node.x.reshape([node.x.shape[a] if size == 0 and copies else size for a, size in enumerate(sizes)])


@converts("Flatten", "axis")
def _flatten(node: Node) -> Value:
    return node.x.reshape((prod(node.x.shape[: node.get("axis")]), -1))


@converts("Squeeze", "axes")
def _squeeze(node: Node) -> Value:
    axes = node.get("axes")
    return node.x.reshape(np.squeeze(np.broadcast_to(0, node.x.shape), axes and tuple(axes)).shape)


@converts("Unsqueeze", "axes")
def _unsqueeze(node: Node) -> Value:
    return node.x.reshape(np.expand_dims(np.broadcast_to(0, node.x.shape), node.get("axes")).shape)


@converts("Transpose", "perm")
def _transpose(node: Node) -> Value:
    return rearranging.transpose(node.writer, node.x, node.get("perm", range(node.x.ndim)[::-1]))


@converts("Concat", "axis")
def _concat(node: Node) -> Value:
    return rearranging.concat(node.writer, node.values, node.get("axis"))


@converts("Split", "axis split num_outputs")
def _split(node: Node) -> Sequence[Value]:
    axis, count = node.get("axis"), node.output_count
    if node.get("num_outputs", count) != count:
        raise SpecError(f"num_outputs differs from its {count} outputs")
    part = ceil_div(node.x.shape[axis], count)
    sizes = node.get("split", [part] * (count - 1) + [node.x.shape[axis] - part * (count - 1)])
    return rearranging.split(node.writer, node.x, axis, sizes)


@converts("Slice", "starts ends axes")
def _slice(node: Node) -> Value:
    x, starts = node.x, node.get("starts")
    axes, steps = node.get("axes", range(len(starts))), node.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, node.get("ends"), steps, strict=True):
        # Going backwards from before the first cell, ONNX takes that cell and Python takes none.
        x = rearranging.sliced(node.writer, x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@converts("Gather", "axis")
def _gather(node: Node) -> Value:
    x, indices = node.x, node.weight("indices")
    axis = axis_of(node.get("axis"), x.ndim)
    # PyTorch writes as_strided as a flattening and a gather of every element, often in order.
    shape = node.for_batch(1, indices.shape)
    if x.shape == (prod(shape),) and indices.ndim > 1 and (indices.ravel() == np.arange(indices.size)).all():
        return x.reshape(shape)
    taken = rearranging.take(node.writer, x, axis, indices.ravel().tolist())
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("Expand")
def _expand(node: Node) -> Value:
    sizes = node.weight("shape").tolist()
    leads_with_batch = len(sizes) >= node.x.ndim and sizes[:1] != [1]
    return rearranging.expand(node.writer, node.x, tuple(node.sizes(1) if leads_with_batch else sizes))


@converts("Tile")
def _tile(node: Node) -> Value:
    return rearranging.tile(node.writer, node.x, node.get("repeats"))


@converts("DepthToSpace SpaceToDepth", "blocksize", mode=("DCR", "CRD"))
def _blocks(node: Node) -> Value:
    move = rearranging.depth_to_space if node.op == "DepthToSpace" else rearranging.space_to_depth
    return move(node.writer, node.x, node.get("blocksize"), node.get("mode") == "CRD")
