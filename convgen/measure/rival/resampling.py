"""PyTorch's side of resizing, grids and adaptive pools."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from convgen.ir.pooling import AdaptivePool
from convgen.ir.resampling import GridSample, Upsample
from convgen.measure.rival.ops import Context, NoRival, operation, taking
from convgen.measure.rival.steps import Function, Tensor
from convgen.oracle.blending import taps_of
from convgen.oracle.resampling import outside_of

_NAMES = {"linear": ("linear", "bilinear", "trilinear"), "cubic": (None, "bicubic", None)}


@operation.register
def _upsample(op: Upsample, at: Context) -> Function:
    """`interpolate`, if it has a way that gives the same on a trial picture."""
    rank, ways = len(op.sizes), []
    if op.mode == "nearest":
        ways = [partial(F.interpolate, size=op.sizes, mode=mode) for mode in ("nearest", "nearest-exact")]
    elif (name := _NAMES[op.mode][rank - 1]) and (rank == 2 or not op.antialias):
        keys: dict[str, Any] = {"size": op.sizes, "mode": name, "antialias": op.antialias}
        ways = [partial(F.interpolate, **keys, align_corners=corners) for corners in (False, True)]
    trial = torch.rand(1, 1, *at.inputs[0][2:], generator=torch.Generator().manual_seed(0))
    wanted = _tap_by_tap(op, Context(at.inputs, at.shape, trial.dtype, "cpu", at.hold))(trial)
    return next((way for way in ways if torch.allclose(way(trial), wanted, atol=1e-3)), _tap_by_tap(op, at))


def _tap_by_tap(op: Upsample, at: Context) -> Function:
    sources, steps = at.inputs[0][2:], list[Function]()
    for axis, (source, size, line) in enumerate(zip(sources, op.sizes, op.maps, strict=True)):
        if op.mode == "nearest":
            steps.append(taking({axis + 2: line.cells(np.arange(size)).clip(0, source - 1)}, at))
        elif taps := taps_of(op, axis, source):
            weights = np.where(taps.cells < 0, 0, taps.weights)
            weights = (weights / weights.sum(0) if taps.normalises else weights).reshape(
                *weights.shape, *[1] * (len(sources) - 1 - axis)
            )
            takes = [taking({axis + 2: cells.clip(0)}, at) for cells in taps.cells]
            steps.append(partial(_blend, takes, torch.tensor(weights, dtype=at.dtype, device=at.device)))
    if op.crop:
        outside = torch.tensor(outside_of(op.crop, sources, op.sizes), device=at.device)
        steps.append(partial(torch.masked_fill, mask=outside, value=op.crop.fill))

    def resample(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return resample


def _blend(takes: list[Function], weights: Tensor, x: Tensor) -> Tensor:
    return sum(take(x) * weight for take, weight in zip(takes, weights, strict=True))


@operation.register
def _adaptive_pool(op: AdaptivePool, at: Context) -> Function:
    return partial(getattr(F, f"adaptive_{op.fold}_pool{len(op.sizes)}d"), output_size=op.sizes)


@operation.register
def _grid_sample(op: GridSample, at: Context) -> Function:
    rank = len(at.shape) - 2
    if rank == 1 or (op.mode == "cubic" and rank == 3):
        raise NoRival(f"PyTorch has no {op.mode} grid_sample in {rank}D")
    mode = op.mode if op.mode == "nearest" else f"bi{op.mode}"

    def sample(x: Tensor, grid: Tensor) -> Tensor:
        x, grid = (each.expand(at.shape[0], *each.shape[1:]) for each in (x, grid))
        return F.grid_sample(x.to(grid.dtype), grid, mode, op.outside, op.align_corners).to(x.dtype)

    return sample
