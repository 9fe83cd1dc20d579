"""What one block takes of a grouped layer, and how that lies on chip."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd, prod

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, ceil_div, larger, round_up, smaller
from convgen.ir.weight import Weight
from convgen.kernels.core.cost import occupancy
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.resident import MOST_WEIGHT_REGISTERS
from convgen.kernels.core.sizes import LINE, WARP, even_share, in_2d, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor

MOST_COLUMNS = 16  # the rows of one mma
MOST_SUM_REGISTERS = 64
OTHER_REGISTERS = 48


@dataclass(frozen=True)
class GroupedSchedule(Schedule):
    rows: int  # that one block walks down
    warps: int
    bundles: int  # for each warp
    stages: int
    fold: int = 1  # adjacent pixels in one row of a product
    abreast: int = 1  # samples side by side


@dataclass(frozen=True)
class Side:
    """How a block's channels of one column of the input, or of the output, lie in shared memory."""

    tensor: Tensor
    bundle: int  # channels
    bundles: int
    threads: int

    @property
    def slot(self) -> int:
        """A bundle's channels, of each pixel of a fold, padded to whole blocks of a product."""
        return round_up(self.bundle, 8)

    @property
    def chunks(self) -> int:
        return self.slot // self.tensor.dtype.lanes

    @property
    def bytes(self) -> int:
        return 16 * self.bundles * self.chunks

    @property
    def pitch(self) -> int:
        """An odd number of 16 bytes, so that one chunk of eight adjacent pixels covers all the banks."""
        return self.bytes | 16

    @property
    def piece(self) -> int:
        """The channels that one access moves."""
        return gcd(self.bundle, self.tensor.width)

    @property
    def pieces(self) -> int:
        return self.bundles * self.slot // self.piece

    @property
    def movers(self) -> int:
        """Threads for each column: so many that no pass through the banks meets two columns."""
        exact = self.bytes % LINE == 0 and self.threads % self.pieces == 0
        return self.pieces if exact else power_of_two_above(self.pieces)


