"""Reading a DLPack capsule."""

import ctypes
import functools
from ctypes import POINTER, c_int32, c_int64, c_uint32, c_uint64
from typing import NamedTuple

from convgen.ir.dtypes import DType
from convgen.ir.shapes import Shape, strides_of

CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}  # DLDataTypeCode
_NAMES = {(6, 8): "bool", (10, 8): "float8_e4m3fn"}  # by kind and bits


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_uint32),  # from the lowest byte: the kind, the bits, and two of lanes
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Form(NamedTuple):
    """All that describes an array but its address."""

    ordinal: int
    dtype: int
    shape: Shape
    strides: Shape  # in elements


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(capsule: object) -> tuple[int, tuple[int, int, Shape, Shape]]:
    """An array's address, and the fields of its form: every call comes here, and a plain tuple is quicker.

    The capsule stays unconsumed, so its own destructor releases the array.
    """
    tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    rank, steps = tensor.ndim, tensor.strides
    shape = tuple(tensor.shape[:rank])
    strides = tuple(steps[:rank]) if steps else strides_of(shape, tuple(range(rank)))
    return tensor.data + tensor.byte_offset, (tensor.device_id, tensor.dtype, shape, strides)


@functools.cache
def type_name(dtype: int) -> str:
    kind, bits, lanes = dtype & 0xFF, dtype >> 8 & 0xFF, dtype >> 16
    name = f"{_KINDS.get(kind, f'kind {kind} of ')}{bits}"
    return _NAMES.get((kind, bits), name) + f"x{lanes}" * (lanes != 1)


@functools.cache
def is_type(code: int, dtype: DType) -> bool:
    return type_name(code) == dtype.numpy.name
