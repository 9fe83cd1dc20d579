"""What one block takes of an inverted bottleneck, and how that lies on chip."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from convgen.ir.conv import Conv
from convgen.ir.shapes import ceil_div, round_up
from convgen.ir.weight import Weight
from convgen.kernels.core import fragments
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.fragments import SIDE, as_fragments, by_chunk_of_outputs
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.statistics import Statistics
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid
from convgen.program.records import Packed

RUN = 4  # the adjacent channels that one thread holds
OTHER_REGISTERS = 40


@dataclass(frozen=True)
class SeparableSchedule(Schedule):
    chunk: int  # hidden channels at a time
    columns: int  # of a tile; a thread filters one
    strips: int  # a block's threads down the tile
    rows: int  # of one thread
    stages: int  # chunks in the ring
    channel_tiles: int = 1  # blocks that share a tile's chunks, where no projection sums over them


class Layers(NamedTuple):
    expansion: Task[Conv] | None
    depthwise: Task[Conv]
    projection: Task[Conv] | None

    @property
    def hidden(self) -> list[Task[Conv]]:
        """Those that give hidden channels."""
        return [layer for layer in (self.expansion, self.depthwise) if layer]


class WarpGrid(NamedTuple):
    """Warps `down` and `across` a product, each with sums that are so many fragments `tall` and `wide`."""

    down: int
    across: int
    tall: int
    wide: int

    @property
    def columns(self) -> int:
        return self.across * self.wide * SIDE

    @property
    def sums(self) -> int:
        """Of one thread."""
        return 8 * self.tall * self.wide


@lru_cache(4096)
def warp_grid(warps: int, rows: int, columns: int, may_pad: bool) -> WarpGrid:
    """The one with the fewest products and loads for each warp."""
    grids = (
        WarpGrid(down, warps // down, ceil_div(rows, SIDE * down), ceil_div(columns, SIDE * warps // down))
        for down in range(warps, 0, -1)
        if warps % down == 0
    )
    fitting = (grid for grid in grids if may_pad or grid.columns == columns)
    return min(fitting, key=lambda grid: grid.tall * grid.wide + grid.tall + grid.wide)


@dataclass(frozen=True)
class SeparableTile:
    """Some rows and columns of one sample's output. The *patch* is the pixels under them, with the halo."""

    task: Task[Conv]
    layers: Layers
    schedule: SeparableSchedule

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.schedule.strips * self.schedule.rows, self.schedule.columns

    @cached_property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def patch(self) -> tuple[int, ...]:
        window = self.layers.depthwise.op.window
        axes = zip(self.shape, window.stride, window.reach, strict=True)
        return tuple((size - 1) * stride + reach for size, stride, reach in axes)

    @cached_property
    def patch_pixels(self) -> int:
        return self.patch[0] * self.patch[1]

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.layers.depthwise.op.groups, self.schedule.chunk)

    @property
    def steps(self) -> int:
        """The chunks of one block."""
        return self.chunks // self.schedule.channel_tiles

    @property
    def filterers(self) -> int:
        return self.schedule.chunk // RUN * self.schedule.columns * self.schedule.strips

    @cached_property
    def warps(self) -> int:
        return ceil_div(self.filterers, WARP)

    @cached_property
    def tiles(self) -> tuple[int, ...]:
        """Down and across one sample."""
        return tuple(map(ceil_div, self.layers.depthwise.output.sizes, self.shape))

    @cached_property
    def statistics(self) -> Statistics | None:
        return Statistics.of_tiles(self.task, prod(self.tiles))

    @property
    def grid(self) -> TileGrid:
        y_tiles, x_tiles = self.tiles
        return TileGrid(
            channel_tile=self.schedule.channel_tiles, x_tile=x_tiles, y_tile=y_tiles, sample=self.task.samples
        )

    @cached_property
    def expanding(self) -> WarpGrid:
        return warp_grid(self.warps, self.patch_pixels, self.schedule.chunk, may_pad=False)

    @cached_property
    def projecting(self) -> WarpGrid:
        assert self.layers.projection
        return warp_grid(self.warps, self.pixels, self.layers.projection.op.out_channels, may_pad=True)

    @cached_property
    def depth(self) -> int:
        """The input's channels in one patch: all that the expansion sums over, or else a chunk."""
        return round_up(self.task.op.in_channels, SIDE) if self.layers.expansion else self.schedule.chunk

    @property
    def piece(self) -> int:
        """The channels that one copy moves."""
        return gcd(self.task.input.width, self.depth)

    @property
    def pieces(self) -> int:
        """The threads that copy one pixel."""
        return (self.input_pitch // 2 if self.layers.expansion else self.depth) // self.piece

    @cached_property
    def plane_bytes(self) -> int:
        """16 hidden channels of the patch. The planes of a chunk start evenly spread over the banks."""
        return round_up(self.patch_pixels * SIDE * 2, LINE) + LINE * SIDE // self.schedule.chunk % LINE

    @property
    def hidden_bytes(self) -> int:
        return self.schedule.chunk // SIDE * self.plane_bytes

    @property
    def input_pitch(self) -> int:
        """An odd number of 16 bytes, so that eight adjacent pixels cover all the banks."""
        return 2 * self.depth + 16

    @cached_property
    def slab_bytes(self) -> int:
        """All the weights of one chunk."""
        expansion, depthwise, projection = self.layers
        each = depthwise.op.window.taps + (self.depth if expansion else 0)
        return 2 * self.schedule.chunk * (each + (self.projecting.columns if projection else 0))

    @property
    def stage_bytes(self) -> int:
        return self.slab_bytes + (0 if self.layers.expansion else self.hidden_bytes)

    @property
    def filtered_bytes(self) -> int:
        """For what the filter leaves of a chunk: its values for a projection, or each warp's tallies."""
        if self.statistics:
            return self.warps * self.schedule.chunk // RUN * self.statistics.tally_bytes(RUN)
        return 2 * self.pixels * self.schedule.chunk if self.layers.projection else 0

    @cached_property
    def shared_bytes(self) -> int:
        patches = self.patch_pixels * self.input_pitch + self.hidden_bytes if self.layers.expansion else 0
        return self.filtered_bytes + patches + min(self.schedule.stages, self.steps) * self.stage_bytes

    @property
    def registers(self) -> int:
        """Somewhat more than ptxas needs, so that the launch bounds never force a spill."""
        (expansion, depthwise, projection), rows = self.layers, self.schedule.rows
        phases = [RUN * (rows + depthwise.op.window.kernel[0] + len(depthwise.operands) + 2)]
        if expansion:
            grid = self.expanding
            phases.append(grid.sums + 4 * grid.tall + RUN * grid.wide * len(expansion.operands) + 8)
        kept = self.projecting.sums + self.projecting.tall if projection else rows
        return round_up(kept + max(phases) + rows + OTHER_REGISTERS, 8)

    @cached_property
    def blocks_per_sm(self) -> int:
        return fragments.blocks_per_sm(self.task.target, self.warps, self.shared_bytes, self.registers)

    def slabs(self) -> Packed:
        """For each chunk: its filters as [tap][channel], then its fragments of either 1x1."""
        (expansion, depthwise, projection), chunks = self.layers, self.chunks
        hidden, taps = chunks * self.schedule.chunk, depthwise.op.window.taps
        filters = depthwise.op.weight.reshape(-1, taps).pad_to_multiple(0, hidden)
        parts = [filters.reshape(chunks, -1, taps).transpose(0, 2, 1)]
        if expansion:
            parts.append(by_chunk_of_outputs(as_fragments(expansion.op, hidden, self.depth), chunks))
        if projection:
            parts.append(as_fragments(projection.op, self.projecting.columns, hidden))
        return Packed(Weight.concatenate([part.reshape(chunks, -1) for part in parts], 1), self.task.dtype)
