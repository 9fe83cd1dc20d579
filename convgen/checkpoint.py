"""A user's weights: read, checked against what a graph needs, and packed for its kernels."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from convgen import limits
from convgen.dtypes import Array, DType
from convgen.errors import SpecError
from convgen.host_arrays import to_numpy
from convgen.hub import local_path
from convgen.program import Program
from convgen.shapes import show
from convgen.weight import Weight

Checkpoint = Mapping[str, Array]
WeightSource = Mapping[str, Any] | str | os.PathLike[str]

# What DataParallel and torch.compile put before every key.
_WRAPPERS = ("", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.")
_UNREADABLE = (
    OSError,
    ValueError,
    TypeError,
    EOFError,
    MemoryError,
    SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)


class WeightOverflow(SpecError):
    """A packed array does not fit its type."""

    keys: frozenset[str]  # of the tensors that all such arrays are made from


def load_checkpoint(source: WeightSource, wanted: Mapping[str, Weight]) -> dict[str, Array]:
    """Copies of the wanted tensors, so that the caller may go on changing theirs."""
    with _opened(source) as (origin, keys, read):
        wrapper = _wrapper(keys, wanted)
        if missing := [key for key in wanted if wrapper + key not in keys]:
            spare = sorted(map(str, keys - {wrapper + key for key in wanted}))
            raise SpecError(
                f"{origin}: missing {_some(missing)}"
                + (f"; unused there: {_some(spare)}" if spare else "")
                + ("; a layer with no bias needs bias = false" if missing[0].endswith(".bias") else "")
            )
        return {key: _checked(origin, key, read(wrapper + key), weight) for key, weight in wanted.items()}


def read_tensors(source: WeightSource, wanted: Collection[str]) -> dict[str, Array]:
    """Those of the named tensors that the source holds."""
    with _opened(source) as (origin, keys, read):
        wrapper = _wrapper(keys, wanted)
        found = (name for name in wanted if wrapper + name in keys)
        return {name: to_numpy(f"{origin}: {name!r}", read(wrapper + name)) for name in found}


def seeded_checkpoint(wanted: Mapping[str, Weight], dtype: DType, seed: int = 0) -> dict[str, Array]:
    """Stand-in weights that `dtype` holds exactly, so that a check need not allow for their rounding."""

    def draw(key: str, weight: Weight) -> Array:
        random = np.random.default_rng([seed, *hashlib.sha256(key.encode(errors="replace")).digest()[:8]])
        low, high = weight.numbers
        return dtype.operand(low + (high - low) * random.random(weight.shape, np.float32))

    return {key: draw(key, weight) for key, weight in wanted.items()}


def pack_weights(program: Program, checkpoint: Checkpoint) -> Array:
    """The bytes that the program's kernels read their weights from, in one piece."""
    packed = np.zeros(program.weights_bytes, np.uint8)
    for name, data in pack_buffers(program, checkpoint):
        packed[program.buffers[name].offset.constant :][: data.size] = data
    return packed


def pack_buffers(program: Program, checkpoint: Checkpoint) -> Iterator[tuple[str, Array]]:
    """The bytes of each of the program's buffers of weights."""
    overflowing = []
    for name, array in program.weights.items():
        exact = array.recipe.evaluate(checkpoint)
        rounded = np.ascontiguousarray(array.dtype.operand(exact))
        if not np.isfinite(rounded).all() and (np.isfinite(exact) != np.isfinite(rounded)).any():
            overflowing.append(array)
        yield name, rounded.reshape(-1).view(np.uint8)
    if overflowing:
        keys = [list(dict.fromkeys(source.key for source in array.recipe.sources())) for array in overflowing]
        dtype = overflowing[0].dtype
        remedy = "use bfloat16 or float32" if dtype is DType.FLOAT16 else "scale it down"
        error = WeightOverflow(
            f"{_some(keys[0]) or 'a constant'}: a value is too large for {dtype}; {remedy}"
        )
        error.keys = frozenset().union(*keys)
        raise error


@contextmanager
def _opened(source: WeightSource) -> Iterator[tuple[str, set[str], Any]]:
    """A name for errors, the keys, and a function that reads one tensor."""
    if isinstance(source, Mapping):
        yield "weights", set(source), source.__getitem__
        return
    if not isinstance(source, str | os.PathLike):
        raise SpecError(f"weights: give a mapping or a file's path, not {type(source).__name__}")
    path = local_path(source, "model.safetensors")
    try:
        match path.suffix.lower():
            case ".safetensors":
                with safe_open(path, framework="numpy") as file:
                    yield str(path), set(file.keys()), partial(_read_safetensor, path, file)
            case ".npz":
                with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                    unpacked = max(
                        (entry.file_size for entry in zipfile.ZipFile(stream).infolist()), default=0
                    )
                    if unpacked > 8 * limits.WEIGHT_ELEMENTS:
                        raise SpecError(
                            f"{path}: an array of {unpacked:,} bytes passes the limit for one weight"
                        )
                    yield str(path), set(archive), archive.__getitem__
            case _:
                raise SpecError(
                    f"{path}: weights come from .safetensors or .npz files, which cannot run code; "
                    "convert a pickled checkpoint with safetensors.torch.save_file"
                )
    except _UNREADABLE as error:
        raise SpecError(
            f"{path}: cannot read the weights: {getattr(error, 'strerror', None) or error}"
        ) from None


def _read_safetensor(path: Path, file: Any, key: str) -> Any:
    if (dtype := file.get_slice(key).get_dtype()).startswith(("F4", "F6_", "F8_")):
        raise SpecError(f"{path}: {key!r} is quantised, as {dtype}; save it in 16 bits or more")
    return file.get_tensor(key)


def _wrapper(keys: set[str], wanted: Collection[str]) -> str:
    return max(_WRAPPERS, key=lambda prefix: sum(prefix + key in keys for key in wanted))


def _checked(origin: str, key: str, tensor: Any, wanted: Weight) -> Array:
    array = to_numpy(f"{origin}: {key!r}", tensor).copy()
    if array.shape != wanted.shape:
        found, needed = (show(shape) or "a scalar" for shape in (array.shape, wanted.shape))
        raise SpecError(f"{origin}: {key!r} is {found}, but its layer needs {needed}")
    return array


def _some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:4])) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
