"""ONNX's ops that move elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from convgen.errors import SpecError
from convgen.frontends.importing import indexing, rearranging, sliding
from convgen.frontends.importing.extents import Extents, batch_axis, plain, reshaped_as_exported
from convgen.frontends.importing.values import Tensor, Value, same_rows
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import Array
from convgen.ir.shapes import ceil_div, is_open, larger
from convgen.ir.window import Window


@converts("Reshape", "allowzero", symbolic=[1])
def _reshape(node: Node) -> Value:
    x, sizes, copies = node.x, node.weight("shape").tolist(), not node.get("allowzero")
    if any(node.writer.symbols.less(size, 1) for size in filter(is_open, sizes)):
        raise SpecError("a size that it works out must be positive")
    return _reshaped(
        node, [plain(x.shape[a]) if size == 0 and copies else size for a, size in enumerate(sizes)]
    )


def _reshaped(node: Node, sizes: Sequence[Any]) -> Value:
    if node.exported_batch and batch_axis(sizes) is None and not node.writer.is_batchless(node.x):
        sizes = reshaped_as_exported(node.x.shape, sizes, node.exported_batch)
    return (node.x if isinstance(node.x, Tensor) else node.writer.known(node.x)).reshape(sizes)


@converts("Flatten", "axis")
def _flatten(node: Node) -> Value:
    return node.x.reshape((prod(node.x.shape[: node.get("axis")]), -1))


@converts("Squeeze", "axes")
def _squeeze(node: Node) -> Value:
    x = node.x
    if (axes := node.get("axes")) is None:
        axes = [axis for axis, size in enumerate(x.shape) if node.writer.symbols.equal(size, 1)]
    dropped = normalize_axis_tuple(axes, x.ndim)
    x = node.writer.conformed(x, [1 if axis in dropped else size for axis, size in enumerate(x.shape)])
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze", "axes")
def _unsqueeze(node: Node) -> Value:
    axes, sizes = np.ravel(node.get("axes")), list(node.x.shape)
    for axis in sorted(normalize_axis_tuple(axes.tolist(), len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return node.x.reshape(sizes)


@converts("Transpose", "perm")
def _transpose(node: Node) -> Value:
    return rearranging.transpose(node.writer, node.x, node.get("perm", range(node.x.ndim)[::-1]))


@converts("Concat", "axis")
def _concat(node: Node) -> Value:
    shape = next(part.shape for part in node.values if isinstance(part, Tensor))
    parts = [
        part if isinstance(part, Tensor) else _for_each_sample(node, part, shape) for part in node.values
    ]
    return rearranging.concat(node.writer, parts, node.get("axis"))


def _for_each_sample(node: Node, array: Array, shape: Extents) -> Value:
    """A constant that the exporter has repeated for its batch, such as a class token."""
    sizes = node.like(array.shape, shape)
    axis = batch_axis(sizes)
    if axis is None or not same_rows(np.moveaxis(array, axis, 0)):
        return array
    return node.writer.repeated(array.take([0], axis), sizes)


@converts("Split", "axis split num_outputs", symbolic=[1])
def _split(node: Node) -> Sequence[Value]:
    axis, count = node.get("axis"), node.output_count
    if node.get("num_outputs", count) != count:
        raise SpecError(f"num_outputs differs from its {count} outputs")
    part = ceil_div(node.x.shape[axis], count)
    sizes = node.get("split", [part] * (count - 1) + [node.x.shape[axis] - part * (count - 1)])
    return rearranging.split(node.writer, node.x, axis, sizes)


@converts("Slice", "starts ends axes", symbolic=[1, 2])
def _slice(node: Node) -> Value:
    x, starts = node.x, node.get("starts")
    axes, steps = node.get("axes", range(len(starts))), node.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, node.get("ends"), steps, strict=True):
        # Going backwards from before the first cell, ONNX takes that cell and Python takes none.
        first = larger(node.writer.symbols.unbatched(start), -x.shape[axis]) if step < 0 else start
        x = rearranging.sliced(node.writer, x, axis, slice(first, end, step))
    return x


@converts("Gather", "axis")
def _gather(node: Node) -> Value:
    x, indices = node.x, node.value(1)
    # PyTorch writes as_strided as a flattening and a gather of every element, often in order.
    if (
        not isinstance(indices, Tensor)
        and node.as_exported(x.shape) == (indices.size,)
        and indices.ndim > 1
        and (indices.ravel() == np.arange(indices.size)).all()
    ):
        return _reshaped(node, indices.shape)
    return indexing.take(node.writer, x, node.get("axis"), indices)


@converts("Expand", symbolic=[1])
def _expand(node: Node) -> Value:
    return rearranging.expand(node.writer, node.x, node.like(node.weight("shape").tolist(), node.x.shape))


@converts("Tile", symbolic=[1])
def _tile(node: Node) -> Value:
    return rearranging.tile(node.writer, node.x, tuple(node.weight("repeats").tolist()))


@converts("DepthToSpace SpaceToDepth", "blocksize", mode=("DCR", "CRD"))
def _blocks(node: Node) -> Value:
    move = rearranging.depth_to_space if node.op == "DepthToSpace" else rearranging.space_to_depth
    return move(node.writer, node.x, node.get("blocksize"), node.get("mode") == "CRD")


@converts("Col2Im", "dilations pads strides", symbolic=[1])
def _col2im(node: Node) -> Value:
    sizes, kernel = node.get("image_shape"), tuple(node.get("block_shape"))
    rank = len(kernel)
    stride, dilation = (tuple(node.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    window = Window(kernel, stride, dilation, tuple(zip(pads[:rank], pads[rank:], strict=True)))
    return sliding.fold(node.writer, node.x, window, sizes)
