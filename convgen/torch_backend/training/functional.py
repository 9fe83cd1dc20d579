"""PyTorch's convolutions, with its arguments and its rules for types and memory formats."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from convgen.ir.shapes import Shape
from convgen.torch_backend.training import ops
from convgen.torch_backend.training.calls import TYPES, note
from convgen.torch_backend.training.layer import Layer

Sizes = int | Sequence[int]
Geometry = tuple[Sizes, Sizes, Shape, Shape, int, str]  # a Layer's fields from `stride` to `padding_mode`


class Settings(NamedTuple):
    name: str  # of the module in its model
    device: str = "auto"
    arch: str | None = None
    tfloat32: bool | None = None


def takes(settings: Settings, rank: int, x: Any, weight: Any, bias: Any) -> bool:
    """If not, PyTorch runs the layer, or says what is wrong with the call."""
    if reason := _reason_to_stay(rank, x, weight, bias):
        _note_once(settings.name, reason)
    return not reason


def conv(
    settings: Settings,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    rank = weight.ndim - 2
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or max(_per_axis(stride, rank)) > 1):
            raise RuntimeError(f"padding={padding!r}: give numbers, 'valid', or 'same' with a stride of 1")
        spans = zip(weight.shape[2:], _per_axis(dilation, rank), strict=True)
        totals = [(size - 1) * step if padding == "same" else 0 for size, step in spans]
        before, after = tuple([n // 2 for n in totals]), tuple([n - n // 2 for n in totals])
    else:
        before = after = _per_axis(padding, rank)
    return apply(
        ops.conv, settings, input, weight, (bias,), (stride, dilation, before, after, groups, "zeros")
    )


def conv_transpose(
    settings: Settings,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    crop, extra = _per_axis(padding, weight.ndim - 2), _per_axis(output_padding, weight.ndim - 2)
    geometry = stride, dilation, crop, crop, groups, "zeros"
    return apply(ops.conv_transpose, settings, input, weight, (bias, extra), geometry)


def apply(
    op: Callable[..., Any],
    settings: Settings,
    x: Any,
    weight: Any,
    others: tuple[Any, ...],
    geometry: Geometry,
) -> Any:
    """`others` are the op's arguments between its weight and its Layer."""
    rank = weight.ndim - 2
    if x.ndim == rank + 1:
        return apply(op, settings, x.unsqueeze(0), weight, others, geometry).squeeze(0)
    if narrow := _autocast_type(x):
        x = x.to(narrow)  # the weights are rounded as they are packed
    is_last = rank > 1 and (_is_channels_last(weight) or _is_channels_last(x))
    stride, dilation, *rest = geometry
    fields: Any = _per_axis(stride, rank), _per_axis(dilation, rank), *rest, is_last, *settings[1:]
    return op(x, weight, *others, Layer(*fields))


def _reason_to_stay(rank: int, x: Any, weight: Any, bias: Any) -> str:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "it is being exported, and others know only PyTorch's own op"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "torch.func and forward-mode derivatives are not supported"
    if not (_is_plain(x) and _is_plain(weight)):
        return "its tensors must be dense ones, on the CPU or a CUDA device"
    if weight.ndim != rank + 2 or x.ndim - rank not in (1, 2):
        return "its tensors have the wrong number of axes"
    if (dtype := x.dtype) not in TYPES or weight.dtype not in TYPES:
        return f"it computes in {weight.dtype if dtype in TYPES else dtype}; use float32, float16 or bfloat16"
    if (weight.dtype != dtype or (bias is not None and bias.dtype != dtype)) and not _autocast_type(x):
        return "its input and its weights differ in type"
    return ""


def _is_plain(tensor: Any) -> bool:
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter and not _keeps_its_cells(kind):
        return False
    return tensor.layout == torch.strided and (tensor.is_cuda or tensor.is_cpu) and not tensor.is_nested


def _keeps_its_cells(kind: Any) -> bool:
    """A subclass that only carries notes does. A sharded or a quantised one does not."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _autocast_type(x: Any) -> Any:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _is_channels_last(tensor: Any) -> bool:
    """As PyTorch judges it, where an axis of one cell leaves both formats open."""
    strides = tensor.stride()
    return bool(strides[1] == 1 and strides[-1] >= tensor.shape[1] and strides[0] > 1)


def _per_axis(sizes: Sizes, rank: int) -> Shape:
    if isinstance(sizes, tuple | list):
        return tuple(sizes) * rank if len(sizes) == 1 else tuple(sizes)
    return (sizes,) * rank  # type: ignore[return-value]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_once(name: str, reason: str) -> None:
    """Under torch.compile, this runs while the graph is traced."""
    note(name, reason)
