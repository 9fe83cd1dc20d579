"""The patchings that are worth an estimate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import round_up
from convgen.kernels.conv.narrow.patching import (
    MOST_KEPT_CHANNELS,
    MOST_STREAMED_SUMS,
    STRIPS,
    Patched,
    Patching,
    even_columns,
)
from convgen.kernels.conv.narrow.product import SLICE
from convgen.kernels.core.sizes import even_share
from convgen.kernels.core.statistics import producer_of
from convgen.kernels.core.stream_k import MOST_UNITS, filling_splits
from convgen.kernels.core.task import Task

WIDTHS = (8, 16, 32, STRIPS)
STRIP_ROWS = (1, 2, 3, 4, 6, 8)


def can_keep_weights(task: Task[Conv]) -> bool:
    return max(task.op.in_channels, task.op.out_channels) <= MOST_KEPT_CHANNELS


def can_stream_weights(task: Task[Conv]) -> bool:
    """With one tap, nothing would read a patch twice."""
    return task.target.features.wgmma and task.op.window.taps > 1 and not producer_of(task).later


def patchings(task: Task[Conv]) -> Iterator[Patching]:
    """All that fit."""
    for patching in _shapes(task):
        if (patched := Patched(task, patching)).fits:
            yield patching
            yield from (replace(patching, splits=splits) for splits in _splits(patched))


def _shapes(task: Task[Conv]) -> Iterator[Patching]:
    op = task.op
    widths = (STRIPS,) if op.window.rank == 1 else WIDTHS
    if can_keep_weights(task):
        # Each of Hopper's two consumers has its own patches. Elsewhere other blocks hide a block's loads.
        stages = (2, 4) if task.target.features.wgmma else (1,)
        yield from (Patching(*fields) for fields in product(widths, STRIP_ROWS, stages))
    if can_stream_weights(task):
        depths = dict.fromkeys(min(depth, round_up(op.in_channels, SLICE)) for depth in (64, 48, 32))
        fewest_zeros = sorted(depths, key=lambda depth: round_up(op.in_channels, depth))[:2]
        for channels in dict.fromkeys(even_columns(op.out_channels, most) for most in (160, 128, 64)):
            # The more pixels a tile has, the less often the weights are read.
            longest = [rows for rows in STRIP_ROWS if rows * channels // 2 <= MOST_STREAMED_SUMS][-3:]
            for width, rows, depth in product(widths, longest, fewest_zeros):
                yield Patching(width, rows, 2, channels, depth)
            for width, depth in product(_tall_widths(task), fewest_zeros):
                # Their taps share no fragments, so registers may allow only short strips.
                tall = (Patching(width, rows, 2, channels, depth, tall=1) for rows in (4, 3, 2, 1))
                yield from islice((each for each in tall if Patched(task, each).fits), 2)


def _tall_widths(task: Task[Conv]) -> list[int]:
    """None unless the input's and the output's samples stack alike, and plain tiles would waste pixels."""
    input, output = task.input, task.output
    if task.op.window.rank != 2 or task.prologue or task.later or input.sizes[0] != output.sizes[0]:
        return []
    height, width = typical(output.sizes)
    if input.strides[0] != input.sizes[0] * input.strides[2] or height % 16 == width % 16 == 0:
        return []
    # A band then has no more pixels than the output has cells, at any width, so they fit an int.
    return sorted({even_share(width, min(most, output.channels)) for most in (8, 16)})


def _splits(patched: Patched) -> list[int]:
    first = patched.first
    if not patched.streams or not 1 < first.patches <= MOST_UNITS:
        return []
    return filling_splits(patched.task.target, patched.tiles, first.patches * first.parts)
