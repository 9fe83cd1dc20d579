"""Element types: how each is stored, named in CUDA and rounded."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
LARGEST_FLOAT8 = 448.0


class DType(StrEnum):
    FLOAT32 = "float32"
    TFLOAT32 = "tfloat32"  # stored as float32; only a matrix product rounds its operands
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT64 = "float64"  # only for what ir/doubles.py lists
    FLOAT8_E4M3FN = "float8_e4m3fn"  # it has no infinity
    UINT8 = "uint8"
    INT8 = "int8"
    UINT16 = "uint16"
    INT16 = "int16"
    UINT32 = "uint32"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    @property
    def numpy(self) -> np.dtype[Any]:
        return _STORAGE[self][0]

    @property
    def cuda(self) -> str:
        return _STORAGE[self][1]

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def lanes(self) -> int:
        """Elements in the widest access that a thread can make, 16 bytes."""
        return 16 // self.bytes

    @property
    def is_integer(self) -> bool:
        """A bool counts as one."""
        return self.numpy.kind in "biu"

    @property
    def is_half(self) -> bool:
        """Whether it is a float of 16 bits."""
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @property
    def saturates(self) -> bool:
        """Whether a number past its range becomes the nearest in it. No kernel skips such a rounding."""
        return self.is_integer or self is DType.FLOAT8_E4M3FN

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self is DType.BOOL:
            return 0, 1
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def holds(self, other: "DType") -> bool:
        """Whether every value of the other type is one of this type too."""
        if other is DType.FLOAT8_E4M3FN or self is DType.FLOAT8_E4M3FN:
            return other in (self, DType.BOOL) or not self.saturates
        if not other.is_integer:
            return self.numpy == other.numpy or (not self.is_integer and other.bytes < self.bytes)
        if not self.is_integer:
            return other.bytes < self.bytes
        return self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]

    def store(self, values: ArrayLike) -> Array:
        """Values as a tensor of this type holds them. An integer truncates and saturates, and a NaN is 0."""
        array = np.asarray(values)
        with np.errstate(over="ignore", invalid="ignore"):
            if self is DType.FLOAT8_E4M3FN and array.dtype != self.numpy:
                array = np.asarray(np.clip(array.astype(np.float32), -LARGEST_FLOAT8, LARGEST_FLOAT8))
            if array.dtype == self.numpy or self.numpy.kind not in "iu":
                return array.astype(self.numpy, copy=False)
            if array.dtype.kind not in "iu":
                array = np.nan_to_num(array.astype(np.float64))
            least, most = np.array(self.limits, self.numpy)
            return np.where(array <= least, least, np.where(array >= most, most, array.astype(self.numpy)))

    def operand(self, values: ArrayLike) -> Array:
        """Values as a matrix product of this type reads them."""
        stored = self.store(values)
        if self is not DType.TFLOAT32:
            return stored
        # cvt.rna.tf32.f32: keep ten bits of mantissa, with ties away from zero.
        rounded = ((stored.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
        return np.where(np.isfinite(stored), rounded, stored)


_STORAGE: dict[DType, tuple[np.dtype[Any], str]] = {
    DType.FLOAT32: (np.dtype(np.float32), "float"),
    DType.TFLOAT32: (np.dtype(np.float32), "float"),
    DType.FLOAT16: (np.dtype(np.float16), "f16"),
    DType.BFLOAT16: (np.dtype(ml_dtypes.bfloat16), "bf16"),
    DType.FLOAT64: (np.dtype(np.float64), "double"),
    DType.FLOAT8_E4M3FN: (np.dtype(ml_dtypes.float8_e4m3fn), "e4m3"),
    DType.UINT8: (np.dtype(np.uint8), "u8"),
    DType.INT8: (np.dtype(np.int8), "i8"),
    DType.UINT16: (np.dtype(np.uint16), "u16"),
    DType.INT16: (np.dtype(np.int16), "i16"),
    DType.UINT32: (np.dtype(np.uint32), "u32"),
    DType.INT32: (np.dtype(np.int32), "int"),
    DType.INT64: (np.dtype(np.int64), "i64"),
    DType.BOOL: (np.dtype(np.bool_), "bool"),
}

# Those that every op takes, and so a net can have.
FLOATS = (DType.FLOAT32, DType.TFLOAT32, DType.FLOAT16, DType.BFLOAT16)
EIGHT_BITS = (DType.INT8, DType.UINT8, DType.FLOAT8_E4M3FN)
# Kernels compute in float32, which holds these exactly.
WITHIN_FLOAT32 = tuple(dtype for dtype in DType if DType.FLOAT32.holds(dtype))
