"""One convolution as products of a patch and its weights.

A warp multiplies 16 *strips* at once. A strip is a column of output pixels, so taps that lie above one
another share their input fragments. In 1D a "row" is a run of pixels. In 3D a tile lies in one plane.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from convgen.ir.conv import Conv
from convgen.ir.shapes import Shape, ceil_div, round_up
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor_maps import LONGEST_BOX
from convgen.program.records import Packed

SLICE = 16  # the input channels of one multiply, which is a *step* of the sum
WEIGHT_ROW = 64  # elements along the sum, which fill one 128-byte swizzle


@dataclass(frozen=True)
class Product:
    task: Task[Conv]  # one stage
    tile: Shape
    strip_rows: int
    columns: int  # the output channels that are summed together
    depth: int  # the input channels of a patch
    planes: int = 1  # the patches among which a 3D filter's planes are divided
    feeds_next: bool = False  # its results are the patch of a second layer
    tall: bool = False  # its rows are runs of pixels in a band, and `tile` is the most that they span

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.task.op.out_channels, self.columns)

    @property
    def chunks(self) -> int:
        return ceil_div(self.task.op.in_channels, self.depth)

    @property
    def patches(self) -> int:
        """That one tile's sum runs over."""
        return self.chunks * self.planes

    @property
    def run(self) -> int:
        """The adjacent output channels in one lane's sums. Pairs reach shared memory with no conflict."""
        return 2 if self.feeds_next else gcd(self.columns // 4, 8)

    @property
    def width(self) -> int:
        """The channels of one store."""
        return gcd(self.run, self.task.op.out_channels)

    @cached_property
    def halo(self) -> Shape:
        """The input under the tile, in one patch."""
        sizes = tuple(
            size + reach - 1 for size, reach in zip(self.tile, self.task.op.window.reach, strict=True)
        )
        return (1, *sizes[1:]) if self.planes > 1 else sizes

    @property
    def boxes(self) -> int:
        """The copies that TMA needs for one patch."""
        return ceil_div(self.halo[0], LONGEST_BOX) if len(self.tile) == 1 else 1

    @cached_property
    def box(self) -> Shape:
        if self.tall:
            # Eight pixels that pass the end of a line must still cover all the banks.
            (lines, columns), width = self.halo, self.tile[1]
            return lines, width + round_up(columns - width, 8) if width % 8 else columns
        # Eight pixels are a multiple of the 128 bytes on which each copy must start.
        return self.halo if self.boxes == 1 else (round_up(ceil_div(self.halo[0], self.boxes), 8),)

    @property
    def patch_pixels(self) -> int:
        return self.boxes * prod(self.box)

    @property
    def patch_width(self) -> int:
        """From a strip's pixel to the one below it."""
        return self.box[-1] if len(self.tile) > 1 else self.tile[0] // self.strip_rows

    @property
    def pitch(self) -> int:
        """From pixel to pixel of a patch: an odd number of 16 bytes, so eight pixels cover all the banks."""
        return self.depth + 8

    @property
    def patch_bytes(self) -> int:
        return 2 * self.patch_pixels * self.pitch

    @property
    def piece_run(self) -> int:
        """The 16-byte pieces of a pixel that adjacent lanes take. They make whole sectors."""
        return gcd(self.depth // 8, 8)

    @property
    def taps_down(self) -> int:
        return (1, *self.task.op.window.kernel)[-2]

    @property
    def tap_columns(self) -> int:
        """That read one patch."""
        return self.task.op.window.taps // (self.taps_down * self.planes)

    @property
    def dilation_down(self) -> int:
        return self.task.op.window.dilation[-2] if self.taps_down > 1 else 1

    @property
    def fragment_step(self) -> int:
        """From one tap's fragments to those of the tap below it."""
        return self.strip_rows if self.tall else min(self.dilation_down, self.strip_rows)

    @property
    def fragments(self) -> int:
        """The input rows that a strip meets."""
        return (self.taps_down - 1) * self.fragment_step + self.strip_rows

    @cached_property
    def steps(self) -> int:
        """On one patch."""
        return self.tap_columns * self.taps_down * self.depth // SLICE

    @property
    def parts(self) -> int:
        """Of one patch's weights."""
        return ceil_div(self.steps * SLICE, WEIGHT_ROW)

    @property
    def part_bytes(self) -> int:
        return 2 * self.columns * WEIGHT_ROW

    @property
    def weight_bytes(self) -> int:
        return self.column_tiles * self.patches * self.parts * self.part_bytes

    @property
    def sums(self) -> int:
        """Of one thread."""
        return self.strip_rows * self.columns // 2

    def weights(self) -> Packed:
        """[tile of columns][chunk][plane][part of the sum][column][WEIGHT_ROW].

        A patch's sum runs over [column of taps][slice][tap][channel].
        Columns are dealt to the four lanes that share a row of sums, in runs of adjacent channels, so
        that a lane stores a whole run from its registers.
        """
        padded = self.task.op.weight.pad_to_multiple(0, self.columns).pad_to_multiple(1, self.depth)
        deep, down, across = (1, 1, *self.task.op.window.kernel)[-3:]
        cut = padded.reshape(
            *(self.column_tiles, -1, 4, self.run // 2, 2),
            *(self.chunks, self.depth // SLICE, SLICE),
            *(self.planes, deep // self.planes, down, across),
        )
        matrices = cut.transpose(0, 5, 8, 1, 3, 2, 4, 9, 11, 6, 10, 7).reshape(-1, self.steps * SLICE)
        parts = matrices.pad_to_multiple(1, WEIGHT_ROW).reshape(-1, self.columns, self.parts, WEIGHT_ROW)
        return Packed(parts.transpose(0, 2, 1, 3).reshape(-1, WEIGHT_ROW), self.task.dtype)
