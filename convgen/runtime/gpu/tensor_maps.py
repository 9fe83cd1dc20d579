"""Tensor maps, encoded straight into a kernel's parameters.

cuda.h wants a map aligned to 64 bytes, and the bindings keep theirs inside a Python object that is aligned
to 16. So the encoders are called through the driver's own pointers, on memory that we align.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from convgen.program.records import MapType, TensorMap
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.driver import call, cuda

MAP_BYTES = 128
_NO_INTERLEAVE = _ZERO_FILL = 0
_ABI = 12000  # the CUDA version whose signatures these are
_TENSOR = (c_void_p, c_int, c_uint32, c_void_p, c_void_p, c_void_p)
_ACCESS = (c_void_p, c_int, c_int, c_int, c_int)
_BOXES = {
    "cuTensorMapEncodeTiled": (c_void_p,),
    "cuTensorMapEncodeIm2col": (c_void_p, c_void_p, c_uint32, c_uint32),
}
# Drivers up to CUDA 13.1 set a bit in the second word that is wrong for a tensor under 128 KiB.
_LAST_FAULTY_DRIVER = (13, 1)
_SMALL_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BIT = 1 << 21


class MapEncoder:
    """Writes one map to `destination`, again each time that its tensor moves."""

    def __init__(self, tensor_map: TensorMap[Any], sizes: Sequence[int], destination: int) -> None:
        m = tensor_map
        if m.lower_corner:
            self._name = "cuTensorMapEncodeIm2col"
            box = (_array(c_int, m.lower_corner), _array(c_int, m.upper_corner), *m.box)
        else:
            self._name = "cuTensorMapEncodeTiled"
            box = (_array(c_uint32, m.box),)
        self._encode = _encoder(self._name)
        self._before = (destination, int(m.data_type), len(sizes))
        self._after = (
            *(_array(c_uint64, sizes), _array(c_uint64, m.strides), *box),
            *(_array(c_uint32, m.element_strides), _NO_INTERLEAVE, m.swizzle, m.l2_promotion, _ZERO_FILL),
        )
        element = 2 if m.data_type in (MapType.FLOAT16, MapType.BFLOAT16) else 4
        span = element + sum((n - 1) * step for n, step in zip(sizes, (element, *m.strides), strict=True))
        faulty = driver.version() <= _LAST_FAULTY_DRIVER and span < _SMALL_TENSOR_BYTES
        self._faulty_word = c_uint64.from_address(destination + 8) if faulty else None

    def __call__(self, address: int) -> None:
        if status := self._encode(*self._before, address, *self._after):
            driver.fail(self._name, status)
        if self._faulty_word is not None:
            self._faulty_word.value &= ~_LARGE_TENSOR_BIT


def aligned_memory(size: int) -> "ctypes.Array[ctypes.c_char]":
    """Zeroed bytes that start where a map may."""
    memory = ctypes.create_string_buffer(size + MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % MAP_BYTES)


@functools.cache
def _encoder(name: str) -> Any:
    pointer = call(cuda.cuGetProcAddress, name.encode(), _ABI, 0)
    return ctypes.CFUNCTYPE(c_int, *_TENSOR, *_BOXES[name], *_ACCESS)(int(pointer))


def _array(element: Any, values: Sequence[int]) -> Any:
    return (element * len(values))(*values)