@dataclass(frozen=True)
class GroupedTile:
    """What one block takes of a layer.

    Groups narrower than a block of the product join into *bundles*, with block-diagonal weights. The
    samples are stacked into one tall image, of which a block walks down some rows. A *column* is a row of
    the product: one pixel, or a *fold* of adjacent ones, whose bundles then have so many fewer channels.
    """

    task: Task[Conv]
    schedule: GroupedSchedule

    @cached_property
    def bundle_groups(self) -> int:
        return max(8 // self.schedule.fold // max(group_widths(self.task.op)), 1)

    @cached_property
    def inputs(self) -> Side:
        return self._side(self.task.input)

    @cached_property
    def outputs(self) -> Side:
        return self._side(self.task.output)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.task.op.groups, self.bundle_groups * self.inputs.bundles)

    @cached_property
    def x_tiles(self) -> int:
        return ceil_div(self.task.output.sizes[-1], self.pixels)

    @cached_property
    def columns(self) -> int:
        """Of each sample."""
        folds = ceil_div(typical(self.task.output.sizes[-1]), self.schedule.fold)
        return even_share(folds, MOST_COLUMNS // self.schedule.abreast)

    @property
    def pixels(self) -> int:
        return self.columns * self.schedule.fold

    @cached_property
    def taps(self) -> tuple[int, int]:
        """The rows and the columns that one column of the output reads."""
        (rows, pixels), fold = in_2d(self.task.op.window.kernel), self.schedule.fold
        return rows, ceil_div(pixels + fold - 1, fold)

    @property
    def tall_rows(self) -> int:
        """At the typical batch and sizes."""
        return ceil_div(self.task.batch, self.schedule.abreast) * typical(self.period)

    @property
    def stride(self) -> Shape:
        return in_2d(self.task.op.window.stride)

    @property
    def in_columns(self) -> int:
        return (self.columns - 1) * self.stride[1] + (self.taps[1] - 1) * self.task.op.window.dilation[-1] + 1

    @cached_property
    def live(self) -> int:
        """The output rows that are being summed at any time."""
        return ceil_div(in_2d(self.task.op.window.reach)[0], self.stride[0])

    @property
    def period(self) -> int:
        """Output rows of the tall image for each sample. Neighbours share the zeros between them."""
        op, height = self.task.op, in_2d(self.task.output.sizes)[0]
        apart = height + self.live - 1
        if op.padding_mode != "zeros" or op.window.rank == 1:
            return apart
        sharing = ceil_div(self.task.input.sizes[0] + larger(*op.window.padding[0]), self.stride[0])
        return smaller(apart, larger(height, sharing))

    @property
    def weight_registers(self) -> int:
        return self.schedule.bundles * prod(self.taps) * self.inputs.chunks * self.outputs.slot // 8

    @property
    def sum_registers(self) -> int:
        return self.schedule.bundles * self.live * self.outputs.slot // 2

    @property
    def stage_bytes(self) -> int:
        columns = self.schedule.abreast * round_up(self.in_columns, self.stride[1])
        return self.stride[0] * columns * self.inputs.pitch

    @property
    def shared_bytes(self) -> int:
        return self.schedule.stages * self.stage_bytes + 2 * MOST_COLUMNS * self.outputs.pitch

    @property
    def copies_async(self) -> bool:
        return self.task.copies_async(self.inputs.piece)

    @property
    def blocks_per_sm(self) -> int:
        # A second sample has addresses of its own, as has an operand beside a fold's bias.
        crowded = self.schedule.fold > 1 and len(self.task.operands) > 1
        addresses = 24 if crowded else 8 * (self.schedule.abreast - 1)
        registers = round_up(self.weight_registers + self.sum_registers + OTHER_REGISTERS + addresses, 8)
        return min(occupancy(self.task.target, WARP * self.schedule.warps, self.shared_bytes, registers), 8)

    @property
    def fits(self) -> bool:
        return (
            self.weight_registers <= MOST_WEIGHT_REGISTERS
            and self.sum_registers <= MOST_SUM_REGISTERS
            and self.shared_bytes <= self.task.target.shared_bytes
        )

    def matrices(self) -> Weight:
        """The weights as [warp, output channel, (bundle, tap along y), (tap along x, input channel)]."""
        op, groups, (ins, outs) = self.task.op, self.bundle_groups, group_widths(self.task.op)
        filters = op.weight.reshape(op.groups, -1).pad_to_multiple(0, groups * self.inputs.bundles)
        with_zeros = filters.reshape(-1, groups, filters.shape[1]).pad(1, 0, 1)
        blocks = with_zeros.take([a if a == b else groups for a, b in product(range(groups), repeat=2)], 1)
        filters = blocks.reshape(-1, groups, groups, outs, ins * op.window.taps).transpose(0, 1, 3, 2, 4)
        filters = filters.reshape(-1, self.schedule.bundles, groups * outs, groups * ins, op.window.taps)
        if self.schedule.fold > 1:
            filters = self._folded(filters)
        filters = filters.pad_to_multiple(2, 8).pad_to_multiple(3, 8).transpose(0, 2, 1, 4, 3)
        return filters.reshape(*filters.shape[:2], self.schedule.bundles * in_2d(op.window.kernel)[0], -1)

    def _folded(self, filters: Weight) -> Weight:
        """[warp, bundle, output, input, tap], with each side's channels repeated for each pixel of a fold."""
        warps, bundles, outs, ins, _ = filters.shape
        (rows, columns), pixels, fold = self.taps, self.task.op.window.kernel[-1], self.schedule.fold
        places = product(range(fold), range(fold), range(columns))
        taps = [column * fold + source - output for output, source, column in places]
        with_zero = filters.reshape(-1, pixels).pad(1, 0, 1)
        bands = with_zero.take([tap if 0 <= tap < pixels else pixels for tap in taps], 1)
        bands = bands.reshape(-1, outs, ins, rows, fold, fold, columns).transpose(0, 4, 1, 5, 2, 3, 6)
        return bands.reshape(warps, bundles, fold * outs, fold * ins, -1)

    def _side(self, tensor: Tensor) -> Side:
        bundle = tensor.channels // self.task.op.groups * self.bundle_groups
        return Side(tensor, bundle, self.schedule.warps * self.schedule.bundles, WARP * self.schedule.warps)


def group_widths(op: Conv) -> tuple[int, int]:
    return op.in_channels // op.groups, op.out_channels // op.groups
