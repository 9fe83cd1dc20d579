"""Any convolution as plain ones that multiply no inserted zeros.

A transposed convolution of stride s falls into s *phases* on each axis. A phase writes every s-th output
pixel, and is a stride-1 convolution with the taps that reach those pixels. A `Conv` is its own one phase.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from typing import Any, cast

import numpy as np

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, ceil_div, extent, least, most
from convgen.ir.weight import Weight
from convgen.ir.window import Window
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.traffic import taps_inside


@dataclass(frozen=True)
class Phase:
    """A window that slides over the task's input. Position q writes output pixel first + q * spacing."""

    window: Window  # its padding is negative where it skips input; it may have no taps
    weight: Weight  # [group, column, tap, input channel of the group]
    positions: Shape  # an open count is 0 where a call's output is too small for the phase
    first: Shape
    spacing: Shape

    @property
    def corner(self) -> Shape:
        """The input cell under the first tap at position 0."""
        return tuple(-before for before in self.window.before)

    @property
    def columns(self) -> int:
        return self.weight.shape[1]

    def view(self, tensor: Tensor) -> Tensor:
        """The phase's own pixels of the output, or of an operand of the epilogue. Not for a merged phase."""
        for axis, cells in enumerate(zip(self.first, self.positions, self.spacing, strict=True), 2):
            tensor = tensor.sliced(axis, *cells)
        return tensor

    def matrix(self, channel_multiple: int, depth_multiple: int, column_multiple: int) -> Weight:
        """[group, column, depth], padded with zeros. Depth runs over the taps, and each tap's channels."""
        padded = self.weight.pad_to_multiple(3, channel_multiple)
        groups, columns, taps, channels = padded.shape
        flat = padded.reshape(groups, columns, taps * channels)
        return flat.pad_to_multiple(2, depth_multiple).pad_to_multiple(1, column_multiple)


def phases_of(task: Task[Conv | ConvTranspose]) -> list[Phase]:
    """Every phase that can have a pixel, those with the most taps first. A column is an output channel."""
    op, window = task.op, task.op.window
    if isinstance(op, Conv):
        weight = op.weight.reshape(op.groups, -1, op.weight.shape[1], window.taps).transpose(0, 1, 3, 2)
        return [Phase(window, weight, task.output.sizes, (0,) * window.rank, (1,) * window.rank)]
    choices = [
        [_axis(task, axis, range(first, first + 1)) for first in range(stride) if first < most(size)]
        for axis, (stride, size) in enumerate(zip(window.stride, task.output.sizes, strict=True))
    ]
    return sorted((_phase(task, axes) for axes in product(*choices)), key=lambda phase: -phase.window.taps)


def cells_gathered(source: Tensor, phases: Iterable[Phase]) -> int:
    """At the spec's batch, when each tap of each position fetches its own. Padding is not read."""
    pixels = sum(taps_inside(phase.window, source.sizes, phase.positions) for phase in phases)
    return source.shape[0] * pixels * source.channels


def merged_phase(task: Task[Conv | ConvTranspose]) -> Phase:
    """All the phases of a transposed convolution as one, whose columns run over (phase, output channel).

    Phase f, counted row-major over `spacing`, writes pixel first + q * spacing + f if the output has one.
    The weights hold zeros where one phase lacks a tap that another has.
    """
    return _phase(task, _merged_axes(task))


def merged_taps(task: Task[ConvTranspose]) -> dict[Shape, list[tuple[int, int]]]:
    """For each input cell that position 0 of the merged phase reads: the phases that do, with their taps."""
    axes, kernel = _merged_axes(task), task.op.window.kernel
    found = defaultdict(list)
    for terms in product(*(axis.terms(length) for axis, length in zip(axes, kernel, strict=True))):
        cell, phase, tap = zip(*terms, strict=True)
        numbers = np.ravel_multi_index(phase, task.op.window.stride), np.ravel_multi_index(tap, kernel)
        found[cell].append((int(numbers[0]), int(numbers[1])))
    return dict(found)


