"""manifest.json: the spec, the launches and how each weight is packed, as versioned data."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from convgen.base import limits
from convgen.errors import SpecError
from convgen.export import version_1
from convgen.export.geometry import Geometry
from convgen.ir.named_sizes import NamedSize
from convgen.program.records import Program

FILE_NAME = "manifest.json"
VERSION = 2
_LINE_WIDTH = 110


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    spec: dict[str, Any]
    program: Program
    geometry: Geometry
    files: dict[str, str]  # the SHA-256 of each file as `build` wrote it


def manifest_text(manifest: Manifest) -> str:
    # A spec given as a dict may hold NumPy's numbers and arrays.
    content = json.loads(json.dumps(manifest.model_dump(exclude_defaults=True), default=lambda x: x.tolist()))
    return _laid_out({"version": VERSION, "checksum": _checksum(content), **content}) + "\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        if path.stat().st_size > limits.MANIFEST_BYTES:
            raise SpecError(f"{path}: larger than the limit for a manifest, {limits.MANIFEST_BYTES:,} bytes")
        content = json.loads(path.read_bytes())
        version = content.pop("version", None) if isinstance(content, dict) else None
        if version not in (1, VERSION):
            newer = isinstance(version, int) and version > VERSION
            raise SpecError(f"{path}: " + ("a newer convgen wrote it; upgrade" if newer else "not convgen's"))
        if content.pop("checksum", None) != _checksum(content):
            raise SpecError(f"{path}: edited or damaged; restore it, or build the folder again from its spec")
        content = version_1.migrated(content) if version == 1 else content
        names = content["program"].get("sizes", {}).get("names", [])
        return Manifest.model_validate(content, context=[NamedSize(**each).size for each in names])
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}; name a folder that `convgen build` wrote") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise SpecError(f"{path}: damaged ({str(error).splitlines()[0]}); build the folder again") from None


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
