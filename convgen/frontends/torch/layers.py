"""ATen's convolutions, products, pooling, resampling and norms."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.importing import norms, products, windows
from convgen.frontends.importing.writer import Value
from convgen.frontends.torch.call import TRAINING, Call, converts, optional_weight, weight
from convgen.frontends.torch.symbols import without_guards
from convgen.ir.open_extents import typical
from convgen.ir.shapes import extent, is_open
from convgen.ir.window import Window

Sizes = Sequence[int]


def _each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


def _window(call: Call, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Window:
    rank = int(next(character for character in call.op if character.isdigit()))
    if len(call.shape) != rank + 2:
        raise SpecError("an input with no batch axis is not supported")
    kernel, stride, padding, dilation = (
        tuple(sizes) * (rank // len(sizes)) for sizes in (kernel, stride or kernel, padding, dilation)
    )
    return Window(kernel, stride, dilation, tuple((amount, amount) for amount in padding))


@converts(_each_rank("conv{}d", "conv{}d.padding"))
def _conv(
    call: Call,
    x: Value,
    w: Value,
    b: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Value:
    window = _window(call, w.shape[2:], stride, (0,) if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        window = replace(window, padding=tuple(((reach - 1) // 2, reach // 2) for reach in window.reach))
    return products.conv(call.writer, x, weight(w), optional_weight(b), window, groups)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(
    call: Call,
    x: Value,
    w: Value,
    b: Value | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
) -> Value:
    window = _window(call, w.shape[2:], stride, padding, dilation)
    axes = zip(window.before, tuple(extra) * (window.rank // len(extra)), strict=True)
    window = replace(window, padding=tuple((crop, crop - more) for crop, more in axes))
    return products.conv_transpose(call.writer, x, weight(w), optional_weight(b), window, groups)


@converts("linear")
def _linear(call: Call, x: Value, w: Value, b: Value | None) -> Value:
    return products.linear(call.writer, x, weight(w), optional_weight(b))


@converts("matmul mm bmm")
def _matmul(call: Call, left: Value, right: Value) -> Value:
    return products.matmul(call.writer, left, right)


@converts(_each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    call: Call, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Value | Sequence[Value]:
    results = windows.max_pool(call.writer, x, _window(call, kernel, stride, padding, dilation), ceil_mode)
    return results if call.op.endswith("indices") else results[0]


@converts("max_unpool2d max_unpool3d", symbolic=True)
def _max_unpool(call: Call, x: Value, indices: Value, *sizes: Any) -> Value:
    return windows.max_unpool(call.writer, x, indices, call.shape[2:])


@converts(_each_rank("avg_pool{}d"))
def _avg_pool(
    call: Call,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_pad: bool,
    divisor: int | None = None,
) -> Value:
    if divisor is not None:
        raise SpecError("divisor_override is not supported")
    return windows.avg_pool(call.writer, x, _window(call, kernel, stride, padding), ceil_mode, count_pad)


@converts(_each_rank("adaptive_avg_pool{}d", "adaptive_max_pool{}d"), symbolic=True)
def _adaptive_pool(call: Call, x: Value, sizes: Sizes) -> Value | Sequence[Value]:
    axes = list(zip(x.shape[2:], call.shape[2:], strict=True))
    if not all(call.writer.symbols.agree(old % new, 0) for old, new in axes):
        raise SpecError("only output sizes that divide the input's are supported")
    window = _window(call, [extent(old // new) for old, new in axes], (), (0,))
    if "max" in call.op and not any(map(is_open, window.kernel)):
        return windows.max_pool(call.writer, x, window, ceil_mode=False)
    if "max" in call.op:
        blocks = x.reshape((*x.shape[:2], *chain(*zip(call.shape[2:], window.kernel, strict=True))))
        return [norms.reduced(call.writer, "max", blocks, range(3, blocks.ndim, 2), keepdim=False)]
    if set(call.shape[2:]) == {1}:
        return norms.mean(call.writer, x, range(2, x.ndim), keepdim=True)
    if any(map(is_open, window.kernel)):  # no window can follow a named size, but an axis can
        blocks = x.reshape((*x.shape[:2], *chain(*zip(call.shape[2:], window.kernel, strict=True))))
        return norms.mean(call.writer, blocks, range(3, blocks.ndim, 2), keepdim=False)
    return windows.avg_pool(call.writer, x, window, ceil_mode=False, count_include_pad=True)


@converts(_each_rank("upsample_nearest{}d.vec", "_upsample_nearest_exact{}d.vec"), symbolic=True)
def _nearest(call: Call, x: Value, sizes: Sizes | None, scales: Sequence[float] | None) -> Value:
    mode = "nearest-exact" if "exact" in call.op else "nearest"
    positions = "pytorch_cpu" if mode == "nearest-exact" and _takes_general_cpu_kernel(call) else "pytorch"
    return windows.upsample(
        call.writer, x, mode, call.shape[2:], _scales(call, x, scales), positions=positions
    )


def _takes_general_cpu_kernel(call: Call) -> bool:
    """ATen's other CPU kernel, for channels-last inputs and small pictures, rounds as CUDA's does."""
    x = call.traced[0]
    with without_guards():
        is_channels_last = x.ndim > 3 and x.shape[1] > 3 and x.movedim(1, -1).is_contiguous()
    return x.is_cpu and not is_channels_last and not (x.ndim == 4 and sum(typical(call.shape[2:])) <= 128)


@converts("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", symbolic=True)
def _linear_upsample(
    call: Call, x: Value, sizes: Sizes | None, corners: bool, scales: Sequence[float] | None
) -> Value:
    return windows.upsample(
        call.writer, x, "linear", call.shape[2:], _scales(call, x, scales), align_corners=corners
    )


def _scales(call: Call, x: Value, scales: Sequence[float] | None) -> Sequence[float] | None:
    axes, equal = zip(scales or (), x.shape[2:], call.shape[2:], strict=False), call.writer.symbols.equal
    if any(scale != times and equal(new, times * old) for scale, old, new in axes for times in (1, 2)):
        raise SpecError("PyTorch's own kernels disagree on this scale_factor; give a size")
    return scales


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call,
    x: Value,
    w: Value | None,
    b: Value | None,
    mean: Value,
    var: Value,
    momentum: float,
    eps: float,
) -> Sequence[Value]:
    return [
        norms.batch_norm(
            call.writer, x, optional_weight(w), optional_weight(b), weight(mean), weight(var), eps
        )
    ]


@converts("instance_norm")
def _instance_norm(
    call: Call,
    x: Value,
    w: Value | None,
    b: Value | None,
    mean: Any,
    var: Any,
    measures: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    if not measures:
        return _batch_norm(call, x, w, b, mean, var, momentum, eps)[0]
    if mean is not None:
        raise SpecError(TRAINING)
    return norms.instance_norm(call.writer, x, optional_weight(w), optional_weight(b), eps)


@converts("group_norm")
def _group_norm(
    call: Call, x: Value, groups: int, w: Value | None, b: Value | None, eps: float, cudnn: bool
) -> Value:
    return norms.group_norm(call.writer, x, groups, optional_weight(w), optional_weight(b), eps)


@converts("layer_norm", symbolic=True)
def _layer_norm(
    call: Call, x: Value, shape: Sizes, w: Value | None, b: Value | None, eps: float, cudnn: bool
) -> Value:
    return norms.layer_norm(call.writer, x, -len(shape), w, b, eps)
