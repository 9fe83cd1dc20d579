"""Tensors as Hopper's copy engine, the Tensor Memory Accelerator (TMA), sees them.

The limits are those that cuda.h gives for cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col.
"""

from dataclasses import dataclass, replace

from convgen.ir.dtypes import EIGHT_BITS, DType
from convgen.ir.shapes import Shape, extent, least, most
from convgen.ir.size import Size
from convgen.kernels.core.family import Memory
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import MapType, Packed, TensorMap

Map = TensorMap[Memory]

LONGEST_BOX = 256
LONGEST_STEP = 8
# An im2col map shares 16 bits between its spatial axes, for each corner and for a tap's offset.
_BITS_BY_RANK = {1: 16, 2: 8, 3: 5}
_TYPES = {
    **dict.fromkeys(EIGHT_BITS, MapType.UINT8),
    DType.FLOAT16: MapType.FLOAT16,
    DType.BFLOAT16: MapType.BFLOAT16,
    DType.TFLOAT32: MapType.FLOAT32,
    DType.FLOAT32: MapType.FLOAT32,
}


@dataclass(frozen=True)
class PixelBox:
    """The pixels that an im2col map visits: `positions` of them on each axis, from `corner` on."""

    corner: Shape
    positions: Shape
    stride: Shape

    @classmethod
    def over(cls, sizes: Shape) -> "PixelBox":
        return cls((0,) * len(sizes), sizes, (1,) * len(sizes))

    def upper_corner(self, sizes: Shape) -> Shape:
        """The last position, counted from the tensor's last pixel."""
        axes = zip(self.corner, self.positions, self.stride, sizes, strict=True)
        return tuple(extent(first + (count - 1) * step - (size - 1)) for first, count, step, size in axes)

    def objection(self, sizes: Shape, farthest_tap: int) -> str | None:
        half = 2 ** (_BITS_BY_RANK[len(sizes)] - 1)
        if max(self.stride) > LONGEST_STEP:
            return f"TMA takes strides up to {LONGEST_STEP}"
        if farthest_tap >= 2 * half - 1:
            return f"in {len(sizes)}D, TMA takes filters that span up to {2 * half - 1} cells"
        corners = self.corner + self.upper_corner(sizes)
        if min(map(least, corners)) < -half or max(map(most, corners)) >= half:
            return f"in {len(sizes)}D, TMA cannot start or end a window {half} cells or more from the edge"
        return None


def unmappable(tensor: Tensor) -> str | None:
    """Why no map can describe the tensor, as the end of a sentence about it."""
    if tensor.alignment < tensor.dtype.lanes:
        return "does not have channels-last pixels that start on 16 bytes, which TMA needs"
    strides = _strides(tensor)
    nested = len(tensor.sizes) <= 3 and all(map(_lies_within, _sizes(tensor), (1, *strides), strides))
    return (
        None
        if nested
        else "is broadcast, permuted, stepped or has over three spatial axes, which TMA cannot walk"
    )


def rows_map(tensor: Tensor, samples: Size, rows: int, channels: int) -> Map:
    """Swizzled boxes of a tensor that has a pitch, seen as a matrix."""
    assert tensor.pitch
    sizes = (Size.of(tensor.channels), samples * tensor.pixels)
    return _map(tensor, sizes, (tensor.pitch,), (channels, rows))


def matrix_map(matrix: Packed, rows: int) -> Map:
    """Swizzled boxes of whole rows of packed weights."""
    height, width = matrix.recipe.shape
    return _map(matrix, (Size.of(width), Size.of(height)), (width,), (width, rows))


def pixels_map(tensor: Tensor, samples: Size, rows: int, channels: int, pixels: PixelBox) -> Map:
    """Swizzled boxes whose rows are the pixels of a PixelBox."""
    return replace(
        _map(tensor, _map_sizes(tensor, samples), _strides(tensor), (channels, rows)),
        element_strides=(1, *pixels.stride[::-1], 1),
        # Innermost first, as CUTLASS passes them. The text of cuda.h suggests the other order.
        lower_corner=pixels.corner[::-1],
        upper_corner=pixels.upper_corner(tensor.sizes)[::-1],
    )


def patch_map(tensor: Tensor, samples: Size, patch: Shape, channels: int) -> Map:
    """Patches of one sample, not swizzled."""
    box = (channels, *patch[::-1], 1)
    return replace(_map(tensor, _map_sizes(tensor, samples), _strides(tensor), box), swizzle=0)


def tall_map(tensor: Tensor, samples: Size, patch: Shape, channels: int) -> Map:
    """Patches of a 2D tensor in which each sample's first line follows the last of the one before."""
    height, width = tensor.sizes
    sizes = (Size.of(tensor.channels), Size.of(width), samples * height)
    return replace(_map(tensor, sizes, _strides(tensor)[:2], (channels, *patch[::-1])), swizzle=0)


def as_operand(tensor_map: Map) -> Map:
    """The same map, rounding float32 to tfloat32 as it loads. The tensor cores alone would truncate."""
    rounds = tensor_map.data_type is MapType.FLOAT32
    return replace(tensor_map, data_type=MapType.TFLOAT32) if rounds else tensor_map


def _map(base: Tensor | Packed, sizes: tuple[Size, ...], strides: Shape, box: Shape) -> Map:
    size = base.dtype.bytes
    swizzle = (box[0] * size // 32).bit_length()
    in_bytes = tuple(stride * size for stride in strides)
    return TensorMap(base, _TYPES[base.dtype], sizes, in_bytes, box, (1,) * len(sizes), swizzle)


def _lies_within(size: int, stride: int, outer_stride: int) -> bool:
    """Whether an axis ends within one step of the next, at every call."""
    forwards = least(stride) > 0 and least(outer_stride) > 0
    return forwards and Size.of(size).never_exceeds(outer_stride // stride)


def _sizes(tensor: Tensor) -> Shape:
    return (tensor.channels, *tensor.sizes[::-1])


def _map_sizes(tensor: Tensor, samples: Size) -> tuple[Size, ...]:
    return (*(Size.of(size) for size in _sizes(tensor)), samples)


def _strides(tensor: Tensor) -> Shape:
    """Of the spatial axes and the batch, innermost first. An axis of one cell may have come with any."""
    strides = [tensor.strides[0]]
    for size, stride in zip(tensor.sizes, tensor.strides[2:], strict=True):
        strides.append(stride if size != 1 else strides[-1])
    return tuple(strides[::-1])