def phase_tasks(task: Task[Conv | ConvTranspose]) -> list[Task[Conv]]:
    """Each phase as a layer of its own, which writes its pixels of the output. Every one must have a tap."""
    op, whole = task.op, cast(Task[Conv], task)
    if isinstance(op, Conv):
        return [whole]

    def alone(phase: Phase) -> Task[Conv]:
        weight = phase.weight.transpose(0, 1, 3, 2).reshape(op.out_channels, -1, *phase.window.kernel)
        loads = {load: replace(load, tensor=phase.view(load.tensor)) for load in task.loads}
        return replace(
            whole,
            op=op.as_conv(phase.window, weight),
            output=phase.view(task.output),
            epilogue=task.epilogue.substitute(loads),
        )

    return list(map(alone, phases_of(task)))


def cannot_part(task: Task[Conv | ConvTranspose]) -> str | None:
    """What keeps `phase_tasks` from it."""
    phases = phases_of(task) if isinstance(task.op, ConvTranspose) else []
    if not all(phase.window.taps and min(map(least, phase.positions)) > 0 for phase in phases):
        return "one of its phases has no tap, or may have no pixel"
    return None


def _merged_axes(task: Task[Any]) -> tuple["_Axis", ...]:
    axes = []
    for axis, (stride, crop) in enumerate(zip(task.op.window.stride, task.op.window.before, strict=True)):
        # Counted from the uncropped output, all phases start on one input cell, but need one more position.
        options = (_axis(task, axis, range(first, first + stride)) for first in (0, -(crop % stride)))
        axes.append(min(options, key=lambda option: option.kernel * typical(option.positions)))
    return tuple(axes)


@dataclass(frozen=True)
class _Axis:
    """Adjacent phases of one axis under one window."""

    taps: tuple[int, ...]  # [phase][cell of the window]: the filter's tap, or one past its last for a zero
    kernel: int
    dilation: int
    padding: tuple[int, int]
    positions: int
    firsts: range

    def terms(self, length: int) -> list[tuple[int, int, int]]:
        """The input cell, the phase and the tap of each product, for a filter of that length."""
        places = product(range(len(self.firsts)), range(self.kernel))
        return [
            (cell * self.dilation - self.padding[0], phase, tap)
            for (phase, cell), tap in zip(places, self.taps, strict=True)
            if tap < length
        ]


def _axis(task: Task[Conv | ConvTranspose], axis: int, firsts: range) -> _Axis:
    window = task.op.window
    length, stride = window.kernel[axis], window.stride[axis]
    tap_at = {}  # by the phase and the input cell that it reads at position 0
    for tap in range(length):
        cell, phase = divmod(tap * window.dilation[axis] - window.before[axis] - firsts.start, stride)
        if phase < len(firsts):
            tap_at[phase, -cell] = tap
    read = sorted({cell for _, cell in tap_at})
    dilation = gcd(*(cell - read[0] for cell in read)) or 1
    cells = range(read[0], read[-1] + 1, dilation) if read else range(0)
    size, positions = task.input.sizes[axis], ceil_div(task.output.sizes[axis] - firsts.start, stride)
    if extent(positions - size) == 0:
        positions = size  # open sizes compare equal only under one name
    after = extent(positions + cells.stop - 1 - size)
    taps = tuple(tap_at.get((phase, cell), length) for phase in range(len(firsts)) for cell in cells)
    return _Axis(taps, len(cells), dilation, (-cells.start, after), positions, firsts)


def _phase(task: Task[Conv | ConvTranspose], axes: tuple[_Axis, ...]) -> Phase:
    op, rank = task.op, len(axes)
    inputs, outputs = op.in_channels // op.groups, op.out_channels // op.groups
    window = Window(
        tuple(axis.kernel for axis in axes),
        (1,) * rank,
        tuple(axis.dilation for axis in axes),
        tuple(axis.padding for axis in axes),
    )
    weight = op.weight
    for index, axis in enumerate(axes, 2):
        weight = weight.pad(index, 0, int(weight.shape[index] in axis.taps)).take(axis.taps, index)
    phases_and_taps = (size for axis in axes for size in (len(axis.firsts), axis.kernel))
    weight = weight.reshape(op.groups, inputs, outputs, *phases_and_taps)
    weight = weight.transpose(0, *range(3, 3 + 2 * rank, 2), 2, *range(4, 3 + 2 * rank, 2), 1)
    columns = outputs * prod(len(axis.firsts) for axis in axes)
    return Phase(
        window,
        weight.reshape(op.groups, columns, window.taps, inputs),
        tuple(axis.positions for axis in axes),
        tuple(axis.firsts.start for axis in axes),
        op.window.stride,
    )
