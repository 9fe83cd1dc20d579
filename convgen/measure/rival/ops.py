"""Each op but the convolutions: PyTorch's one call for it, and where there is none, its steps spelled out.

All can be captured in a CUDA graph, so none asks the host about a value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, singledispatch
from itertools import product
from math import inf

import numpy as np
import torch
import torch.nn.functional as F

from convgen.ir.conv import BatchNorm, Linear
from convgen.ir.detection import PREDICTION_FIELDS, Nms, NmsIndices, YoloDecode
from convgen.ir.doubles import DoubleMap
from convgen.ir.dtypes import Array
from convgen.ir.expr import Call, Number, Operand, X
from convgen.ir.gradients import ConvBiasGrad, ConvWeightGrad
from convgen.ir.integers import IntegerMap
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Arange, Constant, Elementwise, Op
from convgen.ir.pooling import AvgPool, MaxPool, MaxTaps, MaxUnpool, Pool
from convgen.ir.reductions import Argmax, GroupNorm, LayerNorm, Mean, Softmax
from convgen.ir.resampling import Pad, PixelShuffle
from convgen.ir.shapes import Shape
from convgen.ir.views import Concat, Reshape, Slice, Transpose
from convgen.ir.weight import Weight
from convgen.ir.window import Window
from convgen.measure.rival.steps import Function, Tensor, evaluator


class NoRival(Exception):
    """The net has a layer, or the variant a demand, that cannot be given to PyTorch."""


@dataclass(frozen=True)
class Context:
    inputs: list[Shape]
    shape: Shape
    dtype: torch.dtype  # that it works in
    device: str
    hold: Callable[[Weight | None], Tensor]  # a weight's value, in that type
    affine: tuple[Weight, ...] = ()  # a norm's weight and bias


@singledispatch
def operation(op: Op, at: Context) -> Function:
    match op:
        case Elementwise():
            return lambda x: x.expand(at.shape)
        case Linear():
            weight, bias = at.hold(op.weight), at.hold(op.bias)
            return lambda x: F.linear(x, weight, bias)
        case BatchNorm():
            held = [at.hold(each) for each in (op.mean, op.variance, op.weight, op.bias)]
            return lambda x: F.batch_norm(x, held[0], held[1], held[2], held[3], eps=op.eps)
        case GroupNorm():
            affine = [at.hold(each.reshape(-1)) for each in at.affine] or [None, None]
            return lambda x: torch.group_norm(x, op.groups, affine[0], affine[1], op.eps)
        case Matmul():
            return lambda left, right: left @ right
        case ConvBiasGrad():
            return lambda dy: dy.sum((0, *range(2, dy.ndim)))
        case Mean():
            return lambda x: x.mean(op.axes, op.keepdim)
        case Softmax(axes=(axis,)):
            return lambda x: x.softmax(axis)
        case Softmax():
            return lambda x: (x - x.logsumexp(op.axes, keepdim=True)).exp()
        case Argmax():
            last = tuple(range(-len(op.axes), 0))
            return lambda x: x.movedim(op.axes, last).flatten(last[0]).argmax(-1).reshape(at.shape)
        case Concat():
            return lambda *parts: torch.cat(parts, op.axis)
        case Reshape():
            return lambda x: x.reshape(at.shape)
        case Transpose():
            return lambda x: x.permute(op.axes)
        case Slice() if op.step > 0:
            cells = (*[slice(None)] * op.axis, slice(op.start, op.stop, op.step))
            return lambda x: x[cells]
        case Slice():
            return taking({op.axis: np.arange(op.start, op.stop, op.step)}, at)
        case PixelShuffle():
            return lambda x: F.pixel_shuffle(x, op.factor)
        case Constant():
            value = at.hold(op.value.reshape(1, *op.value.shape))
            return lambda: value.expand(at.shape)
        case Arange():
            return lambda _: torch.arange(op.start, op.start + op.count, device=at.device).expand(at.shape)
        case IntegerMap() | DoubleMap():
            evaluate = evaluator(
                op.expr, torch.int64 if isinstance(op, IntegerMap) else torch.float64, at.hold
            )
            return lambda *xs: evaluate(None, {str(n): x for n, x in enumerate(xs)}).expand(at.shape)
    raise NoRival(f"there is no PyTorch side for {op}")


def taking(cells: dict[int, Array], at: Context) -> Function:
    """Of each of these axes, these cells."""
    indices = [(axis, torch.tensor(each.astype(np.int64), device=at.device)) for axis, each in cells.items()]

    def take(x: Tensor) -> Tensor:
        for axis, index in indices:
            x = x.index_select(axis, index)
        return x

    return take


@operation.register
def _conv_weight_grad(op: ConvWeightGrad, at: Context) -> Function:
    window, gradient = op.window, getattr(torch.nn.grad, f"conv{op.window.rank}d_weight")
    run = partial(gradient, stride=window.stride, dilation=window.dilation, groups=op.groups)
    if op.padding_mode == "zeros" and all(before == after for before, after in window.padding):
        return lambda x, dy: run(x, at.shape, dy, padding=window.before)
    amounts = [amount for side in reversed(window.padding) for amount in side]
    mode = "constant" if op.padding_mode == "zeros" else op.padding_mode
    return lambda x, dy: run(F.pad(x, amounts, mode), at.shape, dy)


@operation.register
def _layer_norm(op: LayerNorm, at: Context) -> Function:
    last, sizes = tuple(range(-len(op.axes), 0)), [at.shape[axis] for axis in op.axes]
    weight, bias = [at.hold(each.reshape(*sizes)).contiguous() for each in at.affine] or [None, None]
    return lambda x: F.layer_norm(x.movedim(op.axes, last), sizes, weight, bias, op.eps).movedim(
        last, op.axes
    )


@operation.register
def _attention(op: Attention, at: Context) -> Function:
    queries, keys, values = at.inputs[:3]
    shares = [queries[-3] // each[-3] if len(queries) > 3 else 1 for each in (keys, values)]
    whole = partial(F.scaled_dot_product_attention, enable_gqa=max(shares) > 1)
    match op.scores:
        case _ if op.scale:
            return lambda q, k, v: whole(q, k, v, is_causal=op.causal, scale=op.scale)
        case Call("add", (Call("mul", (x, Number(scale))), Operand("3"))) if x == X and not op.causal:
            return lambda q, k, v, mask: whole(q, k, v, mask, scale=scale)
        case Call("where", (Operand("3"), Call("mul", (x, Number(scale))), Number(hidden))) if (
            x == X and hidden == -inf and not op.causal
        ):
            return lambda q, k, v, mask: whole(q, k, v, mask.bool(), scale=scale)
    score = evaluator(op.scores, at.dtype, at.hold)
    later = torch.ones(queries[-2], keys[-2], dtype=torch.bool, device=at.device).triu(1)

    def attend(q: Tensor, k: Tensor, v: Tensor, *operands: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(n, -3) if n > 1 else x for x, n in zip((k, v), shares, strict=True))
        scores = score(q @ k.mT, {str(place): x for place, x in enumerate(operands, 3)})
        weights = (scores.masked_fill(later, -inf) if op.causal else scores).softmax(-1)
        return (weights if op.zeroed_rows == "none" else weights.nan_to_num()) @ v

    return attend


@operation.register
def _pool(op: Pool, at: Context) -> Function:
    window, sizes = op.window, at.shape[2:]
    geometry = (window.kernel, window.stride, window.before)
    if all(a == b <= size // 2 for (a, b), size in zip(window.padding, window.kernel, strict=True)):
        if isinstance(op, AvgPool) and op.is_global(at.inputs[0]):
            return lambda x: x.mean(tuple(range(2, len(at.shape))), keepdim=True)
        if isinstance(op, MaxPool):
            largest = getattr(F, f"max_pool{window.rank}d")
            return lambda x: largest(x, *geometry, window.dilation, op.ceil_mode)
        if isinstance(op, AvgPool) and window.reach == tuple(map(min, window.kernel, at.inputs[0][2:])):
            mean = getattr(F, f"avg_pool{window.rank}d")
            return lambda x: mean(x, *geometry, op.ceil_mode, op.count_include_pad)

    def taps(x: Tensor, fill: float, overhang: float) -> Tensor:
        x = F.pad(x, [amount for side in reversed(window.padding) for amount in side], value=fill)
        x = F.pad(x, [amount for step in reversed(window.stride) for amount in (0, step)], value=overhang)
        return torch.stack([x[cells] for cells in _cells_of_taps(window, sizes)])

    ones = torch.ones(1, 1, *at.inputs[0][2:], device=at.device)
    if isinstance(op, AvgPool):
        counts = taps(ones, op.count_include_pad, 0).sum(0).to(at.dtype)
        return lambda x: taps(x, 0, 0).sum(0) / counts
    if isinstance(op, MaxTaps):
        is_empty = taps(ones, 0, 0).sum(0) == 0
        return lambda x: taps(x, -inf, -inf).argmax(0).masked_fill(is_empty, -1)
    return lambda x: taps(x, -inf, -inf).amax(0)


def _cells_of_taps(window: Window, sizes: Shape) -> list[tuple[slice, ...]]:
    """In the padded input, for so many windows."""
    axes = (
        [slice(tap * gap, tap * gap + (size - 1) * step + 1, step) for tap in range(count)]
        for count, gap, step, size in zip(window.kernel, window.dilation, window.stride, sizes, strict=True)
    )
    return list(product([slice(None)], [slice(None)], *axes))


@operation.register
def _unpool(op: MaxUnpool, at: Context) -> Function:
    window = op.window
    spans = zip(op.sizes, window.padding, window.stride, strict=True)
    padded = (*at.shape[:2], *(size + sum(sides) + step for size, sides, step in spans))
    inside = (..., *(slice(start, start + size) for start, size in zip(window.before, op.sizes, strict=True)))
    # A later window reaches a cell with an earlier tap.
    in_turn = list(enumerate(_cells_of_taps(window, at.inputs[0][2:])))[::-1]

    def unpool(values: Tensor, taps: Tensor) -> Tensor:
        result = values.new_zeros(padded)
        for tap, cells in in_turn:
            result[cells] = torch.where(taps == tap, values, result[cells])
        return result[inside]

    return unpool


@operation.register
def _pad(op: Pad, at: Context) -> Function:
    sides = list(zip(at.inputs[0], op.padding, strict=True))
    amounts = [amount for side in reversed(op.padding) for amount in side]
    if op.mode == "constant" and min(amounts) >= 0:
        return lambda x: F.pad(x, amounts, value=op.value)
    if op.mode == "circular" and not any(map(sum, op.padding)):
        shifts = {axis: before for axis, (before, _) in enumerate(op.padding) if before} or {0: 0}
        return lambda x: x.roll(list(shifts.values()), list(shifts))
    fits = all(0 <= min(side) <= max(side) < size for size, side in sides)
    if op.mode != "constant" and fits and 3 <= len(sides) <= 5 and not any(amounts[-4:]):
        return lambda x: F.pad(x, amounts[:-4], op.mode)
    grow, crop = [max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]
    if op.mode == "constant":
        return lambda x: F.pad(F.pad(x, grow, value=op.value), crop)
    mode = {"replicate": "edge", "circular": "wrap"}.get(op.mode, op.mode)
    cells = {
        axis: np.pad(np.arange(size), np.maximum(side, 0), mode)  # type: ignore[call-overload]
        for axis, (size, side) in enumerate(sides)
        if any(side)
    }
    take = taking(cells, at)
    return lambda x: F.pad(take(x), crop)


@operation.register
def _decode(op: YoloDecode, at: Context) -> Function:
    batch, _, rows, columns = at.inputs[0]
    row, column = (torch.arange(count, device=at.device) for count in (rows, columns))

    def decode(grid: Tensor) -> Tensor:
        boxes, classes = grid.permute(0, 2, 3, 1).split(
            [op.boxes_per_cell * PREDICTION_FIELDS, op.classes], -1
        )
        x, y, width, height, confidence = boxes.unflatten(-1, (-1, PREDICTION_FIELDS)).unbind(-1)
        centres = torch.stack([(x + column[:, None]) / columns, (y + row[:, None, None]) / rows], -1)
        halves = torch.stack([width, height], -1) ** (1 + op.sqrt) / 2
        likeliest, label = classes.max(-1, keepdim=True)
        ratings = torch.stack([confidence * likeliest, label.expand_as(confidence).to(grid.dtype)], -1)
        return torch.cat([centres - halves, centres + halves, ratings], -1).reshape(batch, *at.shape[1:])

    return decode


@operation.register
def _suppress(op: Nms, at: Context) -> Function:
    unused = torch.tensor([0.0, 0, 0, 0, 0, -1], device=at.device)

    def suppress(boxes: Tensor) -> Tensor:
        rounds = _rounds(op, *boxes.split([4, 1, 1], -1))
        return torch.cat(
            [torch.where(best >= 0, boxes.take_along_dim(best.relu(), 1), unused) for best in rounds], 1
        )

    return suppress


@operation.register
def _suppress_by_class(op: NmsIndices, at: Context) -> Function:
    def suppress(corners: Tensor, scores: Tensor) -> Tensor:
        own = scores.float().reshape(-1, scores.shape[2], 1)
        rounds = _rounds(op, corners.float().repeat_interleave(at.shape[1], 0), own, torch.zeros_like(own))
        return torch.cat(list(rounds), 1).reshape(at.shape)

    return suppress


def _rounds(op: Nms | NmsIndices, corners: Tensor, scores: Tensor, labels: Tensor) -> Iterator[Tensor]:
    """The index of each box that is kept, or -1."""
    low, high = corners.split(2, -1)
    areas = (high - low).prod(-1, keepdim=True)
    waiting = (
        torch.ones_like(scores, dtype=torch.bool)
        if op.score_threshold is None
        else scores > op.score_threshold
    )
    for _ in range(op.max_boxes):
        best = scores.masked_fill(~waiting, -inf).argmax(1, keepdim=True)
        yield torch.where(waiting.any(1, keepdim=True), best, -1)
        box = corners.take_along_dim(best, 1)
        common = (high.minimum(box[..., 2:]) - low.maximum(box[..., :2])).clamp(min=0).prod(-1, keepdim=True)
        overlaps = common / (areas.gather(1, best) + areas - common) > op.iou_threshold
        waiting = (waiting & ~(overlaps & (labels == labels.gather(1, best)))).scatter(1, best, False)
