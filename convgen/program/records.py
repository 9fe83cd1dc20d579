"""A compiled net as plain data: its buffers, and the launches that fill them.

The Python launcher, the C launcher, the manifest and the reports all read this one record.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import cached_property, reduce
from typing import Annotated, Generic, TypeVar

from pydantic import PlainSerializer, PlainValidator

from convgen.ir.dtypes import DType
from convgen.ir.shapes import UNBOUNDED, Layout, Range, Shape
from convgen.ir.size import BATCH, Size, maximum, minimum
from convgen.ir.weight import Weight

ALIGNMENT = 256
SM_COUNT = Size.named("sm_count", least=1)  # of the GPU that runs the net


def persistent_grid(tiles: Size, blocks_per_sm: int) -> Size:
    """No more blocks than the GPU holds at once. Each takes tile after tile."""
    return minimum(tiles, SM_COUNT * blocks_per_sm)


def _read_size(stored: object) -> Size:
    return Size.parse(str(stored), (BATCH, SM_COUNT))


def _stored_size(size: Size) -> int | str:
    return int(size) if size.is_constant else str(size)


# In a manifest, a size is a number or its text.
_Size = Annotated[Size, PlainValidator(_read_size), PlainSerializer(_stored_size)]


@dataclass(frozen=True)
class Pointer:
    buffer: str
    offset: int = 0  # in bytes


class MapType(IntEnum):
    """CUtensorMapDataType."""

    FLOAT16 = 6
    FLOAT32 = 7
    BFLOAT16 = 9
    TFLOAT32 = 11


Base = TypeVar("Base")


@dataclass(frozen=True)
class TensorMap(Generic[Base]):
    """The arguments of cuTensorMapEncodeTiled, or of cuTensorMapEncodeIm2col when it has corners.

    Sequences run from the innermost axis outwards. There is no interleave, and the fill is zeros.
    """

    base: Base
    data_type: MapType
    sizes: tuple[_Size, ...]
    strides: Shape  # in bytes, for every axis but the innermost
    box: Shape  # im2col: channels per pixel, then pixels per column
    element_strides: Shape
    swizzle: int  # CUtensorMapSwizzle: 0 for none, then 32, 64 and 128 bytes
    l2_promotion: int = 2  # CUtensorMapL2promotion: 0 for none, then 64, 128 and 256 bytes
    lower_corner: Shape = ()
    upper_corner: Shape = ()


Argument = Pointer | TensorMap[Pointer] | _Size  # passed as 8, 128 and 4 bytes


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: _Size  # all on x, the only axis that can pass 65,535
    threads: int
    shared_bytes: int  # dynamic
    arguments: tuple[Argument, ...]
    overlaps: bool  # may start before the launch ahead of it ends; the kernel waits for it

    @property
    def is_persistent(self) -> bool:
        return str(SM_COUNT) in self.grid.names

    def tiles(self, batch: int) -> int:
        """The blocks that it would have if each took one tile."""
        return self.grid(batch=batch, sm_count=2**31)


class Role(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHTS = "weights"
    WORKSPACE = "workspace"
    ZEROED = "zeroed"  # a part of the workspace that every run clears first


@dataclass(frozen=True)
class Buffer:
    name: str
    role: Role
    size: _Size  # in bytes
    offset: _Size  # in bytes, into the workspace or the packed weights
    last_group: int  # the last that touches it; its memory may then be given to another


@dataclass(frozen=True)
class Region:
    """Where a tensor lies."""

    start: Pointer
    shape: Shape
    strides: Shape  # in elements
    dtype: DType


@dataclass(frozen=True)
class Packed:
    """An array that a kernel reads from the packed weights."""

    recipe: Weight
    dtype: DType  # tfloat32 is rounded when it is packed


@dataclass(frozen=True)
class Group:
    """Layers that were fused, and the launches that compute them."""

    name: str
    layers: tuple[str, ...]  # of the spec; none for a copy that lowering added
    holds: str  # the node of the spec's graph whose value it gives
    rewrites_weights: bool  # its weights are rounded after some arithmetic, as when batch norm is folded
    family: str
    schedule: dict[str, int]
    reason: str
    result: Region
    launches: tuple[Launch, ...]

    @property
    def buffers(self) -> set[str]:
        """Those that its launches point into."""
        arguments = (argument for launch in self.launches for argument in launch.arguments)
        return {
            (a if isinstance(a, Pointer) else a.base).buffer for a in arguments if not isinstance(a, Size)
        }


@dataclass(frozen=True)
class Program:
    name: str
    arch: str
    layout: Layout
    batch: int  # the spec's; it chose the schedules
    fixed_batch: bool  # then shapes are final, and every Size is taken at a batch of 1
    max_batch: int  # a larger batch runs in chunks of this size
    inputs: dict[str, Region]
    outputs: dict[str, Region]
    buffers: dict[str, Buffer]
    weights: dict[str, Packed]  # by the name of the buffer
    groups: tuple[Group, ...]
    batches: Range = UNBOUNDED  # that a call may have, unless the batch is fixed
    spreads_nans: bool = False  # as kernels of 0.1.0 do, where they multiply a cell by zero

    @property
    def launches(self) -> Iterator[Launch]:
        for group in self.groups:
            yield from group.launches

    def takes(self, name: str, shape: Shape) -> bool:
        """Whether an input may have this shape. With a batch of 0, nothing runs."""
        wanted = self.inputs[name].shape
        if self.fixed_batch or not shape:
            return shape == wanted
        return shape[1:] == wanted[1:] and (shape[0] in self.batches or not shape[0])

    @property
    def launch_batch(self) -> int:
        """The batch that the first launches see when the net runs at the spec's."""
        return 1 if self.fixed_batch else min(self.batch, self.max_batch)

    @cached_property
    def weights_bytes(self) -> int:
        return int(self._extent(Role.WEIGHTS))

    @cached_property
    def workspace(self) -> Size:
        """In bytes, for one chunk."""
        return self._extent(Role.ZEROED, Role.WORKSPACE)

    @cached_property
    def zeroed(self) -> Size:
        """How much of the workspace, from its start, is cleared before each chunk."""
        return self._extent(Role.ZEROED)

    def workspace_bytes(self, batch: int) -> int:
        return self.workspace(batch=min(batch, self.max_batch))

    def zeroed_bytes(self, batch: int) -> int:
        return self.zeroed(batch=min(batch, self.max_batch))

    def _extent(self, *roles: Role) -> Size:
        """The bytes from offset 0 to the end of the last buffer in these roles."""
        ends = {buffer.offset + buffer.size for buffer in self.buffers.values() if buffer.role in roles}
        return reduce(maximum, ends, Size.of(0))
