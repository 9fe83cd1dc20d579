"""The host code that launches a program from C, and its header."""

from dataclasses import dataclass
from functools import cached_property

from convgen.emit.render import render
from convgen.ir.size import Size
from convgen.program.records import ALIGNMENT, Divisor, Pointer, Program, Region, Role, TensorMap
from convgen.program.target import target_named


def launcher_text(program: Program) -> str:
    return render("export/launcher.cu.j2", program=program, host=_Host(program), alignment=ALIGNMENT)


def header_text(program: Program) -> str:
    return render("export/net.h.j2", program=program, host=_Host(program), alignment=ALIGNMENT)


def nvcc_options(arch: str) -> str:
    """An architecture's own instructions have no portable PTX, which a plain -arch would also try to make."""
    target = target_named(arch)
    code = target.instruction_set
    own = f"-gencode arch={code.replace('sm_', 'compute_')},code={code}"
    return "-std=c++17 " + (own if target.features.own_instruction_set else f"-arch={code}")


@dataclass(frozen=True)
class _Edge:
    """An input or an output. A user's name for it may be any text, so in C it goes by its position."""

    parameter: str
    name: str
    region: Region
    bytes: Size
    written: bool


@dataclass(frozen=True)
class _Host:
    """A program in the terms of C."""

    program: Program

    @cached_property
    def edges(self) -> list[_Edge]:
        program = self.program
        return [
            _Edge(
                f"{role}_{position}" if len(regions) > 1 else role,
                name,
                region,
                program.buffers[region.start.buffer].size,
                role is Role.OUTPUT,
            )
            for role, regions in ((Role.INPUT, program.inputs), (Role.OUTPUT, program.outputs))
            for position, (name, region) in enumerate(regions.items())
        ]

    @property
    def nvcc_options(self) -> str:
        return nvcc_options(self.program.arch)

    @property
    def capability(self) -> int:
        return target_named(self.program.arch).capability

    @property
    def shared_bytes(self) -> dict[str, int]:
        """Of each kernel that has dynamic shared memory."""
        return {launch.kernel: launch.shared_bytes for launch in self.program.launches if launch.shared_bytes}

    @property
    def has_maps(self) -> bool:
        arguments = (argument for launch in self.program.launches for argument in launch.arguments)
        return any(isinstance(argument, TensorMap) for argument in arguments)

    @staticmethod
    def is_map(argument: object) -> bool:
        return isinstance(argument, TensorMap)

    def expression(self, value: Pointer | Divisor | Size) -> str:
        """In terms of `sm_count`, a chunk's `batch` and edges, and the `slots` of the workspace."""
        if isinstance(value, Divisor):
            return f"divisor_of({value.divisor})"
        return self._address(value) if isinstance(value, Pointer) else str(value)

    def in_slots(self, size: Size) -> Size:
        return self.at_batch(size, "slots")

    @staticmethod
    def at_batch(size: Size, batch: str) -> Size:
        return size.given(batch=Size.named(batch))

    def _address(self, pointer: Pointer) -> str:
        buffer = self.program.buffers[pointer.buffer]
        if buffer.role in (Role.INPUT, Role.OUTPUT):
            base = next(edge.parameter for edge in self.edges if edge.region.start.buffer == buffer.name)
        else:
            base = "weights" if buffer.role is Role.WEIGHTS else "workspace"
        offset = self.in_slots(buffer.offset + pointer.offset)
        return f"{base} + {offset}" if offset else base
