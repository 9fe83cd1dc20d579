"""Files of weights, as mappings. Most read a tensor only when it is asked for."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from convgen.base import limits
from convgen.checkpoint import pickles
from convgen.checkpoint.hub import first_of, local_path
from convgen.errors import SpecError
from convgen.ir.dtypes import DType

# In a folder or on the Hub, the first of these that is there.
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".safetensors", ".npz", ".json", *pickles.SUFFIXES)
_WITH_ENTRY = re.compile(
    rf"(.*(?:{'|'.join(map(re.escape, _SUFFIXES))})|(?:.*/)?[^./#]+)#([^/]+)", re.IGNORECASE
)
_UNREADABLE = (
    *(OSError, ValueError, TypeError, EOFError, MemoryError, RecursionError),
    *(SafetensorError, zipfile.BadZipFile, zlib.error),
)


class _Lazy(Mapping[str, Any]):
    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        self._readers = readers

    def __getitem__(self, key: str) -> Any:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@contextmanager
def opened(name: str | os.PathLike[str]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """A name for errors, and the contents. `FILE#KEY` gives the part of them under that key."""
    entry = ""
    if not os.path.exists(name) and (chosen := _WITH_ENTRY.fullmatch(os.fsdecode(name))):
        name, entry = chosen.groups()
    name = first_of(name, _USUAL)
    path = local_path(name, _USUAL[0])
    with ExitStack() as files, _reading(path):
        if path.is_dir():
            name = path = _file_in(path)
        is_index = path.suffix.lower() == ".json"
        contents = _shards(os.fsdecode(name), path, files) if is_index else _contents(path, files)
        for key in entry.split("#") if entry else ():
            if not (part := part_of(contents, key)):
                raise SpecError(f"{path} has no weights under {key!r}; it has {list(contents)[:20]!r:.400}")
            contents = part
        yield str(path), contents


def part_of(state: Mapping[Any, Any], name: str) -> Mapping[Any, Any]:
    """The dict of that name, or else the entries of the submodule of that name."""
    if isinstance(inner := state.get(name), Mapping):
        return inner
    keys = (key for key in state if isinstance(key, str) and key.startswith(f"{name}."))
    return _Lazy({key[len(name) + 1 :]: partial(state.__getitem__, key) for key in keys})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise SpecError(
            f"{path}: cannot read the weights: {getattr(error, 'strerror', None) or error}"
        ) from None


def _file_in(folder: Path) -> Path:
    for pattern in (*_USUAL[:2], "*.safetensors.index.json", "*.safetensors", *_USUAL[2:]):
        if len(found := sorted(folder.glob(pattern))) > 1:
            raise SpecError(
                f"{folder} has {found[0].name}, {found[1].name} and no index of both; name one file"
            )
        if found:
            return found[0]
    raise SpecError(f"{folder} has no .safetensors file and no index of shards; name the weights' file")


def _contents(path: Path, files: ExitStack) -> Mapping[Any, Any]:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        file = files.enter_context(safe_open(path, framework="numpy"))
        raw = cache(lambda: dict(deserialize(path.read_bytes())))  # type: ignore[no-untyped-call]
        return _Lazy({key: partial(_read_safetensor, path, file, raw, key) for key in file.keys()})  # noqa: SIM118
    if suffix == ".npz":
        stream = files.enter_context(path.open("rb"))
        unpacked = max((entry.file_size for entry in zipfile.ZipFile(stream).infolist()), default=0)
        if unpacked > 8 * limits.WEIGHT_ELEMENTS:
            raise SpecError(f"{path}: an array of {unpacked:,} bytes passes the limit for one weight")
        archive: Mapping[str, Any] = files.enter_context(np.lib.npyio.NpzFile(stream, allow_pickle=False))
        return archive
    path.stat()  # so that a mistyped folder is reported as missing
    if suffix in (*pickles.SUFFIXES, ""):
        return pickles.read_pickle(path)
    raise SpecError(
        f"{path}: weights come from a .safetensors, .npz, .pt, .pth, .ckpt or .bin file, or from shards"
    )


def _shards(name: str, index: Path, files: ExitStack) -> Mapping[str, Any]:
    """`name` is the index's as it was given, since on the Hub each shard has to be downloaded."""
    if index.stat().st_size > limits.MANIFEST_BYTES:
        raise SpecError(f"{index} passes the limit of {limits.MANIFEST_BYTES:,} bytes for an index")
    written = json.loads(index.read_bytes())
    places = written.get("weight_map") if isinstance(written, dict) else None
    if not isinstance(places, dict):
        raise SpecError(f"{index} has no weight_map, so it is no index of shards")
    shards: dict[str, Mapping[str, Any]] = {}

    def read(key: str, shard: str) -> Any:
        if not isinstance(shard, str) or os.path.basename(shard) != shard:
            raise SpecError(f"{index}: the shard {shard!r:.120} must be a file beside it")
        if shard not in shards:
            with _reading(path := local_path(os.path.join(os.path.dirname(name), shard), shard)):
                shards[shard] = _contents(path, files)
        if key not in shards[shard]:
            raise SpecError(f"{index} puts {key!r} in {shard!r}, which lacks it")
        return shards[shard][key]

    return _Lazy({key: partial(read, key, shard) for key, shard in places.items()})


def _read_safetensor(path: Path, file: Any, raw: Callable[[], Mapping[str, Any]], key: str) -> Any:
    if (dtype := file.get_slice(key).get_dtype()) == "F8_E4M3":  # safetensors gives NumPy no such array
        return np.frombuffer(raw()[key]["data"], DType.FLOAT8_E4M3FN.numpy).reshape(raw()[key]["shape"])
    if dtype.startswith(("F4", "F6_", "F8_")):
        raise SpecError(f"{path}: {key!r} is quantised, as {dtype}; save it in 16 bits or more")
    return file.get_tensor(key)
