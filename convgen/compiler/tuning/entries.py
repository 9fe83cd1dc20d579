"""What was tuned and what won, and which entry a task gets."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from convgen.compiler.lowering.choice import Choice, choose, is_distrusted, offered
from convgen.compiler.tuning.key import AnyTaskData, FusedData, TaskKey, has_key, keys_for
from convgen.errors import SpecError
from convgen.kernels.core.task import Task

APART = "apart"  # in a family's place: a fused task's layers are faster alone


class Entry(BaseModel, frozen=True, extra="allow"):
    # What was tuned.
    arch: str
    batch: int
    named_sizes: bool = False
    task: AnyTaskData | None  # None if version 1's lines could not be read
    # What won.
    family: str
    schedule: dict[str, int]
    us: float
    apart_us: float | None = None  # of a fused task's layers alone
    # For the reader alone, as is any field that a user adds.
    layer: str
    card: str
    untuned_us: float | None  # None if the cost model's choice failed

    @property
    def key(self) -> TaskKey | None:
        return TaskKey(self.arch, self.batch, self.task, self.named_sizes) if self.task else None

    @property
    def is_fused(self) -> bool:
        return isinstance(self.task, FusedData)


class Tuning:
    def __init__(
        self, entries: Iterable[Entry] = (), ignored: str | None = None, content: bytes = b""
    ) -> None:
        self.entries = tuple(entries)
        self.ignored = ignored  # why a file that is there gave no entries
        self.content = content  # of that file, as it was read
        self._by_key = {entry.key: entry for entry in self.entries}

    def entry_for(self, task: Task[Any]) -> Entry | None:
        """The last entry for this very task, or else for a wider key."""
        if not self.entries or not has_key(task):
            return None
        return next(filter(None, map(self._by_key.get, keys_for(task))), None)

    def choose(self, task: Task[Any], distrusted: Collection[str] = ()) -> Choice:
        """An entry counts only while its family still offers that schedule for this very task."""
        entry = self.entry_for(task)
        if entry and entry.family == APART and entry.is_fused:
            raise SpecError("the tuning file says that its layers are faster apart")
        if (
            entry
            and not is_distrusted(entry.family, task, distrusted)
            and (choice := offered(task, entry.family, entry.schedule))
        ):
            reason, saved_us = "the tuning file says that it is fastest", (entry.apart_us or 0) - entry.us
            return replace(choice, reason=reason, timed=entry.is_fused == task.is_fused, saved_us=saved_us)
        return choose(task, distrusted)

    def with_entry(self, new: Entry) -> "Tuning":
        """It takes the place of any earlier timing of its layer. An outline may serve another layer too."""
        outline = new.key.outline() if new.key and not new.named_sizes else new.key
        entries = [
            new if old.key == new.key or (old.key, old.layer) == (outline, new.layer) else old
            for old in self.entries
        ]
        return Tuning({id(entry): entry for entry in (*entries, new)}.values())
