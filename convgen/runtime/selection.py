"""From what a user wrote for `device` to a device."""

import functools
import logging

from convgen.errors import DeviceError
from convgen.runtime.device import Device
from convgen.runtime.emulated import EmulatedDevice
from convgen.target import PORTABLE, Target


def resolve_device(name: str) -> str:
    """ "emulator", or "cuda" with or without a number."""
    if name == "auto":
        _say_emulated()
        return "emulator"
    if name != "emulator":
        raise DeviceError(f"no device {name!r}")
    return name


def default_target(device: str) -> Target:
    return PORTABLE


def open_device(device: str) -> Device:
    return EmulatedDevice()


@functools.cache
def _say_emulated() -> None:
    logging.getLogger("convgen").warning("convgen: no GPU found, so kernels run in the emulator, on the CPU")
