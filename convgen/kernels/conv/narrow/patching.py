"""One way to cut a layer into patches, and what it keeps on chip."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, ceil_div, round_up
from convgen.kernels.conv.narrow.product import SLICE, Product
from convgen.kernels.core import cost
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.statistics import Statistics, producer_of
from convgen.kernels.core.stream_k import Sharing
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor_maps import LONGEST_BOX

STRIPS = 64  # of four warps
MOST_KEPT_CHANNELS = 96
MOST_SUMS = 128
MOST_STREAMED_SUMS = 160
MOST_REGISTERS = 232
MOST_WEIGHT_SLOTS = 16
PRODUCER_REGISTERS = 40
SLOT_BARRIER_BYTES = 16
CORNER_BYTES = 16


@dataclass(frozen=True)
class Patching(Schedule):
    tile_width: int
    strip_rows: int
    stages: int  # patches in shared memory
    # Both are 0 where all the weights stay on chip.
    tile_channels: int = 0
    tile_depth: int = 0
    # These two need streamed weights.
    tall: int = 0  # 1: the samples are stacked, and a tile is the next so many pixels of a band of that stack
    splits: int = 1  # the most blocks for each tile. Above 1, they share the last waves' patches evenly


@dataclass(frozen=True)
class Patched:
    """A task and a patching, and all that follows from the two."""

    task: Task[Conv]
    patching: Patching

    @property
    def streams(self) -> bool:
        """Whether the weights pass through a ring. Both of Hopper's consumers then share each tile."""
        return self.patching.tile_depth > 0

    @property
    def strips(self) -> int:
        return STRIPS * (2 if self.streams else 1)

    @property
    def pixels(self) -> int:
        """Of one tile."""
        return self.strips * self.patching.strip_rows

    @cached_property
    def tile(self) -> Shape:
        """The pixels that are multiplied. A tall tile may have only a part of its first line and its last."""
        width, rows = self.patching.tile_width, self.patching.strip_rows
        if self.patching.tall:
            return ceil_div(self.pixels + width - gcd(self.pixels, width), width), width
        rank = self.task.op.window.rank
        return (self.pixels,) if rank == 1 else (1, self.strips // width * rows, width)[-rank:]

    @cached_property
    def products(self) -> tuple[Product, ...]:
        first, *later = producer_of(self.task).stages
        patching, rows = self.patching, self.patching.strip_rows
        if self.streams:
            planes = (1, 1, *first.op.window.kernel)[-3]
            sizes = rows, patching.tile_channels, patching.tile_depth, planes
            return (Product(first, self.tile, *sizes, tall=bool(patching.tall)),)

        def kept(layer: Task[Conv], most_columns: int, feeds_next: bool = False) -> Product:
            columns = even_columns(layer.op.out_channels, most_columns)
            return Product(
                layer, self.tile, rows, columns, round_up(layer.op.in_channels, SLICE), 1, feeds_next
            )

        # A second layer takes its columns in as many passes as the registers demand.
        return kept(first, MOST_KEPT_CHANNELS, bool(later)), *(
            kept(each, MOST_SUMS // rows) for each in later
        )

    @property
    def first(self) -> Product:
        return self.products[0]

    @property
    def last(self) -> Product:
        return self.products[-1]

    @property
    def is_chain(self) -> bool:
        return len(self.products) > 1

    @cached_property
    def step(self) -> Shape:
        """From tile to tile. A second layer has its whole window only for so many of a tile's pixels."""
        if not self.is_chain:
            return self.tile
        return tuple(2 * size - halo for size, halo in zip(self.tile, self.last.halo, strict=True))

    @property
    def before(self) -> Shape:
        """From the corner of the patch to the tile's first output pixel."""
        return tuple(map(sum, zip(*(each.task.op.window.before for each in self.products), strict=True)))

    @property
    def tile_counts(self) -> Shape:
        """In one sample, on each axis."""
        return tuple(map(ceil_div, self.last.task.output.sizes, self.step))

    def tile_axes(self, samples: int) -> dict[str, int]:
        """Those of the grid, but for the channels."""
        axes = dict(zip(("x_tile", "y_tile", "z_tile"), reversed(self.tile_counts), strict=False))
        if not self.patching.tall:
            return axes | {"sample": samples}
        band = samples * self.task.output.sizes[0] * self.patching.tile_width
        return axes | {"y_tile": (band + self.pixels - 1) // self.pixels}

    @cached_property
    def tiles(self) -> int:
        """At the spec's batch and typical sizes."""
        return prod(map(typical, self.tile_axes(self.task.batch).values())) * self.first.column_tiles

    @cached_property
    def sharing(self) -> "SharedPatches":
        return SharedPatches(self, self.patching.splits)

    @cached_property
    def statistics(self) -> Statistics | None:
        """A part is what four warps have of a tile."""
        if len(self.products) == len(self.task.stages):
            return None
        return Statistics.of_tiles(self.task, prod(self.tile_counts) * (self.strips // STRIPS))

    @property
    def summary_bytes(self) -> int:
        """Room for each multiplying warp's summary of each column."""
        warps = 8 if self.task.target.features.wgmma else 4
        return warps * self.last.columns * 4 * self.statistics.summary.words if self.statistics else 0

    @property
    def summaries_at(self) -> int:
        return self.shared_bytes - self.summary_bytes

    @property
    def zero_bytes(self) -> int:
        """What a tall tile reads for a line of padding: a window's width of zeros, starting in any bank."""
        pixels = (7 + self.task.op.window.reach[-1]) * self.patching.tall
        return round_up(2 * pixels * self.first.pitch, 128)

    @cached_property
    def stage_bytes(self) -> int:
        """A second layer's patch is written over the first's. A tall patch has its zeros behind it."""
        return round_up(max(each.patch_bytes for each in self.products), 128) + self.zero_bytes

    @cached_property
    def weight_slots(self) -> int:
        if not self.streams:
            return 1
        spare = self.task.target.shared_bytes - self._bytes_beside_weights(MOST_WEIGHT_SLOTS)
        return min(spare // self.first.part_bytes, MOST_WEIGHT_SLOTS)

    @property
    def busy_slots(self) -> int:
        """The most parts of the weights that two groups of products, the most in flight, can be reading."""
        return ceil_div(2 * self.first.taps_down + 3, 4)

    @cached_property
    def weight_bytes(self) -> int:
        """In shared memory."""
        if self.streams:
            return self.weight_slots * self.first.part_bytes
        return sum(each.weight_bytes for each in self.products)

    @property
    def shared_bytes(self) -> int:
        return self.weight_bytes + self._bytes_beside_weights(self.weight_slots)

    @property
    def registers(self) -> int:
        """On the safe side. The main loop holds two sets of fragments, and the epilogue its operands."""
        hopper = self.task.target.features.wgmma
        ending, others = (40, 32) if self.streams else (64, 36)
        if self.statistics:
            ending = max(ending, 8 + 16 * self.statistics.summary.words)
        needs = (
            each.sums + max(8 * each.fragments + (0 if hopper else each.columns // 4), ending)
            for each in self.products
        )
        return round_up(max(needs) + others, 8)

    @property
    def burst(self) -> int:
        """A lane's channels whose operands it loads at once, each for all its pixels."""
        last, hopper = self.last, self.task.target.features.wgmma
        cells = 2 * last.strip_rows
        addresses = 48 + 4 * cells * self.patching.tall  # a tall tile's cells each have their own
        spare = (self._register_limit if hopper else self.registers) - last.sums - addresses
        each = sum(1 if load.per_channel else cells * load.tensor.dtype.bytes / 4 for load in last.task.loads)
        return max(int(spare / max(each * last.width, 1)), 1) * last.width

    @property
    def producer_registers(self) -> int:
        """On Hopper. Its warpgroup also applies the prologue, and holds eight cells of each operand."""
        prologue = self.task.prologue
        return PRODUCER_REGISTERS + (round_up(16 + 8 * len(prologue.loads), 16) if prologue else 0)

    @property
    def blocks_per_sm(self) -> int:
        target = self.task.target
        return 1 if target.features.wgmma else cost.occupancy(target, 128, self.shared_bytes, self.registers)

    @property
    def fits(self) -> bool:
        return (
            min(self.step) > 0
            and self.first.sums <= (MOST_STREAMED_SUMS if self.streams and not self.statistics else MOST_SUMS)
            and self.registers <= self._register_limit
            and self.shared_bytes <= self.task.target.shared_bytes
            and (not self.streams or self.weight_slots > self.busy_slots)
            and max(self.first.box) <= LONGEST_BOX
        )

    @property
    def _register_limit(self) -> int:
        lent = (self.producer_registers - PRODUCER_REGISTERS) // 2
        return MOST_REGISTERS - lent * self.task.target.features.wgmma

    def _bytes_beside_weights(self, weight_slots: int) -> int:
        stages = self.patching.stages
        slots = weight_slots + stages * (2 if self.task.prologue else 1)
        signals = round_up(slots * SLOT_BARRIER_BYTES + stages * CORNER_BYTES, 128)
        return stages * self.stage_bytes + signals * self.task.target.features.wgmma + self.summary_bytes


@dataclass(frozen=True)
class SharedPatches(Sharing):
    """Blocks that share a tile each take some of its patches."""

    patched: Patched
    most_splits: int

    @property
    def task(self) -> Task[Conv]:
        return self.patched.task

    @property
    def tiles(self) -> int:
        return self.patched.tiles

    @property
    def units(self) -> int:
        return self.patched.first.patches

    @property
    def sums(self) -> int:
        return self.patched.pixels * self.patched.first.columns


def even_columns(channels: int, most: int) -> int:
    """The columns of each of the fewest equal tiles that hold the channels."""
    return round_up(ceil_div(channels, ceil_div(channels, most // 16 * 16)), 16)
