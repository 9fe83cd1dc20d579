"""convgen: a convolution compiler that turns a layer spec into readable CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convgen.errors import CompileError, DeviceError, Error, KernelFault, SpecError

if TYPE_CHECKING:
    from convgen import emulator
    from convgen.api import compile, load
    from convgen.net.net import Net

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "DeviceError",
    "Error",
    "KernelFault",
    "Net",
    "SpecError",
    "compile",
    "emulator",
    "load",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `convgen --help` and the emulator alone start quickly."""
    if name == "emulator":
        return import_module("convgen.emulator")
    if name in ("compile", "load", "Net"):
        return getattr(import_module("convgen.api"), name)
    raise AttributeError(f"module 'convgen' has no attribute {name!r}")
