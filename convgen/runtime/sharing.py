"""One copy of each array of weights, on the host and on each device, however many nets use it.

A net at another size, or one built again after some of its weights changed, packs mostly the same bytes.
"""

import hashlib
import weakref

import numpy as np

from convgen.ir.dtypes import Array
from convgen.runtime.device import Device

_on_host: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()
_on_devices: weakref.WeakValueDictionary[tuple[Device, int], "Upload"] = weakref.WeakValueDictionary()


def shared(array: Array) -> Array:
    """An equal array that is in use already, or else this one, which nobody may change from now on."""
    digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
    array.flags.writeable = False
    return _on_host.setdefault((array.dtype, array.shape, digest), array)


class Upload:
    """An array's bytes on a device, until nothing refers to this any more."""

    def __init__(self, array: Array, device: Device) -> None:
        self._array = array  # so that its id stays its own
        self.address = device.allocate(array.nbytes)
        # At exit the driver frees everything itself, and may already be gone.
        weakref.finalize(self, device.free, self.address).atexit = False
        device.write(self.address, array)


def uploaded(array: Array, device: Device) -> Upload:
    key = (device, id(array))
    return _on_devices.get(key) or _on_devices.setdefault(key, Upload(array, device))
