"""NAME.tuning.json: reading each version of it, and writing the latest."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from convgen.base import limits
from convgen.base.files import write_whole
from convgen.compiler.tuning import version_1
from convgen.compiler.tuning.entries import Entry, Tuning
from convgen.errors import SpecError

VERSION = 3
LINE_LENGTH = 120


class _Document(BaseModel):
    layers: list[Entry]


def tuning_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.tuning.json"


def read_tuning(folder: Path | None, name: str) -> Tuning:
    return Tuning() if folder is None else _read(tuning_path(folder, name))


def read_for_update(path: Path) -> Tuning:
    """Refuses a file whose entries would be lost by writing it again."""
    tuning = _read(path)
    if tuning.ignored:
        raise SpecError(f"cannot add to {path}: {tuning.ignored}; upgrade convgen, or move the file away")
    return tuning


def add_entry(path: Path, entry: Entry) -> None:
    """The file is read afresh, since a user or another run may have changed it during the timing."""
    write_tuning(path, read_for_update(path).with_entry(entry))


def write_tuning(path: Path, tuning: Tuning) -> None:
    layers = [
        entry.model_dump(exclude_defaults=True)
        | {"task": entry.task and entry.task.model_dump(exclude_none=True)}
        for entry in tuning.entries
    ]
    write_whole(path, f"{_text({'version': VERSION, 'layers': layers})}\n".encode())


def _read(path: Path) -> Tuning:
    if not path.is_file():
        return Tuning()
    try:
        if path.stat().st_size > limits.TUNING_BYTES:
            raise ValueError(f"it passes the limit of {limits.TUNING_BYTES:,} bytes")
        document = json.loads(content := path.read_bytes())
        if (version := document["version"]) not in (1, 2, VERSION):
            cause = f"it is of version {version!r:.20}, and this convgen reads 1 to {VERSION}"
            return Tuning(ignored=cause, content=content)
        layers = list(map(version_1.migrated, document["layers"])) if version == 1 else document["layers"]
        return Tuning(_Document(layers=layers).layers, content=content)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        remedy = "mend it, or delete it and run `convgen tune`"
        raise SpecError(f"{path} is no tuning file ({_cause(error)}); {remedy}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _text(value: Any, margin: str = "") -> str:
    """JSON with a line for each part of whatever is long, so that a change shows plainly in a diff."""
    flat, inner = json.dumps(value), margin + "  "
    if len(margin + flat) <= LINE_LENGTH or not isinstance(value, dict | list | tuple):
        return flat
    if isinstance(value, dict):
        parts = [f"{json.dumps(name)}: {_text(part, inner)}" for name, part in value.items()]
    else:
        parts = [_text(part, inner) for part in value]
    return f"{flat[0]}\n" + ",\n".join(inner + part for part in parts) + f"\n{margin}{flat[-1]}"
