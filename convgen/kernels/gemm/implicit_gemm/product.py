"""A convolution seen as a matrix product, before any tile is chosen.

A row is one position of the window, and holds the input under it: tap after tap, channel after channel.
That is the *depth*. A column is one output channel's filter.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from typing import Any

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.pooling import Pool
from convgen.ir.shapes import Shape, ceil_div, larger, least, most, round_up
from convgen.ir.size import Size
from convgen.kernels.core.cost import on_tensor_cores
from convgen.kernels.core.phases import Phase, cells_gathered, merged_phase, phases_of
from convgen.kernels.core.statistics import producer_of
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.work import instructions_of, per_task
from convgen.kernels.core.zero_points import ZeroPoints
from convgen.kernels.gemm.shortcut import joined

ConvTask = Task[Conv | ConvTranspose]

# With fewer output channels than the narrowest tile has columns, a merged phase's zeros cost nothing.
FEW_COLUMNS = 16
MASK_BITS = 32


@dataclass(frozen=True)
class Axis:
    """One spatial axis of the window. A tuple has an entry for each phase."""

    name: str
    size: int  # of the source
    pitch: Size  # elements from one cell of the source to the next
    stride: int
    dilation: int
    taps: Shape
    corners: Shape
    firsts: Shape
    positions: int
    spacing: int
    outputs: int

    @property
    def overhangs(self) -> bool:
        """Whether a tap lies outside the source, at any call."""
        last = (self.positions - 1) * self.stride
        windows = zip(self.corners, self.taps, strict=True)
        return any(
            least(corner) < 0 or most(corner + last + (taps - 1) * self.dilation - self.size) >= 0
            for corner, taps in windows
        )


@dataclass(frozen=True)
class GemmProblem:
    task: ConvTask
    source: Tensor  # what the windows slide over; the groups share its channels evenly
    phases: tuple[Phase, ...]

    @cached_property
    def sources(self) -> tuple["GemmProblem", ...]:
        """This product, and that of any convolution whose result is added to it."""
        added = (stage for stage in producer_of(self.task).later if isinstance(stage.op, Conv))
        return self, *(GemmProblem(stage, stage.input, tuple(phases_of(stage))) for stage in added)

    @cached_property
    def ending(self) -> ConvTask:
        """The stage whose epilogue takes the sums."""
        ending = joined(producer_of(self.task)) if len(self.sources) > 1 else self.task.stages[0]
        assert ending
        return ending

    @property
    def carries(self) -> bool:
        """Whether the first convolution's results wait in registers, rather than start the second's sums."""
        return len(self.sources) > 1 and self.task.in_eight_bits

    @cached_property
    def zero_points(self) -> ZeroPoints:
        return ZeroPoints(self.task.stages[0])

    @cached_property
    def totals_inputs(self) -> bool:
        """Whether it sums each row's inputs too, for the weights' zero points."""
        return any(source.task.op.weight_zero_point for source in self.sources)

    @cached_property
    def pool(self) -> Task[Any] | None:
        return next((stage for stage in producer_of(self.task).later if isinstance(stage.op, Pool)), None)

    @property
    def pool_taps(self) -> int:
        return self.pool.op.window.taps if self.pool else 1

    @cached_property
    def pool_windows(self) -> Shape:
        """On each axis. Results that are stored may end in a part of one."""
        assert self.pool
        covering = tuple(map(ceil_div, self.sizes, self.pool.op.window.kernel))
        return covering if self.task.stored else self.pool.output.sizes

    @cached_property
    def prologue_instructions(self) -> float:
        """For each cell of the left matrix: to move and convert it both ways, and the expression."""
        prologue = self.task.prologue
        return 2 + instructions_of(prologue.expr) + len(prologue.loads) / 4 if prologue else 0

    @cached_property
    def sizes(self) -> Shape:
        """Positions on each axis. All phases take the same, and drop those that have no output pixel."""
        return tuple(larger(*each) for each in zip(*(phase.positions for phase in self.phases), strict=True))

    @property
    def positions(self) -> int:
        """Rows in one sample."""
        return prod(self.pool_windows) * self.pool_taps if self.pool else prod(self.sizes)

    @property
    def groups(self) -> int:
        return self.task.op.groups

    @property
    def inputs(self) -> int:
        return self.phases[0].weight.shape[3]

    @property
    def outputs(self) -> int:
        return self.task.op.out_channels // self.groups

    @property
    def columns(self) -> int:
        return self.phases[0].columns

    @property
    def merged(self) -> bool:
        return self.columns > self.outputs

    @property
    def packs_zeros(self) -> bool:
        """Whether real input meets zeros that stand for the taps that a merged phase lacks."""
        return self.phases[0].weight.size > self.task.op.weight.size

    @property
    def padding_mode(self) -> str:
        return self.task.op.padding_mode if isinstance(self.task.op, Conv) else "zeros"

    @cached_property
    def on_tensor_cores(self) -> bool:
        return on_tensor_cores(self.task)

    @cached_property
    def copies_async(self) -> bool:
        return self.task.copies_async(self._alignment)

    @cached_property
    def piece(self) -> int:
        """The channels that one copy moves. Only cp.async can stop short of a whole piece."""
        return self._alignment if self.copies_async else gcd(self._alignment, self.inputs)

    @property
    def channels(self) -> int:
        """The depth of one tap."""
        return round_up(self.inputs, self.piece)

    @cached_property
    def depths(self) -> Shape:
        return tuple(phase.window.taps * self.channels for phase in self.phases)

    @cached_property
    def gathered_bytes(self) -> int:
        """Of the left matrix, without its zeros."""
        return cells_gathered(self.source, self.phases) * self.source.dtype.bytes

    @cached_property
    def run(self) -> int:
        """The most adjacent output channels that a thread should store at once."""
        output = self.ending.output
        return gcd(self.outputs, output.alignment if output.alignment > 1 else output.dtype.lanes)

    @cached_property
    def pointwise(self) -> bool:
        """Whether the rows are just the source's pixels."""
        window = self.phases[0].window
        plain = window.taps == prod(window.stride) == 1 and not any(window.before)
        return plain and len(self.phases) == 1 and self.sizes == self.source.sizes

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        names = "zyx"[-len(self.sizes) :]
        return tuple(self._axis(index, name) for index, name in enumerate(names))

    @cached_property
    def padded_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.overhangs)

    @cached_property
    def masked(self) -> bool:
        """Whether one word can say, for each tap of each padded axis, if it falls on zeros."""
        bits = sum(max(axis.taps) for axis in self.padded_axes)
        return 0 < bits <= MASK_BITS and self.padding_mode == "zeros"

    @property
    def _alignment(self) -> int:
        source = self.source
        return source.alignment if self.groups == 1 else gcd(source.alignment, source.channels // self.groups)

    def _axis(self, index: int, name: str) -> Axis:
        windows = [phase.window for phase in self.phases]
        axis = Axis(
            name,
            size=self.source.sizes[index],
            pitch=self.source.stride(self.source.strides[2 + index]),
            stride=windows[0].stride[index],
            dilation=max(window.dilation[index] for window in windows),
            taps=tuple(window.kernel[index] for window in windows),
            corners=tuple(phase.corner[index] for phase in self.phases),
            firsts=tuple(phase.first[index] for phase in self.phases),
            positions=self.sizes[index],
            spacing=self.phases[0].spacing[index],
            outputs=self.task.output.sizes[index],
        )
        # A phase with no taps reads nothing, so it may borrow the first one's window.
        live = [i if window.taps else 0 for i, window in enumerate(windows)]
        taps, corners = (
            (axis.taps[i] if windows[i].taps else 1 for i in live),
            (axis.corners[i] for i in live),
        )
        return replace(axis, taps=tuple(taps), corners=tuple(corners))


@per_task
def products_of(task: ConvTask) -> list[GemmProblem]:
    """The ways to see a task. Phases are merged only where that multiplies no more than it must."""
    apart = GemmProblem(task, task.input, tuple(phases_of(task)))
    if task.open_sizes:
        merges = [product.merged for product in products_of(task.typical)]
        return [GemmProblem(task, task.input, (merged_phase(task),)) if each else apart for each in merges]
    if len(apart.phases) == 1:
        return [apart]
    merged = GemmProblem(task, task.input, (merged_phase(task),))
    if not merged.packs_zeros:
        return [merged] if merged.positions == apart.positions else [merged, apart]
    takes_zeros = not task.in_eight_bits or (task.dtype.is_integer and not apart.totals_inputs)
    return [merged, apart] if apart.columns < FEW_COLUMNS and takes_zeros else [apart]
