"""Ops whose every output cell looks up a few input cells: pooling, unpooling and padding."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from convgen.ir.op import Arange
from convgen.ir.pooling import AvgPool, MaxPool, MaxUnpool, Pool
from convgen.ir.resampling import Pad, Upsample
from convgen.ir.shapes import ceil_div, most
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import FixedFamily, OtherKind, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import streaming

THREADS = 256
SPATIAL_AXES = range(2, 5)


class Pooling(FixedFamily[Pool]):
    name = "pool"
    ops = (Pool,)
    takes_large = True
    purpose = "a thread folds each window"

    def declines(self, task: Task[Pool]) -> str | None:
        is_global = isinstance(task.op, MaxPool | AvgPool) and task.op.is_global(task.input.shape)
        return OtherKind("one thread would round too often over a whole input") if is_global else None

    def work(self, task: Task[Pool], schedule: Schedule) -> Sequence[Work]:
        """A block takes a few rows, and reads again those that it shares with its neighbours."""
        (plan,), window, source, output = self.plan(task, schedule), task.op.window, task.input, task.output
        cells = THREADS * output.width
        pixels = ceil_div(cells, output.channels) if output.innermost_axis == 1 else cells
        tile = (1, ceil_div(pixels, output.sizes[-1]), pixels)[-window.rank :]
        rereads = cells_under(window, source.sizes, output.sizes, tile) / source.pixels
        return [streaming(plan, rereads, loads=window.taps, round_trips=2 + window.taps / 16)]

    def plan(self, task: Task[Pool], schedule: Schedule) -> Sequence[Plan]:
        window = task.op.window
        axes = zip(task.output.sizes, window.stride, window.before, window.reach, strict=True)
        ends = [(count - 1) * stride - before + reach for count, stride, before, reach in axes]
        # Seeing the edge cell twice changes no maximum, so long as the window holds that cell anyway.
        clamps = isinstance(task.op, MaxPool) and all(
            dilation == 1 and most(before) < reach and most(end - size) < reach
            for dilation, before, reach, end, size in zip(
                window.dilation, window.before, window.reach, ends, task.input.sizes, strict=True
            )
        )
        # Neighbouring windows overlap, so along a spatial axis it is neighbouring threads that take them.
        return [cell_plan("pool", task, SPATIAL_AXES, widens=False, padding=clamps, ends=ends, clamps=clamps)]


class Unpooling(FixedFamily[MaxUnpool]):
    name = "unpool"
    ops = (MaxUnpool,)
    purpose = "each cell asks the windows that cover it, so no two threads write one cell"

    def plan(self, task: Task[MaxUnpool], schedule: Schedule) -> Sequence[Plan]:
        values, taps = task.inputs
        return [cell_plan("unpool", replace(task, inputs=(values, taps.named("taps"))), SPATIAL_AXES)]


class Padding(FixedFamily[Pad]):
    name = "pad"
    ops = (Pad,)
    takes_large = True
    purpose = "writes the border and the inside in one pass"

    def plan(self, task: Task[Pad], schedule: Schedule) -> Sequence[Plan]:
        padded = [axis for axis, pair in enumerate(task.op.padding) if any(pair)]
        return [cell_plan("pad", task, padded, padding=task.op.mode != "constant", padded=padded)]


class Counting(FixedFamily[Arange]):
    name = "arange"
    ops = (Arange,)
    purpose = "each cell is its own number"

    def plan(self, task: Task[Arange], schedule: Schedule) -> Sequence[Plan]:
        return [replace(cell_plan("arange", task, ()), reads={})]


def cell_plan(
    template: str,
    task: Task[Any],
    moved_axes: Container[int],
    widens: bool = True,
    padding: bool = False,
    exact: bool = False,
    **values: object,
) -> Plan:
    """A thread writes adjacent cells of the output's innermost axis.

    If that is one of the axes along which the op moves cells, each is looked up alone, and a thread takes
    several only if the op `widens`. `padding` says whether the template calls the padding modes.
    An `exact` kernel holds one cell, in 64 bits.
    """
    inner, rank = task.output.innermost_axis, len(task.output.shape)
    seen = task.with_channel_axis(inner)
    exact = exact or (task.on_integers and isinstance(task.op, Pad | Upsample | Arange))
    width = seen.output.width if not exact and (widens or inner not in moved_axes) else 1
    lanes = 1 if inner in moved_axes else width
    spatial = list("zyx"[5 - rank :]) if rank <= 5 else [f"at{axis}" for axis in range(2, rank)]
    names = ["sample", "channel", *spatial]
    return Plan(
        f"ops/cellwise/{template}",
        task,
        reads={**dict(zip(("input", "taps"), task.inputs, strict=False)), **task.operands},
        writes={"output": task.output},
        grid=(seen.rows * (seen.output.channels // width)).tiles(THREADS),
        threads=THREADS,
        values={
            "seen": seen,
            "exact": exact,
            "cells": "i64" if exact else "Floats<LANES>",
            "inner": inner,
            "names": names,
            "width": width,
            "first": names[inner] if lanes == width else "first",
            "lanes": lanes,
            **values,
        },
    )
