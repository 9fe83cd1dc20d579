"""The four ops by PyTorch's kernels, for a size or a window that convgen turns out not to take."""

from typing import Any

import torch
from torch.nn import functional as F

from convgen.ir.shapes import Shape
from convgen.torch_backend.training.layer import Layer


def conv(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    return torch.convolution(_padded(x, layer), *_like(x, weight, bias), *_geometry(layer))


def conv_transpose(x: Any, weight: Any, bias: Any, extra: Shape, layer: Layer) -> Any:
    whole = torch.convolution(x, *_like(x, weight, bias), *_geometry(layer, extra))
    return F.pad(whole, [-amount for amount in _amounts(layer)])


def conv_weight_grad(x: Any, dy: Any, kernel: Shape, is_wide: bool, layer: Layer) -> Any:
    weight = x.new_empty(layer.weight_shape(x.shape, dy.shape, kernel))
    spare = layer.spare_cells(x.shape, weight.shape, dy.shape)
    read = F.pad(_padded(x, layer), [amount for cells in reversed(spare) for amount in (0, -cells)])
    return torch.ops.aten.convolution_backward(
        dy, read, weight, None, *_geometry(layer), (False, True, False)
    )[1]


def conv_bias_grad(dy: Any, is_wide: bool, layer: Layer) -> Any:
    return dy.sum([0, *range(2, dy.ndim)], dtype=torch.float32 if is_wide else None)


def _like(x: Any, *weights: Any) -> list[Any]:
    return [None if weight is None else weight.to(x.dtype) for weight in weights]


def _geometry(layer: Layer, extra: Shape = ()) -> tuple[Any, ...]:
    zeros = [0] * len(layer.stride)
    return layer.stride, zeros, layer.dilation, bool(extra), extra or zeros, layer.groups


def _padded(x: Any, layer: Layer) -> Any:
    return F.pad(x, _amounts(layer), "constant" if layer.padding_mode == "zeros" else layer.padding_mode)


def _amounts(layer: Layer) -> list[int]:
    return [amount for pair in zip(layer.before[::-1], layer.after[::-1], strict=True) for amount in pair]
