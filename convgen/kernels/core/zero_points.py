"""What zero points add to a sum of stored whole numbers. See docs/kernels/eight_bits.md.

Tensor cores sum x * w, with zeros for padding. The sum of (x - zx)(w - zw) over the taps that meet the input
is that, less zw times the sum of x, less zx times the sum of those taps' w - zw. The last term is known when
weights are packed, for each way in which a window can overhang the input: each *kind* of pixel.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div, least, most
from convgen.ir.weight import Weight
from convgen.kernels.core.cost import on_tensor_cores
from convgen.kernels.core.task import Task
from convgen.program.records import Packed

MOST_KINDS = 4096


@dataclass(frozen=True)
class Border:
    """One axis. Output o is at position o // phases, whose window starts at position * stride + corner."""

    size: int  # of the input
    outputs: int
    corner: int
    stride: int
    step: int  # from one cell of the window to the next
    cells_of_taps: tuple[tuple[int | None, ...], ...]  # [phase][tap]; None where the phase lacks the tap
    pads_with_zeros: bool = True

    @property
    def phases(self) -> int:
        return len(self.cells_of_taps)

    @cached_property
    def cells(self) -> int:
        return 1 + max(cell or 0 for cells in self.cells_of_taps for cell in cells)

    @property
    def reach(self) -> int:
        return (self.cells - 1) * self.step + 1

    @cached_property
    def before(self) -> int:
        """The most cells of a window that lie before the input, at any call."""
        return self._overhang(-self.corner)

    @cached_property
    def after(self) -> int:
        last = (ceil_div(self.outputs, self.phases) - 1) * self.stride + self.corner
        return self._overhang(last + self.reach - self.size)

    @property
    def overhangs_both_ends(self) -> bool:
        """Whether one window may."""
        return bool(self.before and self.after) and least(self.size) < self.reach - 1

    @cached_property
    def overhangs(self) -> list[tuple[int, int]]:
        """Before and after, in the order in which macros/zero_points.j2 numbers them."""
        if self.overhangs_both_ends:
            return [(b, a) for b in range(self.before + 1) for a in range(self.after + 1)]
        return [(max(net, 0), max(-net, 0)) for net in range(-self.after, self.before + 1)]

    @property
    def kinds(self) -> int:
        return self.phases * len(self.overhangs)

    def summed(self, weight: Weight, axis: int) -> Weight:
        """With kinds for taps on this axis: for each, the sum over the taps that meet the input."""
        none = weight.shape[axis]
        taps = [
            tap if cell is not None and before <= cell < self.cells - after else none
            for cells in self.cells_of_taps
            for before, after in self.overhangs
            for tap, cell in enumerate(cells)
        ]
        shape = (*weight.shape[:axis], self.kinds, none, *weight.shape[axis + 1 :])
        return weight.pad(axis, 0, 1).take(taps, axis).reshape(*shape).sum(axis + 1)

    def _overhang(self, length: int) -> int:
        return ceil(min(max(most(length) / self.step, 0), self.cells)) if self.pads_with_zeros else 0


@dataclass(frozen=True)
class ZeroPoints:
    task: Task[Conv | ConvTranspose]  # of one stage

    @property
    def are_whole(self) -> bool:
        """Whether its sums are."""
        return self.task.dtype.is_integer

    @cached_property
    def borders(self) -> tuple[Border, ...]:
        return tuple(map(self._border, range(self.task.op.window.rank)))

    @property
    def kinds(self) -> int:
        return prod(border.kinds for border in self.borders) if self.task.op.input_zero_point else 1

    @property
    def reads(self) -> dict[str, Packed]:
        op, prefix, reads = self.task.op, self.task.prefix, {}
        if op.input_zero_point:
            reads[f"{prefix}corrections"] = Packed(self._corrections(op.input_zero_point), DType.INT32)
        if op.weight_zero_point:
            reads[f"{prefix}weight_zero_points"] = Packed(op.weight_zero_point, DType.INT32)
        return reads

    def _corrections(self, zero_point: Weight) -> Weight:
        """[kind of pixel][output channel]"""
        op, kernel = self.task.op, self.task.op.window.kernel
        inputs = op.in_channels // op.groups
        if isinstance(op, Conv):
            by_tap = op.weight.sum(1)
        else:
            by_tap = op.weight.reshape(op.groups, inputs, -1).sum(1).reshape(op.out_channels, *kernel)
        if op.weight_zero_point:
            by_tap -= op.weight_zero_point.reshape(-1, *[1] * len(kernel)) * Weight.full((1,), inputs)
        for axis, border in enumerate(self.borders, 1):
            by_tap = border.summed(by_tap, axis)
        return by_tap.reshape(op.out_channels, -1).transpose(1, 0) * (zero_point * Weight.full((1,), -1))

    def _border(self, axis: int) -> Border:
        op, window = self.task.op, self.task.op.window
        size, outputs, taps = self.task.input.sizes[axis], self.task.output.sizes[axis], window.kernel[axis]
        before, stride, dilation = window.before[axis], window.stride[axis], window.dilation[axis]
        if isinstance(op, Conv):
            cells = (tuple(range(taps)),)
            return Border(size, outputs, -before, stride, dilation, cells, op.padding_mode == "zeros")
        reads = [[divmod(f + before - tap * dilation, stride) for tap in range(taps)] for f in range(stride)]
        corner = min(cell for phase in reads for cell, between in phase if not between)
        by_phase = tuple(
            tuple(None if between else cell - corner for cell, between in each) for each in reads
        )
        return Border(size, outputs, corner, 1, 1, by_phase)


def depthwise_filters(task: Task[Conv]) -> tuple[Weight, DType]:
    """As [channel][tap], for multiply-adds in float32, which is exact for up to 258 products of bytes."""
    op = task.op
    filters = op.weight.reshape(op.groups, -1)
    if op.weight_zero_point:
        filters -= op.weight_zero_point.reshape(-1, 1)
    return filters, filter_dtype(task)


def filter_dtype(task: Task[Conv]) -> DType:
    return DType.FLOAT32 if task.op.in_eight_bits else task.dtype


def zero_points_of(task: Task[Conv | ConvTranspose], *operands: str) -> dict[str, Packed]:
    """For a kernel that takes them off each cell of the "input" or the "weight"."""
    recipes = {name: getattr(task.op, name) for name in (f"{operand}_zero_point" for operand in operands)}
    return {name: Packed(recipe, DType.INT32) for name, recipe in recipes.items() if recipe}


def cannot_multiply(task: Task[Conv | ConvTranspose], takes_weight_zero_points: bool = False) -> str | None:
    """For a family that sums eight-bit products on tensor cores, of one stage."""
    if not task.in_eight_bits:
        return None
    if not on_tensor_cores(task):
        return f"{task.target.name} has no tensor cores for {task.dtype}"
    if task.op.weight_zero_point and not takes_weight_zero_points:
        return "its weights have zero points"
    if ZeroPoints(task).kinds > MOST_KINDS:
        return f"its window meets the padding in over {MOST_KINDS} ways, and each needs its own correction"
    return None
