"""How a stem's patch of the image lies in shared memory, and how a window is read from it.

The patch is a copy of the image's own *lines*: runs along x, which hold all of a pixel's channels or, in
a planar image, one. A window is then a few words of some adjacent lines. One load by a warp takes four
of those words, a *chunk* of the product's depth, for each of eight pixels.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from convgen.ir.conv import Conv
from convgen.ir.shapes import ceil_div, common_factor, extent, is_open, round_up
from convgen.ir.weight import Weight
from convgen.kernels.conv.stem.staging import Staging
from convgen.kernels.core.sizes import in_3d
from convgen.kernels.core.task import Task

BANKS = 32
STRIP = 8  # pixels; two strips are the rows of one mma


@dataclass(frozen=True)
class Patch:
    """Lengths are in elements unless their names say otherwise."""

    task: Task[Conv]

    @cached_property
    def staging(self) -> Staging:
        return Staging(self.task, STRIP * self.phases)

    @cached_property
    def planar(self) -> bool:
        return self.task.input.channel_stride != 1 and self.task.input.strides[-1] == 1

    @cached_property
    def pixel(self) -> int:
        return 1 if self.planar else self.task.input.channels

    @cached_property
    def planes(self) -> int:
        """Lines for one row of the image: one for each tap along z, times each channel if planar."""
        return in_3d(self.task.op.window.kernel)[0] * self.task.input.channels // self.pixel

    @cached_property
    def piece(self) -> int:
        """The most that one access can copy, such that it lies wholly inside the image or outside."""
        image = self.task.input
        if self.task.op.padding_mode != "zeros" or image.strides[-1] != self.pixel:
            return 1
        if (not self.planar and image.channel_stride != 1) or is_open(self.task.op.window.before[-1]):
            return 1
        between_lines = (image.strides[0], *image.strides[1 if self.planar else 2 : -1])
        pool = self.staging.axes[-1]
        # Tiles are whole strips, and start a multiple of this apart.
        columns = STRIP if pool.kernel == pool.stride and STRIP % pool.stride == 0 else pool.stride
        most = gcd(image.dtype.lanes, self.task.dtype.lanes, columns * self.step)
        return common_factor(most, image.offset, image.sizes[-1] * self.pixel, *between_lines)

    @cached_property
    def word(self) -> int:
        return self.task.dtype.lanes // 4

    @cached_property
    def step(self) -> int:
        """From one output's window to the next along x."""
        return self.task.op.window.stride[-1] * self.pixel

    @cached_property
    def phases(self) -> int:
        """Windows that start at different places in a word need weights shifted to suit."""
        return self.word // gcd(self.step, self.word)

    @cached_property
    def lead(self) -> int:
        """How far left of a tile its lines start: the padding, and on to the start of a piece."""
        overhang = self.staging.axes[-1].before * self.step  # of the first tile, for a pool's padding
        return round_up(self.task.op.window.before[-1] * self.pixel + overhang, self.piece) - overhang

    @cached_property
    def skip(self) -> int:
        """From the start of a line to its first window."""
        return extent(self.lead - self.task.op.window.before[-1] * self.pixel)

    @cached_property
    def chunk_words(self) -> int:
        """How many of a chunk's four words share a line. Fewest bank conflicts, then least depth."""
        return min(
            (4, 2, 1),
            key=lambda words: (
                min(self._passes(words, pitch) for pitch in range(0, BANKS, 4)),
                prod(self._padded_window(words)),
            ),
        )

    @cached_property
    def window(self) -> tuple[int, int]:
        """Its lines and words, in whole chunks."""
        return self._padded_window(self.chunk_words)

    @property
    def chunks(self) -> int:
        return prod(self.window) // 4

    @property
    def reads_spare_cells(self) -> bool:
        op = self.task.op
        return prod(self.window) * self.word > op.window.taps * op.in_channels

    def lines(self, rows: int) -> int:
        return (rows - 1) * in_3d(self.task.op.window.stride)[1] * self.planes + self.window[0]

    def line_length(self, columns: int) -> int:
        last_window = ((columns - 1) * self.step + self.skip) // self.word
        return round_up((last_window + self.window[1]) * self.word, self.piece)

    def pitch_words(self, columns: int) -> int:
        least = round_up(ceil_div(self.line_length(columns), self.word), 4)
        return least + self._spare_words[least % BANKS // 4]

    def matrices(self) -> Weight:
        """The weights as [phase, output channel, depth], with zeros for what a window reads to spare."""
        op = self.task.op
        filters = op.weight.reshape(op.out_channels, op.in_channels, *in_3d(op.window.kernel))
        filters = filters.transpose(*((0, 3, 2, 1, 4) if self.planar else (0, 3, 2, 4, 1)))
        filters = filters.reshape(1, op.out_channels, -1, self._run)
        lines, words = self.window
        shifted = [filters.pad(3, shift, words * self.word - self._run - shift) for shift in self._shifts]
        windows = Weight.concatenate(shifted).pad(2, 0, lines - filters.shape[2])
        chunked = windows.reshape(-1, 4 // self.chunk_words, words // self.chunk_words, self._chunk_length)
        return chunked.transpose(0, 2, 1, 3).reshape(self.phases, op.out_channels, -1)

    @property
    def _run(self) -> int:
        return self.task.op.window.kernel[-1] * self.pixel

    @property
    def _chunk_length(self) -> int:
        return self.chunk_words * self.word

    @property
    def _shifts(self) -> list[int]:
        """Where in its word a window starts, for each phase."""
        return [(phase * self.step + self.skip) % self.word for phase in range(self.phases)]

    @cached_property
    def _spare_words(self) -> list[int]:
        """What to add to a pitch for the fewest bank conflicts, by the 16 bytes of banks where it ends."""
        choices = range(0, BANKS, 4)
        return [
            min(choices, key=lambda spare: self._passes(self.chunk_words, end + spare)) for end in choices
        ]

    def _padded_window(self, chunk_words: int) -> tuple[int, int]:
        lines = in_3d(self.task.op.window.kernel)[1] * self.planes
        words = ceil_div(max(self._shifts) + self._run, self.word)
        return round_up(lines, 4 // chunk_words), round_up(words, chunk_words)

    def _passes(self, chunk_words: int, pitch: int) -> int:
        """How often a warp goes through the banks to load one chunk."""
        spacing = self.phases * self.step // self.word
        cells = {
            (i // chunk_words, pixel * spacing + i % chunk_words) for pixel in range(8) for i in range(4)
        }
        return max(Counter((line * pitch + word) % BANKS for line, word in cells).values())
