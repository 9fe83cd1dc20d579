"""How blocks walk down the rows of a 2D depthwise layer: the geometry, its work, and the ways to cut it.

Its kernel's side is templates/kernels/conv/row_walk.j2.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import gcd, inf
from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, least, round_up
from convgen.kernels.core import cost
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import NOT_DEPTHWISE, Schedule
from convgen.kernels.core.sizes import WARP, even_share
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import finishing, memory_bytes, ring_trips
from convgen.kernels.core.zero_points import depthwise_filters, filter_dtype
from convgen.program.records import Packed
from convgen.program.target import KB, REGISTERS, SCHEDULERS

MOST_THREADS = 512
MOST_REGISTERS = 248
LONGEST_STRIDE = 4
# What an SM must have on order to keep memory busy: its share of the bandwidth times a loaded round trip.
BYTES_IN_FLIGHT = 40 * KB
MOST_STAGES = 8
WIDENING = {1: 3.5, 2: 1, 4: 0}  # instructions to make a float of a cell of so many bytes


@dataclass(frozen=True)
class DepthwiseSchedule(Schedule):
    channels: int  # of one thread
    columns: int  # of one thread
    lanes: int  # a block's threads along the channels
    groups: int  # and along the columns
    rows: int  # that a block walks down
    stages: int  # steps' worth of input in shared memory


@dataclass(frozen=True)
class DepthwiseTile:
    """The channels, columns and rows that one block takes. It walks down them, and a step ends one row."""

    layer: Task[Conv]
    schedule: DepthwiseSchedule

    @cached_property
    def channels(self) -> int:
        return self.schedule.lanes * self.schedule.channels

    @cached_property
    def columns(self) -> int:
        return self.schedule.groups * self.schedule.columns

    @cached_property
    def channel_tiles(self) -> int:
        return ceil_div(self.layer.input.channels, self.channels)

    @property
    def y_tiles(self) -> int:
        return self._pieces(0, self.schedule.rows)

    @property
    def x_tiles(self) -> int:
        return self._pieces(1, self.columns)

    @property
    def grid(self) -> TileGrid:
        return TileGrid(
            channel_tile=self.channel_tiles,
            x_tile=self.x_tiles,
            y_tile=self.y_tiles,
            sample=self.layer.samples,
        )

    @property
    def blocks(self) -> int:
        """At the spec's batch and its typical sizes."""
        return self.layer.batch * typical(self.y_tiles) * typical(self.x_tiles) * self.channel_tiles

    @cached_property
    def threads(self) -> int:
        return round_up(self.schedule.lanes * self.schedule.groups, WARP)

    @property
    def has_spare_threads(self) -> bool:
        return self.schedule.lanes * self.schedule.groups < self.threads

    @property
    def overhangs(self) -> bool:
        """Whether the last tile passes the last channel."""
        return self.layer.input.channels % self.channels > 0

    @property
    def skips_padding(self) -> bool:
        """Under a tall filter, the steps that read only zeros are worth a loop of their own."""
        op = self.layer.op
        return op.padding_mode == "zeros" and least(sum(op.window.padding[0])) > 2 * op.window.stride[0]

    @cached_property
    def open_rows(self) -> int:
        """The output rows that one input row adds to."""
        return ceil_div(self.layer.op.window.kernel[0], self.layer.op.window.stride[0])

    @cached_property
    def piece(self) -> int:
        """The channels that one copy moves."""
        return gcd(self.layer.input.width, self.channels)

    @property
    def copies_async(self) -> bool:
        return self.layer.copies_async(self.piece)

    @cached_property
    def row_bytes(self) -> int:
        """Of one input row in shared memory."""
        planes = self.schedule.columns * self.layer.op.window.stride[1]
        return round_up(self._span(self.columns), planes) * self.channels * self.layer.dtype.bytes

    @property
    def stage_bytes(self) -> int:
        return self.layer.op.window.stride[0] * self.row_bytes

    @property
    def ring_bytes(self) -> int:
        return round_up(self.schedule.stages * self.stage_bytes, 16)

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes

    @property
    def copies(self) -> int:
        """That each thread makes for one row."""
        return ceil_div(self.row_bytes, self.piece * self.layer.dtype.bytes * self.threads)

    @cached_property
    def registers(self) -> int:
        """Somewhat more than ptxas needs, so that the launch bounds never force a spill."""
        s, layer = self.schedule, self.layer
        held = layer.op.window.taps + self.open_rows * s.columns + len(layer.operands)
        zero_points = self._span(s.columns) * bool(layer.op.input_zero_point)
        return round_up(s.channels * (held + 1) + 2 * self.copies + zero_points + 30, 8)

    @cached_property
    def blocks_per_sm(self) -> int:
        """0 if a block does not fit the target."""
        target = self.layer.target
        if self.shared_bytes > target.shared_bytes or self.registers > MOST_REGISTERS:
            return 0
        # Each of an SM's schedulers has a register file of its own, for whole warps.
        warps = REGISTERS // (SCHEDULERS * WARP * self.registers) * SCHEDULERS
        return min(cost.occupancy(target, self.threads, self.shared_bytes, 1), warps * WARP // self.threads)

    @property
    def weights(self) -> Packed:
        """As [tap][channel], in whole tiles."""
        filters, dtype = depthwise_filters(self.layer)
        return Packed(filters.transpose(1, 0).pad_to_multiple(1, self.channels), dtype)

    def step_instructions(self) -> float:
        """That one thread issues in one step."""
        s, window = self.schedule, self.layer.op.window
        reading = (
            self._span(s.columns) * (1 + s.channels * WIDENING[self.layer.dtype.bytes]) + 5 * self.copies
        )
        return s.columns * (s.channels * window.taps + 3) + window.stride[0] * reading + 30

    def work(self, whole: Task[Any], beside: Usage) -> Work:
        """Of a kernel for `whole`, which may do more `beside` the walk."""
        s, layer, window = self.schedule, self.layer, self.layer.op.window
        tiles, warps, steps = self.blocks, self.threads // WARP, s.rows + self.open_rows - 1
        if self.skips_padding:
            steps = min(steps, ceil_div(layer.input.sizes[0], window.stride[0]))
        accesses = window.stride[0] * (self._span(s.columns) + self.copies) + s.columns
        loop = Usage(
            float32_flops=2 * steps * self.threads * s.channels * s.columns * window.taps,
            instructions=warps * steps * self.step_instructions(),
            shared_bytes=warps * steps * accesses * WARP * max(s.channels * layer.dtype.bytes, 4),
            l2_bytes=self._input_bytes / tiles,
            round_trips=ring_trips(steps, s.stages, self.stage_bytes),
        )
        start = Usage(
            instructions=warps * (window.taps * (s.channels + 1) + 100),
            l2_bytes=self.channels * window.taps * filter_dtype(layer).bytes,
            round_trips=2,
        )
        last = whole.later[-1] if whole.later else whole
        stretches = (start, loop.beside(finishing(last, tiles, s.rows * self.columns, self.channels), beside))
        run = self.channels * layer.dtype.bytes if self.channel_tiles > 1 else inf
        return Work(tiles, warps, self.blocks_per_sm, memory_bytes(whole), stretches, run_bytes=run)

    @property
    def _input_bytes(self) -> int:
        """That all the blocks read. A dilated layer's tiles interleave, and so make up a larger one."""
        layer, (down, across) = self.layer, self.layer.op.window.dilation
        tile = (self.schedule.rows * down, self.columns * across)
        cells = cells_under(layer.op.window, layer.input.sizes, layer.output.sizes, tile)
        return layer.batch * cells * layer.input.channels * layer.dtype.bytes

    def variants(self) -> Iterator[DepthwiseSchedule]:
        """This tile with enough stages, and with heights that make from half a wave of blocks to four."""
        deepest = self._deepened()
        height = ceil_div(typical(self.layer.output.sizes[0]), self.layer.op.window.dilation[0])
        uncut = self._with(rows=height).blocks
        wave = self.layer.target.sm_count * deepest.blocks_per_sm
        for rows in sorted(
            {ceil_div(height, max(halves * wave // (2 * uncut), 1)) for halves in (1, 2, 4, 8)}
        ):
            yield replace(deepest.schedule, rows=rows)

    def _deepened(self) -> "DepthwiseTile":
        """A third stage is worth fewer blocks on an SM. Further ones are not."""
        tile = self._with(stages=3)
        if not (self.copies_async and tile.blocks_per_sm):
            return self
        wanted = min(2 + ceil_div(BYTES_IN_FLIGHT, self.stage_bytes * tile.blocks_per_sm), MOST_STAGES)
        deeper = (self._with(stages=stages) for stages in range(wanted, 3, -1))
        return next((each for each in deeper if each.blocks_per_sm == tile.blocks_per_sm), tile)

    def _with(self, **changes: int) -> "DepthwiseTile":
        return replace(self, schedule=replace(self.schedule, **changes))

    def _span(self, columns: int) -> int:
        """The input columns under this many output columns."""
        window = self.layer.op.window
        return (columns - 1) * window.stride[1] + window.kernel[1]

    def _pieces(self, axis: int, size: int) -> int:
        """Under a dilation, every so-manyth output forms a layer of its own, and is cut up on its own."""
        dilation = self.layer.op.window.dilation[axis]
        return ceil_div(self.layer.output.sizes[axis], size * dilation) * dilation


def thread_layouts(layer: Task[Conv], tile_channels: set[int], widest: int) -> Iterator[DepthwiseSchedule]:
    """The ways to lay a block's threads over so many channels, each with the least shared memory."""
    width = ceil_div(typical(layer.output.sizes[1]), layer.op.window.dilation[1])
    for channels, columns, total in product((4, 2, 1), (1, 2, 4, 7), sorted(tile_channels)):
        if channels > widest or columns > width:
            continue
        lanes, across = total // channels, ceil_div(width, columns)
        most = {threads // lanes for threads in (64, 128, 256, MOST_THREADS)} - {0}
        for groups in sorted({even_share(across, limit) for limit in most}):
            yield DepthwiseSchedule(channels, columns, lanes, groups, rows=1, stages=2)


def schedules_of(layouts: Iterable[DepthwiseTile]) -> list[DepthwiseSchedule]:
    return [schedule for layout in layouts if layout.blocks_per_sm for schedule in layout.variants()]


def cannot_walk(op: Conv) -> str | None:
    if not op.depthwise:
        return NOT_DEPTHWISE
    if op.window.rank != 2:
        return "it is not 2D"
    if max(op.window.stride) > LONGEST_STRIDE:
        return f"its stride is above {LONGEST_STRIDE}"
    return None
