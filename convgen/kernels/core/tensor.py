"""A tensor as a kernel meets it: where it lies, and the offsets that address it.

Kernels see a tensor as a matrix. A *row* counts over the batch and the spatial axes, and a *channel*
over axis 1. Both fit an int. So does an offset, since a batch runs in chunks, unless one sample is *large*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from convgen.base import limits
from convgen.emit.indices import Index, digits, total
from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Layout, Order, Shape, common_factor, extent, is_open, least, show, strides_of
from convgen.ir.size import Size
from convgen.program.records import Packed


@dataclass(frozen=True)
class Scratch:
    """Workspace that the kernels of one task share. It holds garbage at first, unless `zeroed`."""

    name: str
    dtype: DType
    elements_per_sample: int
    zeroed: bool = False
    used: int | None = None  # elements in all, at the spec's batch, where some are only there in case
    carried: bool = (
        False  # from a batch's first chunk to its last. Its elements are then those of all samples
    )

    def elements(self, samples: int) -> int:
        return self.elements_per_sample * (1 if self.carried else samples)


@dataclass(frozen=True)
class Tensor:
    storage: str | Packed | Scratch  # a str names the node that owns the memory; each is 16-byte aligned
    shape: Shape
    dtype: DType
    strides: Shape  # in elements; 0 where it broadcasts
    offset: int = 0
    # Constants that the kernel's frame declares.
    stride_names: tuple[tuple[int, str], ...] = ()
    count_names: tuple[tuple[int, str], ...] = ()  # open counts of rows, to divide by
    is_large: bool = False  # its memory is, so its offsets have 64 bits

    @classmethod
    def dense(cls, storage: str | Packed | Scratch, shape: Shape, dtype: DType, order: Order) -> "Tensor":
        return cls(storage, shape, dtype, strides_of(shape, order))

    @property
    def channels(self) -> int:
        return self.shape[1] if len(self.shape) > 1 else 1

    @property
    def channel_stride(self) -> int:
        return self.strides[1] if self.channels != 1 else 1

    @property
    def offset_type(self) -> str:
        return "i64" if self.is_large else "int"

    @property
    def sizes(self) -> Shape:
        return self.shape[2:]

    @cached_property
    def pixels(self) -> int:
        """Rows in one sample."""
        return prod(self.sizes)

    @cached_property
    def pitch(self) -> int | None:
        """Elements from one row to the next, if channels are adjacent and all rows are evenly spaced."""
        (_, stride), *others = self._row_runs()
        return (
            stride if self.channel_stride == 1 and not others and least(stride - self.channels) >= 0 else None
        )

    @cached_property
    def alignment(self) -> int:
        """The most elements, up to 16 bytes, that the start of every row is a multiple of.

        It is 1 when channels are not adjacent.
        """
        if self.channel_stride != 1:
            return 1
        return common_factor(self.dtype.lanes, self.offset, *(stride for _, stride in self._row_runs()))

    @cached_property
    def width(self) -> int:
        """The most channels that one aligned access can move without passing the end of a row."""
        return common_factor(self.alignment, self.channels)

    @property
    def innermost_axis(self) -> int:
        """The axis, other than the batch, along which elements lie closest."""
        long_axes = [axis for axis in range(1, len(self.shape)) if self.shape[axis] != 1]
        return min(long_axes, key=lambda axis: abs(typical(self.strides[axis])), default=1)

    def has_cells_of(self, other: "Tensor") -> bool:
        """Whether they are one view of one memory, but for axes of one cell."""

        def cells(tensor: Tensor) -> object:
            axes = zip(tensor.shape[1:], tensor.strides[1:], strict=True)
            return tensor.storage, tensor.offset, [axis for axis in axes if axis[0] != 1]

        return cells(self) == cells(other)

    def named(self, parameter: str, first_axis: str = "sample") -> "Tensor":
        """Its offsets, and those of its views, will call its strides after this parameter of a kernel."""
        rank = len(self.shape)
        spatial = "zyx"[5 - rank :] if rank <= 5 else [f"axis{axis}" for axis in range(2, rank)]
        axes = list(zip([first_axis, "channel", *spatial], self.shape, self.strides, strict=False))
        names: dict[int, str] = {}
        # An axis of one cell may repeat another's stride.
        for axis, _, stride in [axes[0], *sorted(axes[1:], key=lambda axis: axis[1] == 1)]:
            if stride not in (0, 1):
                names.setdefault(stride, f"{parameter}_{axis}_stride".upper())
        counts = ((self.pixels, f"{parameter}_pixels".upper()),) * (rank > 3 and is_open(self.pixels))
        return replace(self, stride_names=tuple(names.items()), count_names=counts)

    def stride(self, elements: int) -> Size:
        """A distance in this tensor, by its name. A view that splits an axis has a multiple of one."""
        if self.is_large and elements not in (0, 1):
            return total(dict(self.stride_names).get(elements, f"i64({elements})"))
        for stride, name in sorted(self.stride_names, key=lambda pair: -abs(typical(pair[0]))):
            if elements == stride * (times := typical(elements) // (typical(stride) or 1)):
                return total((name, times))
        return Size.of(elements)

    def at(self, row: Index = "row", channel: Index = "channel") -> Size:
        """The offset of one element."""
        if self.is_large and self.pixels > limits.LAUNCH_ELEMENTS:
            raise SpecError(f"{self} has too many cells beside its innermost axis; the limit is 2^30")
        sizes, strides = zip(*self._row_runs(), strict=True)
        named = {count: Size.of(count).alias(name) for count, name in self.count_names if is_open(count)}
        rows = zip(
            digits(row, (named.get(size, size) for size in sizes)), map(self.stride, strides), strict=True
        )
        return total(
            *reversed(list(rows)), (channel, self.stride(self.strides[1]) if self.channels != 1 else 0)
        )

    def index(self, *coordinates: Index) -> Size:
        """The offset of one element, from a coordinate for each axis."""
        return total(*zip(coordinates, map(self.stride, self.strides), strict=True))

    def transposed(self, axes: Sequence[int]) -> "Tensor":
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def with_channel_axis(self, axis: int) -> "Tensor":
        """The same memory, with one axis moved to where the channels are. It has three axes or more."""
        grown = self
        while len(grown.shape) < 3:
            grown = replace(grown, shape=(*grown.shape, 1), strides=(*grown.strides, 0))
        return grown.transposed([0, axis, *(a for a in range(1, len(grown.shape)) if a != axis)])

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> "Tensor":
        shape, strides = list(self.shape), list(self.strides)
        offset = extent(self.offset + start * strides[axis])
        shape[axis], strides[axis] = size, strides[axis] * step
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Shape) -> "Tensor":
        axes = zip(self.shape, shape, self.strides, strict=True)
        strides = tuple(stride if have == want else 0 for have, want, stride in axes)
        return replace(self, shape=shape, strides=strides)

    def __str__(self) -> str:
        for layout in Layout:
            if self.strides == strides_of(self.shape, layout.order(len(self.shape))):
                return f"{show(self.shape[1:]) or 1} {self.dtype} {layout}"
        return f"{show(self.shape[1:]) or 1} {self.dtype} with strides ({', '.join(map(str, self.strides))})"

    def _row_runs(self) -> list[tuple[int, int]]:
        """The size and stride of each evenly spaced run of row axes, innermost first.

        The last takes in the batch, so its size is open and given as 0.
        """
        spatial = [axis for axis in zip(self.sizes, self.strides[2:], strict=True) if axis[0] != 1]
        runs: list[tuple[int, int]] = []
        for size, stride in [*reversed(spatial), (0, self.strides[0])]:
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        return runs
