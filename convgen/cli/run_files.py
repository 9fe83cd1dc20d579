"""The files that `run` reads and writes: arrays, pictures and class names."""

import io
import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convgen.checkpoint.hub import local_path
from convgen.cli import pictures
from convgen.errors import SpecError
from convgen.ir.dtypes import Array
from convgen.ir.shapes import is_open
from convgen.net.net import Net


def input_paths(net: Net, written: list[str]) -> dict[str, Path]:
    """From FILE, once for each input in order, or NAME=FILE."""
    names = list(net.program.inputs)
    paths = {}
    for text, default in zip(written, names, strict=False):
        name, equals, file = text.partition("=")
        is_named = bool(equals) and name in names
        paths[name if is_named else default] = Path(file if is_named else text)
    if len(written) != len(names) or len(paths) != len(names):
        raise SpecError(f"{net.name} takes the inputs {names}; give --input once for each, as NAME=FILE")
    return paths


def read_input(net: Net, name: str, path: Path) -> Array | pictures.Picture:
    shape, dtype = net.program.inputs[name].shape, net.program.inputs[name].dtype
    if path.suffix.lower() == ".npz":
        raise SpecError(f"{path}: give each input as a .npy file of its own, from numpy.save")
    if path.suffix.lower() != ".npy":
        return pictures.prepare(path, net.spec.image, shape, dtype)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise SpecError(f"{path}: cannot read it as an array of numbers: {error}") from None
    lacks_batch = array.ndim == len(shape) - 1 and (
        array.shape[:1] == shape[1:2] or any(map(is_open, shape[1:2]))
    )
    return array[None] if lacks_batch else array


def npy_bytes(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """numpy.savez takes names as keywords, and a layer may be called "file"."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", npy_bytes(array))
    return file.getvalue()


def read_labels(name: str | None, folder: Path | None, counts: Collection[int]) -> dict[int, str]:
    """A name on each line, or JSON. `counts` are the numbers of classes that the net's outputs have."""
    if name is None:
        return {}
    path = local_path(name, "config.json", folder)
    try:
        text = path.read_text(encoding="utf-8-sig")
        labels = _numbered(json.loads(text) if path.suffix.lower() == ".json" else text.rstrip().splitlines())
    except UnicodeDecodeError:
        raise SpecError(f"{path}: cannot read class names from it: save it as UTF-8 text") from None
    except (OSError, ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecError(f"{path}: cannot read class names from it: {cause}") from None
    # A heading, a "background" line or numbers from 1 would put the wrong name on every class.
    if counts and not any(len(labels) == count and labels.keys() == set(range(count)) for count in counts):
        raise SpecError(
            f"{path}: it names {len(labels):,} classes from {min(labels, default=0)}, but the net has "
            f"{max(counts):,} from 0; give one name for each, with no heading"
        )
    return labels


def _numbered(names: Any) -> dict[int, str]:
    """From a list, a table from numbers or to them, or a model's `id2label`."""
    table = dict(enumerate(names)) if isinstance(names, list) else names.get("id2label", names)
    if not all(str(key).isdecimal() for key in table) and all(type(n) is int for n in table.values()):
        table = {number: label for label, number in table.items()}
    if strays := [key for key in table if not str(key).strip().isdecimal()]:
        raise ValueError(f"the key {strays[0]!r:.80} is no class number")
    # Keras lists an identifier and then a name for each class.
    labels = {int(number): label[-1] if isinstance(label, list) else label for number, label in table.items()}
    if odd := [number for number, label in labels.items() if not isinstance(label, str | int | float)]:
        raise ValueError(f"the name of class {odd[0]} is not text")
    return {number: " ".join(str(label).split()) for number, label in labels.items()}
