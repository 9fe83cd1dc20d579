"""Arrays in the CPU's memory, from NumPy or PyTorch."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from convgen.dtypes import Array
from convgen.errors import SpecError


def to_numpy(name: str, value: Any) -> Array:
    """The same memory where that is possible. A tensor on a GPU is copied."""
    if _is_torch(value):
        tensor, torch = value.detach().cpu(), sys.modules["torch"]
        is_bfloat16 = tensor.dtype == torch.bfloat16
        value = (
            tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            if is_bfloat16
            else tensor.numpy(force=True)
        )
    elif "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
        value = value.get()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise SpecError(f"{name} is no array on the host: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise SpecError(f"{name} holds {array.dtype}; give real numbers")
    return array


def in_library_of(example: Any, array: Array) -> Any:
    """A result as the kind of array that the input was."""
    if not _is_torch(example):
        return array
    torch = sys.modules["torch"]
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(example.device)
    return torch.from_numpy(array).to(example.device)


def writable(name: str, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The memory of a caller's `out`, once it is known to suit the result."""
    if not (isinstance(out, np.ndarray) or (_is_torch(out) and out.device.type == "cpu")):
        raise SpecError(f"{name} must be an array on the host, as the input is")
    array = to_numpy(name, out)
    if (array.shape, array.dtype) != (shape, dtype) or not array.flags.writeable:
        raise SpecError(f"{name} is {array.shape} {array.dtype}; give a writable array of {shape} {dtype}")
    return array


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
