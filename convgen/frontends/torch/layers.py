"""ATen's convolutions, products, pooling and norms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.importing import norms, products, windows
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import TRAINING, Call, converts, each_rank, optional_weight, weight
from convgen.ir.open_extents import with_extents
from convgen.ir.shapes import is_open
from convgen.ir.window import Window

Sizes = Sequence[int]


def _rank(call: Call) -> int:
    return int(next(character for character in call.op if character.isdigit()))


def _with_axis(call: Call, x: Value, axis: int) -> Value:
    """An input may lack its batch axis. A pool gets it second, so that its first can be the net's batch."""
    return x if x.ndim == _rank(call) + 2 else x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _as_given(x: Value, y: Value, axis: int) -> Value:
    return y if y.ndim == x.ndim else y.reshape((*y.shape[:axis], *y.shape[axis + 1 :]))


def _window(call: Call, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Window:
    rank = _rank(call)
    kernel, stride, padding, dilation = (
        tuple(sizes) * (rank // len(sizes)) for sizes in (kernel, stride or kernel, padding, dilation)
    )
    return Window(kernel, stride, dilation, tuple((amount, amount) for amount in padding))


@converts(each_rank("conv{}d", "conv{}d.padding"), symbolic=True)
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
    window = with_extents(window, call.writer.symbols.settle)
    if padding == "same":
        window = replace(window, padding=tuple(((reach - 1) // 2, reach // 2) for reach in window.reach))
    return _as_given(x, products.conv(call.writer, _with_axis(call, x, 0), w, b, window, groups), 0)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input", symbolic=True)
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
    window = with_extents(_window(call, w.shape[2:], stride, padding, dilation), call.writer.symbols.settle)
    extra = list(map(call.writer.symbols.settle, extra))
    axes = zip(window.before, tuple(extra) * (window.rank // len(extra)), strict=True)
    window = replace(window, padding=tuple((crop, crop - more) for crop, more in axes))
    return _as_given(x, products.conv_transpose(call.writer, _with_axis(call, x, 0), w, b, window, groups), 0)


@converts("linear")
def _linear(call: Call, x: Value, w: Value, b: Value | None) -> Value:
    return products.linear(call.writer, x, w, b)


@converts("matmul mm bmm")
def _matmul(call: Call, left: Value, right: Value) -> Value:
    return products.matmul(call.writer, left, right)


@converts(each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    call: Call, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Value | Sequence[Value]:
    window = _window(call, kernel, stride, padding, dilation)
    results = windows.max_pool(call.writer, _with_axis(call, x, 1), window, ceil_mode)
    return (
        [_as_given(x, y, 1) for y in results] if call.op.endswith("indices") else _as_given(x, results[0], 1)
    )


@converts("max_unpool2d max_unpool3d", symbolic=True)
def _max_unpool(call: Call, x: Value, indices: Value, *sizes: Any) -> Value:
    return windows.max_unpool(call.writer, x, indices, call.shape[2:])


@converts(each_rank("avg_pool{}d"))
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
    window = _window(call, kernel, stride, padding)
    return _as_given(
        x, windows.avg_pool(call.writer, _with_axis(call, x, 1), window, ceil_mode, count_pad), 1
    )


@converts(each_rank("adaptive_avg_pool{}d", "adaptive_max_pool{}d"), symbolic=True)
def _adaptive_pool(call: Call, x: Value, sizes: Sizes) -> Value | Sequence[Value]:
    """Equal windows make a plain pool, which a convolution can take along."""
    rank = len(sizes)
    x = _with_axis(call, x, 1)
    axes, is_max = list(zip(x.shape[2:], call.shape[-rank:], strict=True)), "max" in call.op
    if not is_max and all(new == 1 for _, new in axes):
        return norms.mean(call.writer, x, range(2, x.ndim), keepdim=True).reshape(call.shape)
    if not any(is_open(old) or is_open(new) or old % new for old, new in axes) and len(call.shape) > rank + 1:
        window = _window(call, [old // new for old, new in axes], (), (0,))
        if is_max:
            return windows.max_pool(call.writer, x, window, ceil_mode=False)
        return windows.avg_pool(call.writer, x, window, ceil_mode=False, count_include_pad=True)
    size = windows.per_axis([call.writer.symbols.unbatched(new) for _, new in axes])
    y = call.writer.layer(
        f"adaptive_{'max' if is_max else 'avg'}_pool", call.writer.held(x), output_size=size
    )
    return [y.reshape(call.shape)] if is_max else y.reshape(call.shape)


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
