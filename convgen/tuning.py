"""NAME.tuning.json: the schedules that `convgen tune` found fastest, for `build` and `compile` to use."""

import json
import warnings
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from convgen import limits
from convgen.errors import SpecError
from convgen.files import write_whole
from convgen.kernels.task import Task
from convgen.lowering.choice import Choice, choose, offered

VERSION = 1
TaskKey = tuple[str, int, tuple[str, ...]]


class Entry(BaseModel, frozen=True):
    # What was tuned.
    arch: str
    batch: int
    task: tuple[str, ...]
    # What won.
    family: str
    schedule: dict[str, int]
    # For the reader alone.
    layer: str
    card: str
    us: float
    untuned_us: float | None  # None if the cost model's choice failed

    @property
    def key(self) -> TaskKey:
        return self.arch, self.batch, self.task


def key_of(task: Task[Any]) -> TaskKey:
    return task.target.name, task.batch, tuple(task.describe())


class Tuning:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = {entry.key: entry for entry in entries}

    def choose(self, task: Task[Any], distrusted: Collection[str] = ()) -> Choice:
        """An entry counts only while its family still offers that schedule for this very task."""
        entry = self.entries.get(key_of(task)) if self.entries else None
        if (
            entry
            and entry.family not in distrusted
            and (choice := offered(task, entry.family, entry.schedule))
        ):
            return replace(choice, reason="the tuning file says that it is fastest")
        return choose(task, distrusted)


def tuning_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.tuning.json"


def read_tuning(folder: Path | None, name: str) -> Tuning:
    if folder is None or not (path := tuning_path(folder, name)).is_file():
        return Tuning()
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(limits.SPEC_BYTES))
        if document["version"] != VERSION:
            warnings.warn(f"{path} is of another version, and is ignored; run `convgen tune`", stacklevel=2)
            return Tuning()
        return Tuning(map(Entry.model_validate, document["layers"]))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        remedy = "mend it, or delete it and run `convgen tune`"
        raise SpecError(f"{path} is no tuning file ({_cause(error)}); {remedy}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return ": ".join([*map(str, fault["loc"]), fault["msg"]])
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def write_tuning(path: Path, tuning: Tuning) -> None:
    """One line for each field, so that a change shows plainly in a diff."""

    def text(entry: Entry) -> str:
        lines = (f"      {json.dumps(key)}: {json.dumps(value)}" for key, value in entry.model_dump().items())
        return "    {\n" + ",\n".join(lines) + "\n    }"

    layers = ",\n".join(map(text, tuning.entries.values()))
    write_whole(path, f'{{\n  "version": {VERSION},\n  "layers": [\n{layers}\n  ]\n}}\n'.encode())
