"""How a narrow layer is cut into patches, and the work of each way.

Four warps multiply 64 *strips* at once. A strip is a column of output pixels, so taps that lie above one
another share their input fragments. In 1D a "row" is 64 adjacent pixels. In 3D a tile lies in one plane.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd, prod

from convgen.ir.conv import Conv
from convgen.ir.shapes import Shape, ceil_div, round_up
from convgen.kernels.core import cost
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor_maps import LONGEST_BOX
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import START_INSTRUCTIONS, finishing, memory_bytes
from convgen.program.records import Packed

STRIPS = 64
SLICE = 16  # the input channels of one multiply
WEIGHT_ROW = 64  # elements along the sum, which fill one 128-byte swizzle
BARRIER_BYTES = 128
MOST_SUMS = 128
MOST_REGISTERS = 232


@dataclass(frozen=True)
class Patching(Schedule):
    tile_width: int
    strip_rows: int
    stages: int  # patches in shared memory


@dataclass(frozen=True)
class Patched:
    """A task and a patching, and all that follows from the two."""

    task: Task[Conv]
    patching: Patching

    @property
    def depth(self) -> int:
        return round_up(self.task.op.in_channels, SLICE)

    @property
    def columns(self) -> int:
        return round_up(self.task.op.out_channels, 16)

    @property
    def run(self) -> int:
        """The adjacent output channels in one lane's sums."""
        return gcd(self.columns // 4, 8)

    @property
    def width(self) -> int:
        """The channels of one store."""
        return gcd(self.run, self.task.op.out_channels)

    @property
    def tile(self) -> Shape:
        width, rows = self.patching.tile_width, self.patching.strip_rows
        rank = self.task.op.window.rank
        return (STRIPS * rows,) if rank == 1 else (1, STRIPS // width * rows, width)[-rank:]

    @property
    def tile_counts(self) -> Shape:
        """In one sample, on each axis."""
        return tuple(map(ceil_div, self.task.output.sizes, self.tile))

    @property
    def boxes(self) -> int:
        """The copies that TMA needs for one patch."""
        return ceil_div(self._halo[0], LONGEST_BOX) if len(self.tile) == 1 else 1

    @property
    def box(self) -> Shape:
        # Eight pixels are a multiple of the 128 bytes on which each copy must start.
        return self._halo if self.boxes == 1 else (round_up(ceil_div(self._halo[0], self.boxes), 8),)

    @property
    def patch_pixels(self) -> int:
        return self.boxes * prod(self.box)

    @property
    def pitch(self) -> int:
        """From pixel to pixel of a patch: an odd number of 16 bytes, so eight pixels cover all the banks."""
        return self.depth + 8

    @property
    def copy_run(self) -> int:
        """The chunks of a pixel that adjacent lanes copy with cp.async. They make whole sectors."""
        return gcd(self.depth // 8, 8)

    @property
    def taps_down(self) -> int:
        return (1, *self.task.op.window.kernel)[-2]

    @property
    def dilation_down(self) -> int:
        return self.task.op.window.dilation[-2] if self.taps_down > 1 else 1

    @property
    def fragment_step(self) -> int:
        """From one tap's fragments to those of the tap below it."""
        return min(self.dilation_down, self.patching.strip_rows)

    @property
    def fragments(self) -> int:
        """The input rows that a strip meets."""
        return (self.taps_down - 1) * self.fragment_step + self.patching.strip_rows

    @property
    def weight_bytes(self) -> int:
        return 2 * self.columns * round_up(self.task.op.window.taps * self.depth, WEIGHT_ROW)

    @property
    def shared_bytes(self) -> int:
        patch = round_up(2 * self.patch_pixels * self.pitch, 128)
        return (
            self.weight_bytes + self.patching.stages * patch + BARRIER_BYTES * self.task.target.features.wgmma
        )

    @property
    def sums(self) -> int:
        return self.patching.strip_rows * self.columns // 2

    @property
    def registers(self) -> int:
        """On the safe side. The main loop holds two sets of fragments, and the epilogue its operands."""
        weights = 0 if self.task.target.features.wgmma else self.columns // 4
        return round_up(self.sums + max(8 * self.fragments + weights, 64) + 36, 8)

    @property
    def blocks_per_sm(self) -> int:
        target = self.task.target
        return 1 if target.features.wgmma else cost.occupancy(target, 128, self.shared_bytes, self.registers)

    @property
    def fits(self) -> bool:
        return (
            self.sums <= MOST_SUMS
            and self.registers <= MOST_REGISTERS
            and self.shared_bytes <= self.task.target.shared_bytes
            and max(self.box) <= LONGEST_BOX
        )

    def weights(self) -> Packed:
        """[part of the sum][column][WEIGHT_ROW].

        The sum runs over [column of taps][slice][tap][channel].
        Columns are dealt to the four lanes that share a row of sums, in runs of adjacent channels, so
        that a lane stores a whole run from its registers.
        """
        padded = self.task.op.weight.pad_to_multiple(0, self.columns).pad_to_multiple(1, SLICE)
        taps = (1, 1, *self.task.op.window.kernel)[-3:]
        cut = padded.reshape(-1, 4, self.run // 2, 2, self.depth // SLICE, SLICE, *taps)
        matrix = cut.transpose(0, 2, 1, 3, 6, 8, 4, 7, 5).reshape(self.columns, -1)
        parts = matrix.pad_to_multiple(1, WEIGHT_ROW).reshape(self.columns, -1, WEIGHT_ROW)
        return Packed(parts.transpose(1, 0, 2).reshape(-1, WEIGHT_ROW), self.task.dtype)

    @property
    def work(self) -> Work:
        task, rows, hopper = self.task, self.patching.strip_rows, self.task.target.features.wgmma
        tiles = task.batch * prod(self.tile_counts)
        slices = task.op.window.taps * self.depth // SLICE
        fragments = slices // self.taps_down * self.fragments
        # wgmma reads a slice of the weights once for each row of a strip; mma.sync, once for each warp.
        weight_rows = slices * self.columns * (rows if hopper else 4)
        flops = 2 * STRIPS * rows * self.columns * slices * SLICE
        products = slices * (rows if hopper else (2 * rows + 1) * self.columns / 16)
        multiply = Usage(
            mma_flops=0 if hopper else flops,
            wgmma_flops=flops if hopper else 0,
            instructions=4 * (fragments + products + START_INSTRUCTIONS),
            shared_bytes=2 * SLICE * (weight_rows + fragments * STRIPS),
        )
        cells = cells_under(task.op.window, task.input.sizes, task.output.sizes, self.tile)
        load = Usage(
            instructions=0 if hopper else 8 * self.patch_pixels * self.depth / (8 * WARP),
            l2_bytes=2 * task.batch * cells * task.op.in_channels / tiles,
        )
        finish, wait = (
            finishing(task, tiles, STRIPS * rows, self.columns, 4 * self.width),
            Usage(round_trips=1),
        )
        together = 2 if hopper else self.blocks_per_sm
        sms = min(tiles, task.target.sm_count)
        blocks = min(tiles, sms * self.blocks_per_sm)
        setup = Usage(l2_bytes=self.weight_bytes * blocks / sms, round_trips=2)
        # A consumer with a second patch has it loaded while it multiplies the first.
        ahead = self.patching.stages > 2
        stretches = (multiply.beside(load, wait), finish) if ahead else (load, wait, multiply, finish)
        return Work(tiles, 4, together, memory_bytes(task), stretches, setup)

    @property
    def _halo(self) -> Shape:
        return tuple(
            size + reach - 1 for size, reach in zip(self.tile, self.task.op.window.reach, strict=True)
        )


def patchings(task: Task[Conv]) -> Iterator[Patching]:
    """All that fit."""
    widths = (STRIPS,) if task.op.window.rank == 1 else (8, 16, 32, STRIPS)
    # Each of Hopper's two consumers has its own patches. Elsewhere other blocks hide a block's loads.
    stages = (2, 4) if task.target.features.wgmma else (1,)
    every = (Patched(task, Patching(*fields)) for fields in product(widths, (1, 2, 3, 4, 6, 8), stages))
    return (patched.patching for patched in every if patched.fits)
