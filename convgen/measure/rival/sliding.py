"""PyTorch's side of sliding windows, repeats, and convolutions with computed filters."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from convgen.ir.dtypes import Array
from convgen.ir.resampling import Repeat
from convgen.ir.shapes import Shape
from convgen.ir.sliding import Columns, Correlation, DeformedUnfold, Fold, Unfold
from convgen.ir.window import Window
from convgen.measure.rival.ops import Context, operation
from convgen.measure.rival.steps import Function, Tensor


@operation.register
def _repeat(op: Repeat, at: Context) -> Function:
    def interleave(x: Tensor) -> Tensor:
        for axis, count in enumerate(op.counts):
            x = x.repeat_interleave(count, axis) if count > 1 else x
        return x

    return interleave if op.interleaved else lambda x: x.repeat(op.counts)


@operation.register
def _unfold(op: Unfold, at: Context) -> Function:
    window = op.window

    def unfold(x: Tensor) -> Tensor:
        x = F.pad(x, _amounts(window))
        for axis, sizes in enumerate(zip(window.reach, window.stride, strict=True), 2):
            x = x.unfold(axis, *sizes)
        taps = x[(..., *(slice(None, None, step) for step in window.dilation))]
        return _as_columns(op, taps.flatten(-window.rank).movedim(-1, 2))

    return unfold


@operation.register
def _deformed(op: DeformedUnfold, at: Context) -> Function:
    """Spelled out, since `grid_sample` has no such rule for offsets that are not finite."""
    window, (batch, _, *sizes), counts = op.window, at.inputs[0], at.shape[2:]
    starts = [torch.tensor(cells, device=at.device) for cells in _cells(window, counts)]

    def unfold(x: Tensor, offsets: Tensor, mask: Tensor | None = None) -> Tensor:
        shifts = offsets.float().reshape(batch, op.offset_groups, 1, window.taps, window.rank, -1)
        planes, total = x.float().reshape(batch, op.offset_groups, -1, x[0, 0].numel()), 0
        for corner in product((0, 1), repeat=window.rank):
            weight, place, inside = 1, 0, True
            for shift, start, upper, size in zip(shifts.unbind(4), starts, corner, sizes, strict=True):
                cell, share = shift.floor() + start + upper, shift - shift.floor()
                weight, inside = (
                    weight * (share if upper else 1 - share),
                    inside & (cell >= 0) & (cell < size),
                )
                place = place * size + cell.nan_to_num().clamp(0, size - 1).long()
            cells = planes.take_along_dim(torch.as_tensor(place).flatten(3), 3).unflatten(
                3, (window.taps, -1)
            )
            total = total + torch.where(inside | shifts.isnan().any(4), weight * cells, 0)
        scale = 1 if mask is None else mask.reshape(batch, op.offset_groups, 1, window.taps, -1)
        return _as_columns(op, torch.as_tensor(total * scale).reshape(batch, -1, window.taps, *counts))

    return unfold


@operation.register
def _fold(op: Fold, at: Context) -> Function:
    window, (batch, channels, *_), counts = op.window, at.shape, at.inputs[0][2:]

    def fold(x: Tensor) -> Tensor:
        taps = x.reshape(batch, -1, window.taps, op.run, *counts).transpose(2, 3).flatten(1, 3)
        if window.rank == 2:
            spanned = [(n - 1) * s + r for n, s, r in zip(counts, window.stride, window.reach, strict=True)]
            whole = F.fold(taps.flatten(2), spanned, window.kernel, window.dilation, 0, window.stride)
        else:
            spread = torch.eye(window.taps, dtype=x.dtype, device=x.device).repeat(channels, 1)
            whole = _spread(window, taps, spread.reshape(-1, 1, *window.kernel), channels)
        return _cropped(window, whole, op.sizes)

    return fold


@operation.register
def _correlation(op: Correlation, at: Context) -> Function:
    window = op.window

    def correlate(x: Tensor, filters: Tensor) -> Tensor:
        x, weight = x.reshape(len(x) // len(filters), -1, *x.shape[2:]), filters.flatten(0, 1)
        groups = op.groups * len(filters)
        if op.transposed:
            return _cropped(window, _spread(window, x, weight, groups), at.shape[2:]).reshape(at.shape)
        convolve = getattr(F, f"conv{window.rank}d")
        y = convolve(F.pad(x, _amounts(window)), weight, None, window.stride, 0, window.dilation, groups)
        return y.reshape(at.shape)

    return correlate


def _spread(window: Window, x: Tensor, weight: Tensor, groups: int) -> Tensor:
    transposed = getattr(F, f"conv_transpose{window.rank}d")
    return transposed(x, weight, None, window.stride, 0, 0, groups, window.dilation)


def _cropped(window: Window, whole: Tensor, sizes: Shape) -> Tensor:
    """From all the cells that the windows span."""
    for axis, (before, size) in enumerate(zip(window.before, sizes, strict=True), 2):
        missing = max(before + size - whole.shape[axis], 0)
        whole = F.pad(whole, (0, 0) * (whole.ndim - 1 - axis) + (0, missing)) if missing else whole
        whole = whole.narrow(axis, before, size)
    return whole


def _amounts(window: Window) -> list[int]:
    return [amount for side in reversed(window.padding) for amount in side]


def _cells(window: Window, counts: Shape) -> list[Array]:
    """On each axis, the cell under each tap of each window."""
    taps, places = (np.indices(shape).reshape(window.rank, -1) for shape in (window.kernel, counts))
    axes = zip(taps, window.dilation, places, window.stride, window.before, strict=True)
    return [np.add.outer(tap * step, place * stride) - before for tap, step, place, stride, before in axes]


def _as_columns(op: Columns, taps: Tensor) -> Tensor:
    """From [batch, channels, taps, *positions]."""
    return taps.unflatten(1, (-1, op.run)).transpose(2, 3).flatten(1, 3)
