"""Tensor maps: cuda.h's rules for making one, and the elements that a copy through one visits.

The 128 bytes are the emulator's own encoding. The driver's is opaque, so no kernel may depend on it.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from convgen.emulator.lanes import Fault
from convgen.emulator.scalars import Array

SIZE = 128
LAYOUT = struct.Struct(
    "<Q8x4s4BH5Q4Q5H5B3h3h"
)  # hosts may clear a bit in the second word, so it is left empty
LENGTHS = (5, 4, 5, 5, 3, 3)  # of the sequences in it
MAGIC = b"tmap"
ELEMENT_SIZES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType
FIRST_FLOAT_TYPE = 6
FLUSHING_TYPES = (10, 12)
TF32_TYPES = (11, 12)
SWIZZLE_SPANS = (16, 32, 64, 128)  # by CUtensorMapSwizzle; a span of one chunk is no swizzle
CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by rank; im2col offsets have as many


def swizzle(addresses: Array, span: int) -> Array:
    """Shuffles 16-byte chunks within each span, by the number of the 128-byte row."""
    shuffled: Array = addresses ^ (addresses >> 3 & span - 16)
    return shuffled


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise Fault(rule)


@dataclass(frozen=True)
class TensorMap:
    """Every sequence is innermost first."""

    address: int
    data_type: int
    swizzle: int
    nan_fill: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the innermost dimension
    box: tuple[int, ...]  # for im2col: the channels of a pixel
    steps: tuple[int, ...]
    pixels: int = 0  # of an im2col copy; 0 for a tiled map
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()

    @property
    def element_size(self) -> int:
        return ELEMENT_SIZES[self.data_type]

    @property
    def span(self) -> int:
        return SWIZZLE_SPANS[self.swizzle]

    def encode(self, interleave: int, l2_promotion: int, im2col: bool) -> bytes:
        _require(interleave == 0, "interleaved layouts are not supported")
        _require(0 <= l2_promotion <= 3, f"{l2_promotion} is no L2 promotion")
        self._check_tensor()
        if im2col:
            self._check_im2col()
        else:
            _require(len(self.box) == len(self.sizes), "the box does not match the rank")
        row = self.box[0] * self.element_size
        _require(row % 16 == 0, f"the box's innermost extent of {row} bytes must be a multiple of 16")
        if self.swizzle:
            _require(row <= self.span, f"the box's innermost {row} bytes exceed the swizzle's {self.span}")
            _require(row == self.span, f"a box of {row} bytes in a swizzle of {self.span} is not supported")

        def padded(values: Sequence[int], length: int) -> list[int]:
            return [*values, *[0] * (length - len(values))]

        header = (
            self.address,
            MAGIC,
            len(self.sizes),
            self.data_type,
            self.swizzle,
            self.nan_fill,
            self.pixels,
        )
        arrays = zip(
            (self.sizes, self.strides, self.box, self.steps, self.lower, self.upper), LENGTHS, strict=True
        )
        return LAYOUT.pack(*header, *(value for pair in arrays for value in padded(*pair))).ljust(SIZE, b"\0")

    def _check_tensor(self) -> None:
        rank = len(self.sizes)
        _require(0 <= self.data_type < len(ELEMENT_SIZES), f"the data type {self.data_type} is not supported")
        _require(0 <= self.swizzle < len(SWIZZLE_SPANS), f"the swizzle {self.swizzle} is not supported")
        _require(1 <= rank <= 5, f"the rank {rank} must be 1 to 5")
        _require(
            len(self.strides) == rank - 1 and len(self.steps) == rank, "the arrays do not match the rank"
        )
        _require(0 < self.address < 2**64 and self.address % 16 == 0, "the address must be a multiple of 16")
        _require(all(1 <= size <= 2**32 for size in self.sizes), f"the sizes {self.sizes} must be 1 to 2^32")
        _require(
            all(0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides),
            f"the strides {self.strides} must be multiples of 16, below 2^40",
        )
        _require(
            all(1 <= step <= 8 for step in self.steps), f"the element strides {self.steps} must be 1 to 8"
        )
        _require(
            all(1 <= extent <= 256 for extent in self.box), f"the box's extents {self.box} must be 1 to 256"
        )
        fills = (0, 1) if self.data_type >= FIRST_FLOAT_TYPE else (0,)
        _require(self.nan_fill in fills, f"the fill {self.nan_fill} does not suit the data type")

    def _check_im2col(self) -> None:
        rank = len(self.sizes)
        _require(rank in CORNER_BITS, f"the rank {rank} must be 3, 4 or 5 for im2col")
        _require(len(self.lower) == len(self.upper) == rank - 2, "the corners do not match the rank")
        limit = 1 << CORNER_BITS[rank] - 1
        _require(
            all(-limit <= corner < limit for corner in self.lower + self.upper),
            f"the corners {self.lower} and {self.upper} must be {-limit} to {limit - 1}",
        )
        extents = zip(self.sizes[1:], self.lower, self.upper, strict=False)
        _require(all(size + upper > lower for size, lower, upper in extents), "the bounding box is empty")
        _require(1 <= self.pixels <= 1024, f"the {self.pixels} pixels of a column must be 1 to 1024")

    def tile_rows(self, starts: Array) -> list[Array]:
        """For copies that start at (copies, rank), each row's coordinate in each outer dimension."""
        counts = [-(-extent // step) for extent, step in zip(self.box[1:], self.steps[1:], strict=True)]
        positions = np.indices(counts[::-1]).reshape(len(counts), math.prod(counts))[::-1]
        return [starts[:, [axis]] + row * self.steps[axis] for axis, row in enumerate(positions, start=1)]

    def im2col_rows(self, starts: Array, offsets: Array) -> list[Array]:
        """Pixels walk the bounding box like an odometer, and the filter's offset is added afterwards."""
        limit = 1 << CORNER_BITS[len(self.sizes)]
        _require(bool((offsets < limit).all()), f"an im2col offset of {offsets.max()} is not below {limit}")
        rows, carry = [], np.arange(self.pixels)[None]
        for axis, (lower, upper) in enumerate(zip(self.lower, self.upper, strict=True), start=1):
            start, step, last = starts[:, [axis]], self.steps[axis], self.sizes[axis] - 1 + upper
            if (outside := (start < lower) | (start > last)).any():
                raise Fault(f"the im2col start {start[outside][0]} is outside its box, {lower} to {last}")
            first_lap, lap = (last - start) // step + 1, (last - lower) // step + 1
            laps, position = np.divmod(carry - first_lap, lap)
            wrapped = carry >= first_lap
            rows.append(
                np.where(wrapped, lower + position * step, start + carry * step) + offsets[:, [axis - 1]]
            )
            carry = np.where(wrapped, laps + 1, 0)
        if (outside := (starts[:, -1] < 0) | (starts[:, -1] >= self.sizes[-1])).any():
            raise Fault(
                f"the im2col start {starts[outside, -1][0]} is outside its box of {self.sizes[-1]} images"
            )
        return [*rows, starts[:, -1:] + carry * self.steps[-1]]

    def pieces(self, starts: Array, rows: list[Array]) -> tuple[Array, Array, int]:
        """The address of each piece, (copies, pieces); whether it is in the tensor; and a piece's size."""
        first = starts[:, :1] * self.element_size
        _require(not (first % 16).any(), "the copy's innermost coordinate is not a multiple of 16 bytes")
        width = self.sizes[0] * self.element_size
        size = self.element_size if width % 16 else 16
        columns = first + np.arange(0, self.box[0] * self.element_size, size)
        bases, inside = np.full((1, 1), self.address), np.ones((1, 1), bool)
        for row, extent, stride in zip(rows, self.sizes[1:], self.strides, strict=True):
            bases, inside = bases + row * stride, inside & (row >= 0) & (row < extent)
        addresses = bases[:, :, None] + columns[:, None]
        inside = inside[:, :, None] & ((columns >= 0) & (columns < width))[:, None]
        return addresses.reshape(len(starts), -1), inside.reshape(len(starts), -1), size


@lru_cache(maxsize=256)
def decode(data: bytes) -> TensorMap:
    address, magic, rank, data_type, swizzle, nan_fill, pixels, *values = LAYOUT.unpack_from(data)
    _require(magic == MAGIC, "the address does not hold a tensor map")
    corners = rank - 2 if pixels else 0
    sequences = []
    for length, used in zip(
        LENGTHS, (rank, rank - 1, 1 if pixels else rank, rank, corners, corners), strict=True
    ):
        sequences.append(tuple(values[:used]))
        del values[:length]
    sizes, strides, box, steps, lower, upper = sequences
    return TensorMap(address, data_type, swizzle, nan_fill, sizes, strides, box, steps, pixels, lower, upper)
