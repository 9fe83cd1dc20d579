"""A folder built by nvcc, and the work that its launcher and the Python executor each give a device."""

import hashlib
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace

import numpy as np

from convgen.api import read_model
from convgen.compiler.driver import lower_model
from convgen.emit.c_launcher import nvcc_options
from convgen.export.folder import write_folder
from convgen.ir.size import Size
from convgen.nvrtc import Binary
from convgen.program.records import Divisor, Pointer, Program, Role
from convgen.program.target import target_named
from convgen.runtime.executor import Executor
from convgen.runtime.gpu.device import workspace_addresses
from tests.export.standin_runtime import Runtime, run

STREAM = 0x5EED
GAP = 1 << 44  # between the addresses of the caller's arrays
LARGE_TENSOR_BIT = 1 << 21


class Recorder:
    """A device that runs nothing, and lists the work that it is given."""

    def __init__(self, sm_count=132):
        self.sm_count, self.work = sm_count, []

    def encode(self, tensor_map, address, sizes):
        fields = (replace(tensor_map, base=None, sizes=()), address, tuple(sizes))
        words = np.frombuffer(hashlib.shake_128(repr(fields).encode()).digest(128), np.uint64)
        return (words | np.uint64(LARGE_TENSOR_BIT)).tobytes()

    def launch(self, module, launch, blocks, parameters):
        geometry = (blocks, launch.threads, launch.shared_bytes, launch.overlaps)
        self.work.append((launch.kernel, geometry, list(parameters)))

    def zero(self, address, size):
        self.work.append(("zero", address, size))

    def ignore(self, *arguments):
        return 0

    allocate = free = write = retire = load = unload = ignore


@dataclass
class Export:
    program: Program
    library: object
    folder: object
    sizes: tuple = ()  # that follow the batch

    def at(self, values):
        return replace(self, program=self.program.at(values), sizes=tuple(values.values()))

    @property
    def edges(self):
        return [
            region.start.buffer for region in (*self.program.inputs.values(), *self.program.outputs.values())
        ]

    @property
    def pointers(self):
        """Weights, each input and output, and the workspace."""
        return [GAP * (index + 1) for index in range(len(self.edges) + 2)]

    def runtime(self, sm_count=132, **options):
        sizes = {
            launch.kernel: [
                {Pointer: 8, Size: 4, Divisor: 12}.get(type(argument), 128) for argument in launch.arguments
            ]
            for launch in self.program.launches
        }
        return Runtime(self.library, Recorder(sm_count), sizes.__getitem__, **options)

    def run(self, batch, pointers=None):
        function = getattr(self.library, f"{self.program.name}_run")
        return function(
            *map(c_void_p, pointers or self.pointers), c_int(batch), *self.sizes, c_void_p(STREAM)
        )

    def bytes(self, what, *batch):
        function = getattr(self.library, f"{self.program.name}_{what}_bytes")
        function.restype = c_size_t
        return function(*batch, *self.sizes)

    def python_work(self, batch, sm_count=132):
        program, device = self.program, Recorder(sm_count)
        weights, *edges, workspace = self.pointers
        packed = {b.name: weights + int(b.offset) for b in program.buffers.values() if b.role is Role.WEIGHTS}
        executor = Executor(program, Binary(program.arch, "", b"", ""), np.zeros(0), device)
        addresses = packed | workspace_addresses(program, batch, workspace)
        for chunk in executor.chunks(dict(zip(self.edges, edges, strict=True)), addresses, batch):
            executor.run_chunk(chunk)
        return device.work


def build(parent, name, spec, arch, *more):
    """The program and its object file. nvcc must have nothing to warn of."""
    made = lower_model(read_model({**spec, "name": name}), None, target_named(arch))
    folder = write_folder(parent, made.spec.tables, made.program, made.source, None)
    options = (*nvcc_options(arch).split(), "-Xcompiler=-fPIC,-Wall,-Wextra", *more)
    assert run("nvcc", *options, "-c", folder / f"{name}.cu", "-o", folder / "net.o") == ""
    return made.program, folder


def assert_same_work(export, batch, sm_count=132):
    runtime = export.runtime(sm_count)
    assert export.run(export.program.batch if export.program.fixed_batch else batch) == 0, runtime.errors
    assert runtime.streams == {STREAM}
    # C clears the whole zeroed region at once, where Python clears it buffer by buffer.
    actual, cleared = iter(runtime.device.work), None
    for step in export.python_work(batch, sm_count):
        if step[0] == "zero":
            cleared = cleared or next(actual)
            assert cleared == (
                "zero",
                export.pointers[-1] + export.program.carried_bytes,
                export.program.zeroed_bytes(batch),
            )
            assert cleared[1] <= step[1] <= step[1] + step[2] <= cleared[1] + cleared[2]
        else:
            assert next(actual) == step
            cleared = None
    assert next(actual, None) is None
