"""A compiled net as plain data: its buffers, and the launches that fill them.

The Python launcher, the C launcher, the manifest and the reports all read this one record.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from typing import Generic, TypeVar

from convgen.ir.dtypes import DType
from convgen.ir.shapes import Layout, Shape, ceil_div
from convgen.ir.weight import Weight

ALIGNMENT = 256


@dataclass(frozen=True)
class Count:
    """A function of the batch: ceil((per_sample * batch + constant) / divisor) * times.

    With `per_sm`, it is at most that many for each of the GPU's SMs: the grid of a persistent kernel.
    """

    per_sample: int = 0
    constant: int = 0
    divisor: int = 1
    times: int = 1
    per_sm: int = 0

    def __call__(self, batch: int, sm_count: int) -> int:
        count = ceil_div(self.per_sample * batch + self.constant, self.divisor) * self.times
        return min(count, self.per_sm * sm_count) if self.per_sm else count

    def __mul__(self, factor: int) -> "Count":
        if self.divisor == 1:
            return replace(self, per_sample=self.per_sample * factor, constant=self.constant * factor)
        return replace(self, times=self.times * factor)

    def tiles(self, size: int) -> "Count":
        """How many tiles of a size cover this many items."""
        assert self.times == 1, "tile first, then multiply"
        return replace(self, divisor=self.divisor * size)

    def at_most_per_sm(self, blocks: int) -> "Count":
        return replace(self, per_sm=blocks)

    def __str__(self) -> str:
        terms = [f"{self.per_sample} * batch".removeprefix("1 * ")] if self.per_sample else []
        text = " + ".join(terms + [str(self.constant)] * (self.constant > 0 or not terms))
        if self.divisor > 1:
            text = f"ceil({text} / {self.divisor})"
        if self.times > 1:
            text += f" * {self.times}"
        return f"min({text}, {self.per_sm} * SMs)" if self.per_sm else text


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
    sizes: tuple[Count, ...]
    strides: Shape  # in bytes, for every axis but the innermost
    box: Shape  # im2col: channels per pixel, then pixels per column
    element_strides: Shape
    swizzle: int  # CUtensorMapSwizzle: 0 for none, then 32, 64 and 128 bytes
    l2_promotion: int = 2  # CUtensorMapL2promotion: 0 for none, then 64, 128 and 256 bytes
    lower_corner: Shape = ()
    upper_corner: Shape = ()


Argument = Pointer | Count | TensorMap[Pointer]  # passed as 8, 4 and 128 bytes


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: Count  # all on x, the only axis that can pass 65,535
    threads: int
    shared_bytes: int  # dynamic
    arguments: tuple[Argument, ...]
    overlaps: bool  # may start before the launch ahead of it ends; the kernel waits for it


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
    size: Count  # in bytes
    offset: Count  # in bytes, into the workspace or the packed weights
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
            (a if isinstance(a, Pointer) else a.base).buffer for a in arguments if not isinstance(a, Count)
        }


@dataclass(frozen=True)
class Program:
    name: str
    arch: str
    layout: Layout
    batch: int  # the spec's; it chose the schedules
    fixed_batch: bool  # then shapes are final, and every Count is taken at a batch of 1
    max_batch: int  # a larger batch runs in chunks of this size
    inputs: dict[str, Region]
    outputs: dict[str, Region]
    buffers: dict[str, Buffer]
    weights: dict[str, Packed]  # by the name of the buffer
    groups: tuple[Group, ...]

    @property
    def launches(self) -> Iterator[Launch]:
        for group in self.groups:
            yield from group.launches

    @property
    def launch_batch(self) -> int:
        """The batch that the first launches see when the net runs at the spec's."""
        return 1 if self.fixed_batch else min(self.batch, self.max_batch)

    def extent(self, *roles: Role) -> Count:
        """The bytes from offset 0 to the end of the last buffer in these roles."""
        ends = [(buffer.offset, buffer.size) for buffer in self.buffers.values() if buffer.role in roles]
        return Count(
            per_sample=max((start.per_sample + size.per_sample for start, size in ends), default=0),
            constant=max((start.constant + size.constant for start, size in ends), default=0),
        )

    @property
    def weights_bytes(self) -> int:
        return self.extent(Role.WEIGHTS).constant

    def zeroed_bytes(self, batch: int) -> int:
        """How much of the workspace, from its start, is cleared before each chunk."""
        return self.extent(Role.ZEROED).per_sample * min(batch, self.max_batch)

    def workspace_bytes(self, batch: int) -> int:
        return self.extent(Role.ZEROED, Role.WORKSPACE).per_sample * min(batch, self.max_batch)
