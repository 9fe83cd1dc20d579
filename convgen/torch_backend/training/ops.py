"""The four ops, which are each other's gradients. So there are derivatives of any order.

Weights may have another type than the operands, as under autocast. Their gradients are then float32.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from convgen.ir.shapes import Shape
from convgen.torch_backend.training import calls
from convgen.torch_backend.training.custom_ops import define
from convgen.torch_backend.training.layer import Layer

Needs = Sequence[bool]


def _remember_factors(ctx: Any, first: Any, second: Any, *rest: Any) -> None:
    """Each factor is kept only for the other's gradient."""
    needs = ctx.needs_input_grad
    ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None)
    ctx.details = first.shape, second.shape, second.dtype is not first.dtype, rest[-1]


def _conv_backward(ctx: Any, needs: Needs, dy: Any) -> tuple[Any, ...]:
    (x, weight), (shape, weight_shape, is_wide, layer) = ctx.saved_tensors, ctx.details
    return (
        input_gradient(dy, weight, shape, layer) if needs[0] else None,
        conv_weight_grad(x, dy, weight_shape[2:], is_wide, layer) if needs[1] else None,
        conv_bias_grad(dy, is_wide, layer) if needs[2] else None,
    )


def _transposed_backward(ctx: Any, needs: Needs, dy: Any) -> tuple[Any, ...]:
    (x, weight), (shape, weight_shape, is_wide, layer) = ctx.saved_tensors, ctx.details
    return (
        _cropped(conv(dy, weight, None, layer), shape) if needs[0] else None,
        conv_weight_grad(dy, x, weight_shape[2:], is_wide, layer) if needs[1] else None,
        conv_bias_grad(dy, is_wide, layer) if needs[2] else None,
    )


def _weight_grad_backward(ctx: Any, needs: Needs, weight: Any) -> tuple[Any, ...]:
    (x, dy), (shape, dy_shape, _, layer) = ctx.saved_tensors, ctx.details
    return (
        input_gradient(dy, weight, shape, layer) if needs[0] else None,
        _cropped(conv(x, weight, None, layer), dy_shape) if needs[1] else None,
    )


def _remember_summed(ctx: Any, dy: Any, *rest: Any) -> None:
    ctx.details = dy.shape, dy.dtype


def _bias_grad_backward(ctx: Any, needs: Needs, bias: Any) -> tuple[Any, ...]:
    shape, dtype = ctx.details
    return (bias.to(dtype).reshape(-1, *[1] * (len(shape) - 2)).expand(shape),)


def _fake_conv(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    return layer.empty(layer.conv_shape(x.shape, weight.shape), x.dtype, x.device)


def _fake_transposed(x: Any, weight: Any, bias: Any, extra: Shape, layer: Layer) -> Any:
    return layer.empty(layer.transposed_shape(x.shape, weight.shape, extra), x.dtype, x.device)


def _fake_weight_grad(x: Any, dy: Any, kernel: Shape, is_wide: bool, layer: Layer) -> Any:
    shape = layer.weight_shape(x.shape, dy.shape, kernel)
    return layer.empty(shape, torch.float32 if is_wide else x.dtype, x.device)


def _fake_bias_grad(dy: Any, is_wide: bool, layer: Layer) -> Any:
    return dy.new_empty(dy.shape[1], dtype=torch.float32 if is_wide else None)


_WEIGHTED = "Tensor x, Tensor weight, Tensor? bias"
conv = define(_WEIGHTED, calls.conv, _fake_conv, _remember_factors, _conv_backward)
conv_transpose = define(
    f"{_WEIGHTED}, SymInt[] output_padding",
    calls.conv_transpose,
    _fake_transposed,
    _remember_factors,
    _transposed_backward,
)
conv_weight_grad = define(
    "Tensor x, Tensor dy, SymInt[] kernel, bool is_wide",
    calls.conv_weight_grad,
    _fake_weight_grad,
    _remember_factors,
    _weight_grad_backward,
)
conv_bias_grad = define(
    "Tensor dy, bool is_wide", calls.conv_bias_grad, _fake_bias_grad, _remember_summed, _bias_grad_backward
)

# PyTorch's FlopCounterMode counts an op that it does not know as nothing. Each formula is given shapes.
for _op, _multiply_adds in {
    torch.ops.convgen.conv: lambda x, weight, y: prod(y) * prod(weight[1:]),
    torch.ops.convgen.conv_transpose: lambda x, weight, y: prod(x) * prod(weight[1:]),
    torch.ops.convgen.conv_weight_grad: lambda x, dy, weight: prod(dy) * prod(weight[1:]),
}.items():
    register_flop_formula(_op)(lambda a, b, *_, out_shape, count=_multiply_adds: 2 * count(a, b, out_shape))


def input_gradient(dy: Any, weight: Any, shape: Shape, layer: Layer) -> Any:
    """Of a convolution whose input had this shape."""
    spare = layer.spare_cells(shape, weight.shape, dy.shape)
    if layer.padding_mode == "zeros":
        return conv_transpose(dy, weight, None, spare, layer)
    gradient = conv_transpose(dy, weight, None, spare, layer.unpadded())
    for axis, margins in enumerate(zip(layer.before, layer.after, strict=True), 2):
        gradient = _folded(gradient, axis, *margins, layer.padding_mode)
    return gradient


def _folded(padded: Any, axis: int, before: int, after: int, mode: str) -> Any:
    """Adds each margin to the cells that it repeated. PyTorch's own way is by atomics, in no fixed order."""
    size = padded.shape[axis] - before - after
    cells = padded.narrow(axis, before, size)
    for start, width, is_first in ((0, before, True), (before + size, after, False)):
        if not width:
            continue
        margin = padded.narrow(axis, start, width)
        if mode == "reflect":
            margin, first = margin.flip(axis), 1 if is_first else size - 1 - width
        elif mode == "replicate":
            margin, first = margin.sum(axis, keepdim=True), 0 if is_first else size - 1
        else:
            margin, first = margin.clone(), size - width if is_first else 0
        cells.narrow(axis, first, margin.shape[axis]).add_(margin)
    return cells


def _cropped(y: Any, shape: Shape) -> Any:
    """An output_padding of a whole stride or more has room for windows that stand for no cell."""
    return y if y.shape == shape else y[tuple(slice(size) for size in shape)]
