"""What `net.kernels` lists."""

from dataclasses import dataclass, field

from convgen.nvrtc import Binary
from convgen.program.records import Program


@dataclass(frozen=True)
class Kernel:
    """One launch, at the spec's batch and its typical sizes."""

    name: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    registers: int
    spill_bytes: int
    family: str
    layers: tuple[str, ...]


def kernels_of(program: Program, binary: Binary, sm_count: int) -> list[Kernel]:
    program = program.typical
    return [
        Kernel(
            launch.kernel,
            binary.of(launch.kernel).ptx,
            binary.of(launch.kernel).cubin,
            (launch.grid(batch=program.launch_batch, sm_count=sm_count), 1, 1),
            (launch.threads, 1, 1),
            launch.shared_bytes,
            binary.usage(launch.kernel).registers,
            binary.usage(launch.kernel).spill_bytes,
            group.family,
            group.layers,
        )
        for group in program.groups
        for launch in group.launches
    ]
