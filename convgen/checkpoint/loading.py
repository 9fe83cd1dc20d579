"""A user's weights: read, and checked against what a graph needs."""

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

from convgen.base import limits
from convgen.checkpoint.hub import local_path
from convgen.errors import SpecError
from convgen.ir.dtypes import Array
from convgen.ir.shapes import Shape, show
from convgen.ir.weight import Weight
from convgen.runtime.host_arrays import to_numpy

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


def load_checkpoint(source: WeightSource, wanted: Mapping[str, Weight]) -> dict[str, Array]:
    """Copies of the wanted tensors, so that the caller may go on changing theirs."""
    with _opened(source) as (origin, keys, read):
        wrapper = _wrapper(keys, wanted)
        if missing := [key for key in wanted if wrapper + key not in keys]:
            spare = sorted(map(str, keys - {wrapper + key for key in wanted}))
            raise SpecError(
                f"{origin}: missing {some_of(missing)}"
                + (f"; unused there: {some_of(spare)}" if spare else "")
                + ("; a layer with no bias needs bias = false" if missing[0].endswith(".bias") else "")
            )
        return {key: _checked(origin, key, read(wrapper + key), weight) for key, weight in wanted.items()}


def read_tensors(source: WeightSource, wanted: Collection[str]) -> dict[str, Array]:
    """Those of the named tensors that the source holds."""
    with _opened(source) as (origin, keys, read):
        wrapper = _wrapper(keys, wanted)
        found = (name for name in wanted if wrapper + name in keys)
        return {name: to_numpy(f"{origin}: {name!r}", read(wrapper + name)) for name in found}


def spare_shapes(source: WeightSource, wanted: Collection[str]) -> dict[str, Shape]:
    """Of the tensors that `read_tensors` leaves behind."""
    with _opened(source) as (_, keys, read):
        wrapper = _wrapper(keys, wanted)
        spare = sorted(keys - {wrapper + name for name in wanted}, key=str)
        return {key: tuple(getattr(read(key), "shape", ())) for key in spare}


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
    if array.dtype.kind in "iu" and (np.abs(array) > 2**53).any():
        raise SpecError(f"{origin}: {key!r} has an integer past 2**53, which a weight cannot hold")
    return array


def some_of(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:4])) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
