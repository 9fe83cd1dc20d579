"""Writing a generated folder without losing anything, and reading one back."""

import codecs
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convgen.base.files import write_together
from convgen.emit.c_launcher import header_text
from convgen.emit.text import module_text
from convgen.errors import SpecError
from convgen.export.geometry import first_change, geometry_of
from convgen.export.manifest import FILE_NAME, Manifest, manifest_text, read_manifest
from convgen.export.repacking import repacked
from convgen.ir.dtypes import Array
from convgen.program.records import Program


class Companion(NamedTuple):
    """A file that lay beside the spec."""

    original: Path
    content: bytes


def write_folder(
    parent: Path,
    spec: dict[str, Any],
    program: Program,
    source: str,
    weights: Array | None,
    companions: Mapping[str, Companion] | None = None,
    force: bool = False,
    unedited_digest: str | None = None,
) -> Path:
    """`companions` are copied in under those names, so that the folder alone can be run or built again.

    For a `source` that was edited, the manifest keeps `unedited_digest`, so that later builds see the edit.
    """
    name = program.name
    folder = parent / name
    texts = {f"{name}.cu": source, f"{name}.h": header_text(program), "__init__.py": module_text(program)}
    files = {file: text.encode() for file, text in texts.items()}
    try:
        earlier = _earlier_manifest(folder)
        ours = earlier.files if earlier else {}
        for file, (path, content) in (companions or {}).items():
            # Where the spec lies in the folder, so may the original, and that stays the user's.
            if file in ours or os.path.realpath(path) != os.path.realpath(folder / file):
                files[file] = content
        if weights is not None:
            files[f"{name}.weights"] = weights.tobytes()
        digests = {file: _digest(file, content) for file, content in files.items()}
        if unedited_digest:
            digests[f"{name}.cu"] = unedited_digest
        manifest = Manifest(spec=spec, program=program, geometry=geometry_of(source), files=digests)
        files[FILE_NAME] = manifest_text(manifest).encode()
        dropped = {file: None for file in ours if file not in files and file in os.listdir(folder)}
        if not force:
            _refuse_to_overwrite(folder, files | dict.fromkeys(dropped, b""), earlier)
        write_together(folder, dropped | files)
    except OSError as error:
        raise SpecError(f"cannot write {folder}: {error.strerror or error}") from None
    return folder


def weights_packed_in(folder: Path, program: Program, force: bool = False) -> Array | None:
    """Those of an earlier build, for a new one. With `force`, ones that do not suit it are left behind."""
    if not (manifest := _earlier_manifest(folder)):
        return None
    try:
        if (earlier := read_packed_weights(folder, manifest)) is None:
            return None
        if (packed := repacked(earlier, manifest.program, program)) is None:
            raise SpecError(f"{folder / manifest.program.name}.weights is packed for other kernels")
    except SpecError as error:
        if force:
            return None
        remedy = "pass --weights to pack it again, or --force (force=True) to build without it"
        raise SpecError(f"{error}; {remedy}") from None
    return packed


def read_folder(folder: Path) -> tuple[Manifest, str]:
    """The manifest, and the CUDA text as it lies there."""
    manifest = read_manifest(folder)
    path = folder / f"{manifest.program.name}.cu"
    source = _read_source(path)
    if change := first_change(manifest.geometry, source):
        raise SpecError(
            f"{path}: its launch geometry no longer matches the manifest: {change}. Edit only the bodies of "
            "kernels, or change the spec and build again"
        )
    return manifest, source


def is_edited(folder: Path) -> bool:
    """Whether its .cu is there, and is not what convgen wrote."""
    manifest = read_manifest(folder)
    path = folder / f"{manifest.program.name}.cu"
    return path.exists() and unedited_digest(manifest, _read_source(path)) is not None


def unedited_digest(manifest: Manifest, source: str) -> str | None:
    """That of the .cu that convgen wrote, or None if `source` is that text."""
    file = f"{manifest.program.name}.cu"
    return None if _digest(file, source.encode()) == manifest.files[file] else manifest.files[file]


def read_packed_weights(folder: Path, manifest: Manifest) -> Array | None:
    path = folder / f"{manifest.program.name}.weights"
    if path.name not in manifest.files or not path.exists():
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    if _digest(path.name, content) != manifest.files[path.name]:
        raise SpecError(f"{path}: not the weights that were built with this folder; build it again")
    return np.frombuffer(content, np.uint8)


def _read_source(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SpecError(f"cannot read {path}: {error}") from None


def _earlier_manifest(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except SpecError:
        return None


def _digest(file: str, content: bytes) -> str:
    """Git may have changed a text file's line endings, which is no edit."""
    return hashlib.sha256(
        content if file.endswith(".weights") else content.replace(b"\r\n", b"\n")
    ).hexdigest()


def _refuse_to_overwrite(folder: Path, files: dict[str, bytes], earlier: Manifest | None) -> None:
    ours = earlier.files if earlier else {}
    for file, content in files.items():
        path = folder / file
        if not path.exists() or (file == FILE_NAME and earlier):
            continue
        present = path.read_bytes().removeprefix(codecs.BOM_UTF8 if file.endswith(".cu") else b"")
        if _digest(file, present) not in (ours.get(file), _digest(file, content)):
            story = "was edited since it was built" if file in ours else "is not known to be convgen's"
            raise SpecError(f"{path} {story}; move it away, build elsewhere, or pass --force (force=True)")
