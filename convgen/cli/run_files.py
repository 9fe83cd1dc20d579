"""The files that `run` reads: arrays, pictures and class names."""

import json
from pathlib import Path

import numpy as np

from convgen import pictures
from convgen.dtypes import Array
from convgen.errors import SpecError
from convgen.hub import local_path
from convgen.net import Net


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
    shape = net.program.inputs[name].shape
    if path.suffix.lower() != ".npy":
        return pictures.prepare(path, net.spec.image, shape)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise SpecError(f"{path}: cannot read it as an array of numbers: {error}") from None
    return array[None] if array.shape == shape[1:] else array


def read_labels(name: str | None, folder: Path | None) -> dict[int, str]:
    """A name on each line; or JSON with a list, a table from numbers, or a model's `id2label`."""
    if name is None:
        return {}
    path = local_path(name, "config.json", folder)
    try:
        text = path.read_text(encoding="utf-8-sig")
        names = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
        pairs = enumerate(names) if isinstance(names, list) else names.get("id2label", names).items()
        return {int(number): str(label).strip() for number, label in pairs}
    except (OSError, ValueError, AttributeError) as error:
        raise SpecError(f"{path}: cannot read class names from it: {error}") from None
