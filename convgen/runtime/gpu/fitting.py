"""Which plans suit a GPU, and which binary it can load."""

from dataclasses import replace

from convgen import nvrtc
from convgen.errors import CompileError, DeviceError
from convgen.nvrtc import Binary, compile_cuda
from convgen.program.records import Program
from convgen.program.target import TARGETS, Target
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.device import Gpu


def target_for(gpu: Gpu) -> Target:
    """The GPU's own target or, for one that convgen does not know, the newest whose plans it can run."""
    fitting = [
        target
        for target in TARGETS.values()
        if target.capability == gpu.capability
        or (
            target.capability < gpu.capability
            and not target.features.own_instruction_set
            and target.shared_bytes <= gpu.shared_bytes
        )
    ]
    if not fitting:
        raise DeviceError(
            f"{gpu.card} is sm_{gpu.capability}, and convgen needs {next(iter(TARGETS))} or later; "
            "use the device 'emulator'"
        )
    return fitting[-1]


def binary_for(gpu: Gpu, program: Program, source: str) -> Binary:
    """Refuses a program that was planned for a GPU with more than this one has."""
    misfit = (
        f"{program.name} was planned for {program.arch}, and {gpu.card} is sm_{gpu.capability}: {{}}; "
        f"plan it again with `convgen build SOURCE --arch {target_for(gpu).name}`, or compile(..., arch=None)"
    )
    shared_bytes = max((launch.shared_bytes for launch in program.launches), default=0)
    if shared_bytes > gpu.shared_bytes:
        raise DeviceError(misfit.format(f"it needs {shared_bytes:,} bytes of shared memory for a block"))

    try:
        return native_binary(gpu, source, f"{program.name}.cu")
    except CompileError as error:
        compile_cuda(source, program.arch, f"{program.name}.cu")  # raises if the fault is the source's own
        raise DeviceError(misfit.format("it uses instructions that this GPU lacks")) from error


def native_binary(gpu: Gpu, source: str, file_name: str) -> Binary:
    """A cubin for the GPU's real architecture, or PTX alone if the GPU is newer than NVRTC."""
    known = nvrtc.capabilities()
    native = gpu.capability in known
    require_driver(exactly=not native)
    dead_ends = {target.capability for target in TARGETS.values() if target.features.own_instruction_set}
    capability = gpu.capability if native else max(c for c in {*known} - dead_ends if c < gpu.capability)
    binary = compile_cuda(source, f"sm_{capability}", file_name)
    return binary if native else replace(binary, cubin=b"")


def require_driver(exactly: bool = False) -> None:
    """A cubin loads on any driver of NVRTC's major version. PTX needs one as new as NVRTC."""
    have, need = driver.version(), nvrtc.version()
    if have < (need if exactly else need[:1]):
        wanted = f"{need[0]}.{need[1] if exactly else 0}"
        raise DeviceError(
            f"the NVIDIA driver runs CUDA up to {have[0]}.{have[1]}, but NVRTC is {need[0]}.{need[1]}"
            + " and does not know this GPU" * exactly
            + f"; install a driver for CUDA {wanted} or later, or use the device 'emulator'"
        )
