"""Tensor maps, encoded from numbers that lie in memory and may change.

cuda.h wants a map aligned to 64 bytes, and the bindings keep theirs inside a Python object that is aligned
to 16. So the encoders are called through the driver's own pointers, on memory that we align.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from convgen.program.records import MapType, TensorMap
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.driver import call, cuda

MAP_BYTES = 128
_NO_INTERLEAVE = _ZERO_FILL = 0
_ABI = 12000  # the CUDA version whose signatures these are
# Drivers up to CUDA 13.1 set a bit in the second word that is wrong for a tensor under 128 KiB.
_LAST_FAULTY_DRIVER = (13, 1)
_SMALL_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BIT = 1 << 21


def geometry_of(tensor_map: TensorMap[Any], sizes: Sequence[Any]) -> tuple[str, tuple[int, ...]]:
    """All of a map that named sizes can change, and its format for `struct`. The bytes that it spans lead."""
    m = tensor_map
    element = {MapType.UINT8: 1, MapType.FLOAT16: 2, MapType.BFLOAT16: 2}.get(m.data_type, 4)
    span = element + sum((n - 1) * step for n, step in zip(sizes, (element, *m.strides), strict=True))
    corners = (*m.lower_corner, *m.upper_corner)
    return f"{2 * len(sizes)}Q{len(corners)}i", (span, *sizes, *m.strides, *corners)


class MapEncoder:
    """One map, at `address`. `base` and `geometry` are where its tensor's address and `geometry_of` lie."""

    def __init__(self, tensor_map: TensorMap[Any], base: int, geometry: int) -> None:
        m, rank = tensor_map, len(tensor_map.sizes)
        self.memory = aligned_memory(MAP_BYTES)
        self.address = ctypes.addressof(self.memory)
        self._span = c_uint64.from_address(geometry)
        sizes, strides, lower = (byref(self._span, 8 * words) for words in (1, 1 + rank, 2 * rank))
        if m.lower_corner:
            self._name = "cuTensorMapEncodeIm2col"
            box = (lower, byref(self._span, 16 * rank + 4 * len(m.lower_corner)), *m.box)
        else:
            self._name, box = "cuTensorMapEncodeTiled", (_words(m.box),)
        self._function = _encoder(self._name)
        self._arguments = (
            *(byref(self.memory), int(m.data_type), rank, c_void_p.from_address(base), sizes, strides, *box),
            *(_words(m.element_strides), _NO_INTERLEAVE, m.swizzle, m.l2_promotion, _ZERO_FILL),
        )
        self._second_word = c_uint64.from_buffer(self.memory, 8)
        self._is_faulty = driver.version() <= _LAST_FAULTY_DRIVER

    def encode(self) -> None:
        if status := self._function(*self._arguments):
            driver.fail(self._name, status)
        if self._is_faulty and self._span.value < _SMALL_TENSOR_BYTES:
            self._second_word.value &= ~_LARGE_TENSOR_BIT


def encoded(tensor_map: TensorMap[Any], address: int, sizes: Sequence[int]) -> bytes:
    form, geometry = geometry_of(tensor_map, sizes)
    numbers = ctypes.create_string_buffer(struct.pack(f"Q{form}", address, *geometry))
    encoder = MapEncoder(tensor_map, ctypes.addressof(numbers), ctypes.addressof(numbers) + 8)
    encoder.encode()
    return encoder.memory.raw


def aligned_memory(size: int) -> "ctypes.Array[ctypes.c_char]":
    """Zeroed bytes that start where a map may."""
    memory = ctypes.create_string_buffer(size + MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % MAP_BYTES)


@functools.cache
def _encoder(name: str) -> Any:
    """It declares no types, since converting by them takes longer than the call. An int goes as a C int."""
    return ctypes.CFUNCTYPE(c_int)(int(call(cuda.cuGetProcAddress, name.encode(), _ABI, 0)))


def _words(values: Sequence[int]) -> Any:
    return byref((c_uint32 * len(values))(*values))
