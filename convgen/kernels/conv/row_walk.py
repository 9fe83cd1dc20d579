"""How blocks walk down the rows of a 2D depthwise layer: the geometry, its cost, and the search over both.

The `depthwise` and `separable` families share it, as their kernels share templates/kernels/conv/row_walk.j2.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, gcd, hypot, sqrt

from convgen.ir.conv import Conv
from convgen.ir.shapes import ceil_div, round_up
from convgen.kernels.core import cost
from convgen.kernels.core.family import NOT_DEPTHWISE, Schedule
from convgen.kernels.core.sizes import WARP, even_share
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid
from convgen.program.records import Packed
from convgen.program.target import KB

MOST_THREADS = 512
MOST_REGISTERS = 248
LONGEST_STRIDE = 4
# What an SM must have on order to keep memory busy: its share of the bandwidth times a loaded round trip.
BYTES_IN_FLIGHT = 40 * KB
MOST_STAGES = 8
INSTRUCTIONS_PER_US = 1800  # of one scheduler
OFFERED = 12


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
        """At the spec's batch."""
        return self.layer.batch * self.y_tiles * self.x_tiles * self.channel_tiles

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
        return op.padding_mode == "zeros" and sum(op.window.padding[0]) > 2 * op.window.stride[0]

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
        return round_up(s.channels * (held + 1) + 2 * self.copies + 30, 8)

    @cached_property
    def blocks_per_sm(self) -> int:
        """0 if a block does not fit the target."""
        target = self.layer.target
        if self.shared_bytes > target.shared_bytes or self.registers > MOST_REGISTERS:
            return 0
        # Each of an SM's schedulers has a register file of its own, for whole warps.
        warps = cost.REGISTERS // (cost.SCHEDULERS * WARP * self.registers) * cost.SCHEDULERS
        return min(cost.occupancy(target, self.threads, self.shared_bytes, 1), warps * WARP // self.threads)

    @property
    def weights(self) -> Packed:
        """As [tap][channel], in whole tiles."""
        op = self.layer.op
        by_tap = op.weight.reshape(op.groups, op.window.taps).transpose(1, 0)
        return Packed(by_tap.pad_to_multiple(1, self.channels), self.layer.dtype)

    def step_instructions(self) -> float:
        """That one thread issues in one step."""
        s, window = self.schedule, self.layer.op.window
        reading = self._span(s.columns) * (1 + s.channels * (self.layer.dtype.bytes == 2)) + 5 * self.copies
        return s.columns * (s.channels * (window.taps + 3) + 3) + window.stride[0] * reading + 30

    def setup_bytes(self) -> int:
        """The weights that each block reads."""
        return self.channels * self.layer.op.window.taps * self.layer.dtype.bytes

    @property
    def least_us(self) -> float:
        return cost.memory_us(self.layer)

    @cached_property
    def estimate_us(self) -> float:
        s, layer, target = self.schedule, self.layer, self.layer.target
        share = self.blocks / target.sm_count
        blocks = ceil(share)  # on the busiest SM
        full_waves, last_wave = divmod(blocks, self.blocks_per_sm)
        waves = full_waves + (last_wave > 0)
        steps = s.rows + self.open_rows - 1
        if self.skips_padding:
            steps = min(steps, ceil_div(layer.input.sizes[0], layer.op.window.stride[0]))

        def turns(together: int) -> float:
            """The warps on the busiest scheduler, and the stalls that they cannot fill for each other."""
            warps = ceil_div(together * self.threads, WARP * cost.SCHEDULERS)
            return warps * (1.1 if together == 1 else 1) + 0.4 * (together > 0)

        issuing = (full_waves * turns(self.blocks_per_sm) + turns(last_wave)) * self._warp_us(steps)
        fetching = blocks * (steps * self.stage_bytes + self.setup_bytes()) / cost.L2_BYTES_PER_US
        waiting = waves * cost.ROUND_TRIP_US * (2 + steps / (s.stages - 1))
        # Memory is slower in short runs, and when some SMs have no work left.
        scattered = 1 + 16 / (self.channels * layer.dtype.bytes) if self.channel_tiles > 1 else 1
        memory = self.least_us * scattered * sqrt(blocks / share)
        # What a neighbour reads too may have left L2 by then, so it is not counted as hidden.
        own = min(self.columns * layer.op.window.stride[1] / self._span(self.columns) * s.rows / steps, 1)
        return cost.LAUNCH_US + hypot(issuing, fetching * own, waiting, memory) + fetching * (1 - own)

    def variants(self) -> Iterator["DepthwiseTile"]:
        """This tile with enough stages, and with heights that make from half a wave of blocks to four."""
        deepest = self._deepened()
        height = ceil_div(self.layer.output.sizes[0], self.layer.op.window.dilation[0])
        uncut = self._with(rows=height).blocks
        wave = self.layer.target.sm_count * deepest.blocks_per_sm
        for rows in sorted(
            {ceil_div(height, max(halves * wave // (2 * uncut), 1)) for halves in (1, 2, 4, 8)}
        ):
            yield deepest._with(rows=rows)

    def _warp_us(self, steps: int) -> float:
        """Three units bound a warp: its scheduler, its multipliers, and the one that serves all accesses."""
        s, window, target = self.schedule, self.layer.op.window, self.layer.target
        instructions = steps * self.step_instructions() + window.taps * (s.channels + 1) + 100
        products = steps * s.channels * s.columns * window.taps
        products_per_us = target.float32_tflops / 2 * 1e6 / (target.sm_count * cost.SCHEDULERS * WARP)
        accesses = steps * (window.stride[0] * self._span(s.columns) + 2 * s.columns)
        # Some cards take two turns for a product. Other instructions fill about half of the second ones.
        second_turns = products * max(INSTRUCTIONS_PER_US / products_per_us - 1, 0)
        return hypot(instructions + second_turns / 2, 2 * cost.SCHEDULERS * accesses) / INSTRUCTIONS_PER_US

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
    width = ceil_div(layer.output.sizes[1], layer.op.window.dilation[1])
    for channels, columns, total in product((4, 2, 1), (1, 2, 4, 7), sorted(tile_channels)):
        if channels > widest or columns > width:
            continue
        lanes, across = total // channels, ceil_div(width, columns)
        most = {threads // lanes for threads in (64, 128, 256, MOST_THREADS)} - {0}
        for groups in sorted({even_share(across, limit) for limit in most}):
            yield DepthwiseSchedule(channels, columns, lanes, groups, rows=1, stages=2)


def fastest(layouts: Iterable[DepthwiseTile]) -> list[DepthwiseTile]:
    tiles = (tile for layout in layouts if layout.blocks_per_sm for tile in layout.variants())
    return sorted(tiles, key=lambda tile: tile.estimate_us)[:OFFERED]


def cannot_walk(op: Conv) -> str | None:
    if not op.depthwise:
        return NOT_DEPTHWISE
    if op.window.rank != 2:
        return "it is not 2D"
    if max(op.window.stride) > LONGEST_STRIDE:
        return f"its stride is above {LONGEST_STRIDE}"
    return None
