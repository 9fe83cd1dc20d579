"""Tensors whose bytes lie in files beside the model."""

import os
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo

from convgen.errors import SpecError


def external_bytes(tensor: onnx.TensorProto, model: Path | None) -> bytes:
    """Not through onnx's own reader, which refuses every link, hard or soft."""
    if model is None:
        raise SpecError("its data is external; give the model's path, or load that data with onnx.load")
    info = ExternalDataInfo(tensor)
    path = _located(info.location, model)
    start, size = info.offset or 0, path.stat().st_size
    length = size - start if info.length is None else info.length
    if not path.is_file() or not 0 <= start <= start + length <= size:
        raise SpecError(f"its data, {info.location!r}, is no file or is cut short; copy it again")
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def _located(location: str, model: Path) -> Path:
    """A model must not read a user's other files, by its own words or through a link that came with it."""
    folder = Path(os.path.realpath(model.parent))
    path = Path(os.path.realpath(folder / location))
    is_named_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
    if not is_named_inside or not any(map(path.is_relative_to, (folder, *_stores(folder / model.name)))):
        raise SpecError(f"its data, {location!r}, lies outside the model's folder")
    return path


def _stores(model: Path) -> list[Path]:
    """Where the model is a link into a store of files, its data may be another link into that store."""
    if not model.is_symlink():
        return []
    store = Path(os.path.realpath((model.parent / model.readlink()).parent))
    # In the Hugging Face cache, a file in REPOSITORY/blobs may itself link to the blobs that all share.
    shared = [store.parent.parent / "blobs"] if store.name == "blobs" else []
    return [store, *shared]
