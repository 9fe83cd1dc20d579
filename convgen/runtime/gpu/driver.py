"""The CUDA driver: starting it, and turning its statuses into errors."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cuda

from convgen.errors import DeviceError, KernelFault

__all__ = ["LEGACY_STREAM", "call", "cuda", "current_ordinal", "device_count", "fail", "version"]

# Stream 0 means this too, unless an environment variable tells the bindings otherwise.
LEGACY_STREAM = 1

_Result = cuda.CUresult
_FAULTS = {
    _Result.CUDA_ERROR_ASSERT,
    _Result.CUDA_ERROR_HARDWARE_STACK_ERROR,
    _Result.CUDA_ERROR_ILLEGAL_ADDRESS,
    _Result.CUDA_ERROR_ILLEGAL_INSTRUCTION,
    _Result.CUDA_ERROR_INVALID_ADDRESS_SPACE,
    _Result.CUDA_ERROR_INVALID_PC,
    _Result.CUDA_ERROR_LAUNCH_FAILED,
    _Result.CUDA_ERROR_LAUNCH_TIMEOUT,
    _Result.CUDA_ERROR_MISALIGNED_ADDRESS,
}
_MEANINGS = {
    _Result.CUDA_ERROR_OUT_OF_MEMORY: "the GPU is out of memory; empty PyTorch's cache, or lower the batch",
    _Result.CUDA_ERROR_NO_DEVICE: "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES",
    _Result.CUDA_ERROR_NOT_INITIALIZED: "CUDA does not survive a fork; start processes with 'spawn'",
    _Result.CUDA_ERROR_STUB_LIBRARY: "libcuda.so.1 is the toolkit's stub; take it off LD_LIBRARY_PATH",
    _Result.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: "libcuda and the kernel module differ in version; reboot",
}


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The first result of a driver call, if it has any."""
    status, *results = function(*arguments)
    if status:
        fail(function.__name__, status)
    return results[0] if results else None


def fail(name: str, status: int) -> NoReturn:
    result = _Result(status)
    if result in _FAULTS:
        raise KernelFault(
            f"a kernel faulted ({name} gave {result.name}), and this process cannot use the GPU again; "
            "`convgen check --device emulator` names the line"
        )
    raise DeviceError(
        f"{name} gave {result.name}" + (f": {_MEANINGS[result]}" if result in _MEANINGS else "")
    )


@functools.cache
def device_count() -> int:
    """How many GPUs there are. With none, the error says why."""
    try:
        call(cuda.cuInit, 0)
    except RuntimeError:
        raise DeviceError("there is no NVIDIA driver: libcuda.so.1 did not load") from None
    return int(call(cuda.cuDeviceGetCount))


def current_ordinal() -> int:
    """The GPU whose context is current on this thread, as after torch.cuda.set_device, or else the first."""
    return int(call(cuda.cuCtxGetDevice)) if int(call(cuda.cuCtxGetCurrent)) else 0


def version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    number = call(cuda.cuDriverGetVersion)
    return number // 1000, number % 1000 // 10
