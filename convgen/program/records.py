"""A compiled net as plain data: its buffers, and the launches that fill them.

The Python launcher, the C launcher, the manifest and the reports all read this one record.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from functools import cached_property, reduce
from typing import Generic, NamedTuple, TypeVar

from convgen.ir.dtypes import DType
from convgen.ir.named_sizes import NO_NAMES, SM_COUNT, NamedSizes, StoredExtent, StoredSize, Values
from convgen.ir.open_extents import with_extents
from convgen.ir.shapes import UNBOUNDED, Layout, Range, Shape, is_open, round_up
from convgen.ir.size import BATCH, Size, maximum, minimum
from convgen.ir.weight import Weight

ALIGNMENT = 256
PACKING = "packing"  # the name and the family of the group that packs live weights

StoredShape = tuple[StoredExtent, ...]


def persistent_grid(tiles: Size, blocks_per_sm: int) -> Size:
    """No more blocks than the GPU holds at once. Each takes tile after tile."""
    return minimum(tiles, SM_COUNT * blocks_per_sm)


def per_sample(size: Size) -> Size:
    """Of a size or an offset in memory, the bytes that each sample adds."""
    return (size - size.given(batch=0)) // BATCH


@dataclass(frozen=True)
class Pointer:
    buffer: str
    offset: StoredExtent = 0  # in bytes


@dataclass(frozen=True)
class Divisor:
    """An int by which a kernel divides. See templates/device/divisor.cuh.j2."""

    divisor: StoredSize

    @staticmethod
    def fields(value: int) -> tuple[int, int, int]:
        """The value, the multiplier and the shift."""
        shift = max(value - 1, 0).bit_length()
        return value, (2**32 * (2**shift - value) // value + 1 if value > 0 else 0), shift


class MapType(IntEnum):
    """CUtensorMapDataType."""

    UINT8 = 0
    FLOAT16 = 6
    FLOAT32 = 7
    BFLOAT16 = 9
    TFLOAT32 = 11


Base = TypeVar("Base")
T = TypeVar("T")


@dataclass(frozen=True)
class TensorMap(Generic[Base]):
    """The arguments of cuTensorMapEncodeTiled, or of cuTensorMapEncodeIm2col when it has corners.

    Sequences run from the innermost axis outwards. There is no interleave, and the fill is zeros.
    """

    base: Base
    data_type: MapType
    sizes: tuple[StoredSize, ...]
    strides: StoredShape  # in bytes, for every axis but the innermost
    box: Shape  # im2col: channels per pixel, then pixels per column
    element_strides: Shape
    swizzle: int  # CUtensorMapSwizzle: 0 for none, then 32, 64 and 128 bytes
    l2_promotion: int = 2  # CUtensorMapL2promotion: 0 for none, then 64, 128 and 256 bytes
    lower_corner: StoredShape = ()
    upper_corner: StoredShape = ()


Argument = Pointer | TensorMap[Pointer] | Divisor | StoredSize  # passed as 8, 128, 12 and 4 bytes


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: StoredSize  # all on x, the only axis that can pass 65,535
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
    CARRIED = (
        "carried"  # the head of the workspace, which lasts from chunk to chunk and is as large for any batch
    )
    ZEROED = "zeroed"  # a part of the workspace that every run clears first
    LIVE = "live"  # a tensor of weights that comes with each call. It has a size of 0, so no chunk moves it

    @property
    def is_in_workspace(self) -> bool:
        return self in (Role.WORKSPACE, Role.CARRIED, Role.ZEROED)


@dataclass(frozen=True)
class Buffer:
    name: str
    role: Role
    size: StoredSize  # in bytes
    offset: StoredSize  # in bytes, into the workspace or the packed weights
    last_group: int  # the last that touches it; its memory may then be given to another


@dataclass(frozen=True)
class Region:
    """Where a tensor lies."""

    start: Pointer
    shape: StoredShape
    strides: StoredShape  # in elements
    dtype: DType
    batched: bool = True  # or else it is summed over an open batch, and its shape is final


@dataclass(frozen=True)
class Packed:
    """An array that a kernel reads from the packed weights."""

    recipe: Weight
    dtype: DType  # tfloat32 is rounded when it is packed


class Strided(NamedTuple):
    """How a live tensor lies."""

    dtype: str  # as NumPy names it
    shape: Shape
    strides: Shape  # in elements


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
    also: dict[str, Region] = field(default_factory=dict)  # earlier values that it stores, by their nodes
    gives_moments: bool = False  # then it `holds` a norm, and gives only the scales and shifts of that

    @property
    def results(self) -> list["Group"]:
        """It, as if it gave one result alone: once for each, with the layers up to that."""
        earlier = (
            replace(
                self,
                name=name,
                holds=name,
                result=region,
                layers=self._layers_to(name),
                also={},
                gives_moments=False,
            )
            for name, region in self.also.items()
        )
        return [*earlier, self]

    def _layers_to(self, name: str) -> tuple[str, ...]:
        return self.layers[: self.layers.index(name) + 1] if name in self.layers else ()

    @property
    def buffers(self) -> set[str]:
        """Those that its launches point into."""
        arguments = (argument for launch in self.launches for argument in launch.arguments)
        places = (a.base if isinstance(a, TensorMap) else a for a in arguments)
        return {place.buffer for place in places if isinstance(place, Pointer)}


@dataclass(frozen=True)
class Program:
    name: str
    arch: str
    layout: Layout
    batch: int  # the spec's; it chose the schedules
    fixed_batch: bool  # then shapes are final, and every Size is taken at a batch of 1
    max_batch: StoredExtent  # a larger batch runs in chunks of this size
    inputs: dict[str, Region]
    outputs: dict[str, Region]
    buffers: dict[str, Buffer]
    weights: dict[str, Packed]  # by the name of the buffer
    groups: tuple[Group, ...]
    batches: Range = UNBOUNDED  # that a call may have, unless the batch is fixed
    spreads_nans: bool = False  # as kernels of 0.1.0 do, where they multiply a cell by zero
    sizes: NamedSizes = NO_NAMES
    slots_end: StoredSize | None = None  # of the workspace, where named sizes or live weights divide it

    def at(self, values: Values) -> "Program":
        """With a number for each named size. Only the batch and the GPU's SM count stay open."""
        if not self.sizes:
            return self
        self.sizes.require(values)

        def given(size: Size) -> Size:
            return size.given(**values)

        def fixed(record: T) -> T:
            return with_extents(record, lambda size: int(given(size)))

        def argument(a: Argument) -> Argument:
            if isinstance(a, TensorMap):
                return fixed(replace(a, sizes=tuple(map(given, a.sizes))))
            return fixed(a) if isinstance(a, Pointer) else with_extents(a, given)

        def launch(old: Launch) -> Launch:
            return replace(old, grid=given(old.grid), arguments=tuple(map(argument, old.arguments)))

        return replace(
            self,
            max_batch=fixed(self.max_batch),
            inputs={name: fixed(region) for name, region in self.inputs.items()},
            outputs={name: fixed(region) for name, region in self.outputs.items()},
            buffers={name: with_extents(buffer, given) for name, buffer in self.buffers.items()},
            groups=tuple(
                replace(
                    g,
                    result=fixed(g.result),
                    launches=tuple(map(launch, g.launches)),
                    also={name: fixed(region) for name, region in g.also.items()},
                )
                for g in self.groups
            ),
            sizes=NO_NAMES,
            slots_end=self.slots_end and given(self.slots_end),
        )

    @cached_property
    def typical(self) -> "Program":
        return self.at(self.sizes.typical)

    def sizes_in(self, shapes: Mapping[str, Shape]) -> Values:
        """What such inputs give the named sizes. A SpecError if they break a promise or a rule."""
        return self.sizes.values_in({name: region.shape for name, region in self.inputs.items()}, shapes)

    @property
    def edges(self) -> list[str]:
        """The buffers that a call brings: the inputs, the outputs, and then any live weights."""
        tensors = [region.start.buffer for region in (*self.inputs.values(), *self.outputs.values())]
        return tensors + [name for name, buffer in self.buffers.items() if buffer.role is Role.LIVE]

    @property
    def launches(self) -> Iterator[Launch]:
        for group in self.groups:
            yield from group.launches

    def takes(self, name: str, shape: Shape) -> bool:
        """Whether an input may have this shape, open axes aside. With a batch of 0, nothing runs."""
        if len(shape) != len(axes := self.inputs[name].shape):
            return False
        wanted = tuple(have if is_open(want) else want for have, want in zip(shape, axes, strict=True))
        if self.fixed_batch or not shape:
            return shape == wanted
        return shape[1:] == wanted[1:] and (shape[0] in self.batches or not shape[0])

    def follows_batch(self, region: Region) -> bool:
        return region.batched and not self.fixed_batch

    def shape_of(self, region: Region, batch: int) -> Shape:
        return (batch, *region.shape[1:]) if self.follows_batch(region) else region.shape

    @cached_property
    def sums_batch(self) -> bool:
        """Then it refuses a batch of 0, at which nothing would run to fill such an output."""
        return not all(region.batched for region in self.outputs.values())

    @property
    def launch_batch(self) -> int:
        """The batch that the first launches see when the net runs at the spec's."""
        return 1 if self.fixed_batch else min(self.batch, self.max_batch)

    @cached_property
    def weights_bytes(self) -> int:
        return int(self._end_of_last(Role.WEIGHTS))

    @cached_property
    def workspace(self) -> Size:
        """In bytes, for one chunk."""
        if self.slots_end:
            return self.slots_end
        ends = dict.fromkeys(b.offset + b.size for b in self.buffers.values() if b.role is Role.WORKSPACE)
        return reduce(maximum, ends) if ends else self.zeroed + self.carried_bytes

    @cached_property
    def carried_bytes(self) -> int:
        return round_up(int(self._end_of_last(Role.CARRIED)), ALIGNMENT)

    @cached_property
    def zeroed(self) -> Size:
        """How much of the workspace, after what is carried, is cleared before each chunk."""
        end = self._end_of_last(Role.ZEROED)
        return end and end - self.carried_bytes

    def workspace_bytes(self, batch: int) -> int:
        return self.workspace(batch=min(batch, self.max_batch))

    def zeroed_bytes(self, batch: int) -> int:
        return self.zeroed(batch=min(batch, self.max_batch))

    def _end_of_last(self, role: Role) -> Size:
        """For a role whose buffers lie one after another."""
        ends = (b.offset + b.size for b in reversed(self.buffers.values()) if b.role is role)
        return next(ends, Size.of(0))
