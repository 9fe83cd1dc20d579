"""Element types: how each is stored, named in CUDA and rounded."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


class DType(StrEnum):
    FLOAT32 = "float32"
    TFLOAT32 = "tfloat32"  # stored as float32; only a matrix product rounds its operands
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT32 = "int32"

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

    def store(self, values: ArrayLike) -> Array:
        """Values as a tensor of this type holds them."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.numpy, copy=False)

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
    DType.INT32: (np.dtype(np.int32), "int"),
}
