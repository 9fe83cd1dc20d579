"""Running a program's launches on a device."""

import copy
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from convgen.ir.dtypes import Array
from convgen.ir.named_sizes import Values
from convgen.ir.open_extents import with_extents
from convgen.ir.shapes import Shape
from convgen.ir.size import Size
from convgen.nvrtc import Binary
from convgen.program.records import (
    PACKING,
    Argument,
    Buffer,
    Divisor,
    Group,
    Pointer,
    Program,
    Region,
    Role,
    per_sample,
)
from convgen.runtime.device import Device
from convgen.runtime.extents import ExtentFinder, Extents
from convgen.runtime.rows import Rows
from convgen.runtime.sharing import Upload, uploaded


@dataclass(frozen=True)
class Chunk:
    """As many samples as one run of the launches takes, and where their buffers lie."""

    batch: int
    addresses: Mapping[str, int]
    start: int = 0  # the samples that earlier chunks took


# In one piece, or by buffer. Executors that are given the same array for a buffer share it on the device.
PackedWeights = Array | Mapping[str, Array]

# Called after each group, with a function that reads its results.
Observer = Callable[[Group, Callable[[Region], Array]], None]


class Executor:
    """A program whose kernels and weights are on a device, until nothing refers to it any more."""

    def __init__(self, program: Program, binary: Binary, weights: PackedWeights, device: Device) -> None:
        self.program, self.device = program, device
        self.extents = ExtentFinder(program)
        self.edges = program.edges
        self._weights = {}
        self._dying = _by_last_group(program)
        self._owner: Executor | None = None  # of the kernels and weights, if not this one
        with ExitStack() as owned:
            units = {launch.kernel: binary.of(launch.kernel) for launch in program.launches}
            loaded = {}
            for key, unit in {id(unit): unit for unit in units.values()}.items():
                loaded[key] = device.load(unit)
                owned.callback(device.unload, loaded[key])
            self._modules = {kernel: loaded[id(unit)] for kernel, unit in units.items()}
            uploads: list[Upload] = []
            owned.callback(uploads.clear)  # only after a GPU's executor has waited for its queued work
            for buffer in program.buffers.values():
                if buffer.role is Role.WEIGHTS:
                    uploads.append(uploaded(_bytes_of(buffer, weights), device))
                    self._weights[buffer.name] = uploads[-1].address
            self._owned = owned.pop_all()
        # At exit the driver frees everything itself, and may already be gone.
        weakref.finalize(self, self._owned.close).atexit = False

    def at(self, values: Values) -> Self:
        """The same kernels and weights, with a number for each named size."""
        if not self.program.sizes:
            return self
        sized = copy.copy(self)
        sized.program, sized._owner = self.program.at(values), self
        sized._dying = _by_last_group(sized.program)
        return sized

    def run_host(
        self, inputs: Mapping[str, Array], observe: Observer | None = None, live: Sequence[Array] = ()
    ) -> dict[str, Array]:
        """Host arrays in, and new host arrays out. `live` has the bytes of each live weight."""
        if self._owner:
            return self._owner.run_host(inputs, observe, live)
        program, device = self.program, self.device
        extents = self.extents.require({name: array.shape for name, array in inputs.items()})
        batch, values = extents.sizes[0], self.extents.values_of(extents)
        with ExitStack() as cleanup:
            edges, weights = {}, dict(zip(self.edges[len(extents.shapes) :], live, strict=True))
            for name, size in zip(self.edges, extents.bytes, strict=True):
                edges[name] = device.allocate(weights[name].size if name in weights else size)
                cleanup.callback(device.free, edges[name])
            for name, data in weights.items():
                device.write(edges[name], data)
            for name, region in program.inputs.items():
                in_order = region.dtype.store(inputs[name]).transpose(program.layout.order(len(region.shape)))
                device.write(
                    edges[region.start.buffer], np.ascontiguousarray(in_order).reshape(-1).view(np.uint8)
                )
            self.run_edges(edges, extents, observe)
            return {
                name: self.read(with_extents(region, lambda size: size(**values)), Chunk(batch, edges))
                for name, region in program.outputs.items()
            }

    def run_edges(self, edges: Mapping[str, int], extents: Extents, observe: Observer | None) -> None:
        """Fills the outputs' buffers from the inputs', and waits for that."""
        sized, batch = self.at(self.extents.values_of(extents)), extents.sizes[0]
        with self.device.workspace(sized.program, min(batch, extents.max_batch)) as workspace:
            for chunk in sized.chunks(edges, workspace, batch):
                sized.run_chunk(chunk, observe)

    def chunks(self, edges: Mapping[str, int], workspace: Mapping[str, int], batch: int) -> Iterator[Chunk]:
        program = self.program
        for first in range(0, batch, program.max_batch):
            moved = {
                name: address + per_sample(program.buffers[name].size)() * first
                for name, address in edges.items()
            }
            yield Chunk(min(batch - first, program.max_batch), {**self._weights, **workspace, **moved}, first)

    def run_chunk(self, chunk: Chunk, observe: Observer | None = None) -> None:
        device = self.device
        for buffer in self.program.buffers.values():
            if buffer.role is Role.ZEROED:
                device.zero(chunk.addresses[buffer.name], buffer.size(batch=chunk.batch))
        for index, group in enumerate(self.program.groups):
            self.run_group(group, chunk, device.sm_count)
            if observe and group.family != PACKING:
                observe(group, partial(self.read, chunk=chunk))
            for buffer in self._dying[index]:
                device.retire(chunk.addresses[buffer.name], buffer.size(batch=chunk.batch))

    def run_group(self, group: Group, chunk: Chunk, sm_count: int) -> None:
        """Persistent kernels are launched as if the device had `sm_count` SMs."""
        for launch in group.launches:
            parameters = [self._encode(argument, chunk, sm_count) for argument in launch.arguments]
            blocks = launch.grid(batch=chunk.batch, sm_count=sm_count)
            self.device.launch(self._modules[launch.kernel], launch, blocks, parameters)

    def read(self, region: Region, chunk: Chunk) -> Array:
        address, shape = self._locate(region, chunk)
        if chunk.batch == 0:
            return np.empty(shape, region.dtype.numpy)
        rows = Rows.covering(region, shape)
        return rows.tensor(self.device.read_rows(address, rows), region, shape)

    def write(self, region: Region, chunk: Chunk, values: Array) -> None:
        """What lies in the region's gaps stays."""
        address, shape = self._locate(region, chunk)
        rows = Rows.covering(region, shape)
        data = self.device.read_rows(address, rows)
        rows.tensor(data, region, shape)[...] = region.dtype.store(values)
        self.device.write_rows(address, rows, data)

    def _locate(self, region: Region, chunk: Chunk) -> tuple[int, Shape]:
        shape = self.program.shape_of(region, chunk.batch)
        return chunk.addresses[region.start.buffer] + region.start.offset, shape

    def _encode(self, argument: Argument, chunk: Chunk, sm_count: int) -> bytes:
        if isinstance(argument, Size):
            return struct.pack("<i", argument(batch=chunk.batch, sm_count=sm_count, chunk_start=chunk.start))
        if isinstance(argument, Divisor):
            return struct.pack(
                "<iII", *Divisor.fields(argument.divisor(batch=chunk.batch, sm_count=sm_count))
            )
        if isinstance(argument, Pointer):
            return struct.pack("<Q", chunk.addresses[argument.buffer] + argument.offset)
        sizes = [size(batch=chunk.batch, sm_count=sm_count) for size in argument.sizes]
        return self.device.encode(
            argument, chunk.addresses[argument.base.buffer] + argument.base.offset, sizes
        )


def _by_last_group(program: Program) -> dict[int, list[Buffer]]:
    dying = defaultdict(list)
    for buffer in program.buffers.values():
        if buffer.role is Role.WORKSPACE:
            dying[buffer.last_group].append(buffer)
    return dying


def _bytes_of(buffer: Buffer, weights: PackedWeights) -> Array:
    if isinstance(weights, Mapping):
        return weights[buffer.name]
    return weights[int(buffer.offset) :][: int(buffer.size)]
