"""From what a user wrote for `device` to a device."""

import functools
import logging
import re

from convgen.errors import DeviceError, SpecError
from convgen.nvrtc import Binary, compile_cuda
from convgen.program.records import Program
from convgen.program.target import PORTABLE, Target, target_named
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor, PackedWeights
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.device import Gpu, open_gpu
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.runtime.gpu.fitting import binary_for, target_for
from convgen.runtime.units import compiled_in_units

EMULATOR = "emulator"


def resolve_device(name: str) -> str:
    """Either "emulator" or a GPU with its number. Plain "cuda" is the thread's current GPU, or the first."""
    if name == EMULATOR:
        return name
    if not re.fullmatch(r"auto|cuda(:[0-9]{1,4})?", name):
        raise SpecError(f"unknown device {name!r:.80}; choose from auto, cuda, cuda:NUMBER and emulator")
    try:
        driver.device_count()
    except DeviceError as error:
        if name != "auto":
            raise DeviceError(f"{error}; with no GPU, use the device 'emulator'") from None
        _say_emulated(str(error))
        return EMULATOR
    return gpu_named(name if ":" in name else f"cuda:{driver.current_ordinal()}").name


def gpu_named(device: str) -> Gpu:
    return open_gpu(int(device.removeprefix("cuda:")))


def require_gpu(name: str, doing: str) -> Gpu:
    """For work that the emulator cannot stand in for."""
    if name == EMULATOR:
        raise SpecError(f"{doing} needs a GPU; the emulator gives values and counts, never times")
    try:
        driver.device_count()
    except DeviceError as error:
        raise DeviceError(f"{doing} needs a GPU, but {error}") from None
    return gpu_named(resolve_device(name))


def default_target(device: str) -> Target:
    return PORTABLE if device == EMULATOR else target_for(gpu_named(device))


def compile_for(device: str, program: Program, source: str) -> Binary:
    if device == EMULATOR:
        return compiled_in_units(source, lambda text: compile_cuda(text, program.arch, f"{program.name}.cu"))
    return compiled_in_units(source, functools.partial(binary_for, gpu_named(device), program))


def load_on(device: str, program: Program, binary: Binary, weights: PackedWeights) -> Executor:
    if device == EMULATOR:
        return Executor(program, binary, weights, EmulatedDevice(target_named(program.arch).sm_count))
    return GpuExecutor(program, binary, weights, gpu_named(device))


@functools.cache
def _say_emulated(reason: str) -> None:
    logging.getLogger("convgen").warning(
        "convgen: no GPU found (%s), so kernels run in the emulator, on the CPU", reason
    )
