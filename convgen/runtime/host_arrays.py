"""Arrays in the CPU's memory, from NumPy or PyTorch."""

import sys
from typing import Any

import numpy as np

from convgen.errors import SpecError
from convgen.ir.dtypes import Array, DType
from convgen.program.records import Strided

# These types pass between NumPy and PyTorch as their bits.
_NOT_NUMPYS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}


def to_numpy(name: str, value: Any) -> Array:
    """The same memory where that is possible. A tensor on a GPU is copied."""
    try:
        array = _on_host(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SpecError(f"{name} cannot be read as an array: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise SpecError(f"{name} holds {array.dtype}; give real numbers")
    return array


def as_input(name: str, value: Any, dtype: DType) -> Array:
    """Floats may round on their way in. But pixels from 0 to 1 must not become a uint8 picture of zeros."""
    array = to_numpy(name, value)
    if dtype.is_integer and array.dtype != dtype.numpy and (lost := dtype.store(array) != array).any():
        raise SpecError(f"{name} holds {array[lost][0]}, but the net takes {dtype}, which has no such value")
    return array


def cells_of(array: Array) -> tuple[Array, Strided]:
    """The bytes of a copy with no gaps, whose axes lie in the array's own order, and how they lie."""
    dense = array.astype(array.dtype.newbyteorder("="), order="K")
    strides = tuple(stride // dense.itemsize for stride in dense.strides)
    return dense.ravel("K").view(np.uint8), Strided(dense.dtype.name, dense.shape, strides)


def in_library_of(example: Any, array: Array) -> Any:
    """A result as the kind of array that the input was."""
    if not _is_torch(example):
        return array
    torch = sys.modules["torch"]
    if bits := _NOT_NUMPYS.get(array.dtype.name):
        return torch.from_numpy(array.view(bits)).view(getattr(torch, array.dtype.name)).to(example.device)
    return torch.from_numpy(array).to(example.device)


def writable(name: str, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The memory of a caller's `out`, once it is known to suit the result."""
    if not (isinstance(out, np.ndarray) or (_is_torch(out) and out.device.type == "cpu")):
        raise SpecError(f"{name} must be an array on the host, as the input is")
    array = to_numpy(name, out)
    if (array.shape, array.dtype) != (shape, dtype) or not array.flags.writeable:
        raise SpecError(f"{name} is {array.shape} {array.dtype}; give a writable array of {shape} {dtype}")
    if (
        any(stride == 0 and size > 1 for stride, size in zip(array.strides, shape, strict=True))
        and array.size
    ):
        raise SpecError(f"{name} is an expanded view, whose elements share memory; give an array of its own")
    return array


def _on_host(value: Any) -> Array:
    if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
        return np.asarray(value.get())
    if not _is_torch(value):
        return np.asarray(value)
    tensor, torch = value.detach().cpu(), sys.modules["torch"]
    if bits := _NOT_NUMPYS.get(name := str(tensor.dtype).removeprefix("torch.")):
        return np.asarray(tensor.view(getattr(torch, bits)).numpy().view(DType(name).numpy))
    return np.asarray(tensor.numpy(force=True))


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
