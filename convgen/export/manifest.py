"""manifest.json: the spec, the launches and how each weight is packed, as versioned data."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from convgen.base import limits
from convgen.errors import SpecError
from convgen.export import version_1
from convgen.export.geometry import Geometry
from convgen.ir.named_sizes import CHUNK_START, SM_COUNT, NamedSize
from convgen.ir.open_extents import with_extents
from convgen.ir.size import BATCH, Size
from convgen.ir.size_parsing import parse_size
from convgen.program.records import Program
from convgen.program.shorthand import Shorthand

FILE_NAME = "manifest.json"
VERSION = 3
_LINE_WIDTH = 110


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    spec: dict[str, Any]
    program: Program
    geometry: Geometry
    files: dict[str, str]  # the SHA-256 of each file as `build` wrote it


def manifest_text(manifest: Manifest) -> str:
    short = _shorthand_of(manifest.program)
    stored = manifest.model_dump(exclude_defaults=True, context=short and cache(short))
    if short and short.definitions:
        stored["shorthand"] = short.definitions
    # A spec given as a dict may hold NumPy's numbers and arrays.
    content = json.loads(json.dumps(stored, default=lambda x: x.tolist()))
    return _laid_out({"version": VERSION, "checksum": _checksum(content), **content}) + "\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        if path.stat().st_size > limits.MANIFEST_BYTES:
            raise SpecError(f"{path}: larger than the limit for a manifest, {limits.MANIFEST_BYTES:,} bytes")
        content = json.loads(path.read_bytes())
        version = content.pop("version", None) if isinstance(content, dict) else None
        if version not in range(1, VERSION + 1):
            newer = isinstance(version, int) and version > VERSION
            raise SpecError(f"{path}: " + ("a newer convgen wrote it; upgrade" if newer else "not convgen's"))
        if content.pop("checksum", None) != _checksum(content):
            raise SpecError(f"{path}: edited or damaged; restore it, or build the folder again from its spec")
        content = version_1.migrated(content) if version == 1 else content
        read_size = _size_reader(content["program"], content.pop("shorthand", {}))
        return Manifest.model_validate(content, context=read_size)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}; name a folder that `convgen build` wrote") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise SpecError(f"{path}: damaged ({str(error).splitlines()[0]}); build the folder again") from None


def _shorthand_of(program: Program) -> Shorthand | None:
    sizes: list[Size] = []

    def note(size: Size) -> Size:
        sizes.append(size)
        return size

    if program.sizes:
        with_extents((program, *program.buffers.values()), note)
    return Shorthand(program, sizes) if sizes else None


def _size_reader(program: dict[str, Any], shorthand: dict[str, str]) -> Callable[[str], Size]:
    named = (NamedSize(**each).size for each in program.get("sizes", {}).get("names", []))
    known = {str(size): size for size in (BATCH, SM_COUNT, CHUNK_START, *named)}
    for name, text in dict(shorthand).items():
        known[name] = parse_size(text, known)
    return cache(lambda text: parse_size(text, known))


def _checksum(content: object) -> str:
    """Launches go to a GPU unchecked, so a manifest that is not as it was written is refused whole."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _laid_out(value: object, indent: str = "") -> str:
    """JSON in which whatever fits on a line stays on one."""
    line, inner = json.dumps(value), indent + " "
    if len(indent + line) > _LINE_WIDTH and isinstance(value, dict):
        items = (f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if len(indent + line) > _LINE_WIDTH and isinstance(value, list) and not isinstance(value[0], int | float):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    return line
