"""What was tuned and what won, and which entry a task gets."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from convgen.compiler.lowering.choice import Choice, choose, offered
from convgen.compiler.tuning.key import TUNED_OPS, AnyTaskData, TaskKey, key_of
from convgen.kernels.core.task import Task


class Entry(BaseModel, frozen=True, extra="allow"):
    # What was tuned.
    arch: str
    batch: int
    task: AnyTaskData | None  # None if version 1's lines could not be read
    # What won.
    family: str
    schedule: dict[str, int]
    # For the reader alone, as is any field that a user adds.
    layer: str
    card: str
    us: float
    untuned_us: float | None  # None if the cost model's choice failed

    @property
    def key(self) -> TaskKey | None:
        return TaskKey(self.arch, self.batch, self.task) if self.task else None


class Tuning:
    def __init__(
        self, entries: Iterable[Entry] = (), ignored: str | None = None, content: bytes = b""
    ) -> None:
        self.entries = tuple(entries)
        self.ignored = ignored  # why a file that is there gave no entries
        self.content = content  # of that file, as it was read
        self._by_key = {entry.key: entry for entry in self.entries}

    def entry_for(self, task: Task[Any]) -> Entry | None:
        """The last entry for this very task, or else the last from version 1 for its outline.

        A product keeps its entry when it takes in a prologue or a statistic, but not another product.
        """
        if not self.entries or not isinstance(task.op, TUNED_OPS):
            return None
        if any(isinstance(stage.op, TUNED_OPS) for stage in task.later):
            return None
        key = key_of(task)
        return self._by_key.get(key) or self._by_key.get(key.outline())

    def choose(self, task: Task[Any], distrusted: Collection[str] = ()) -> Choice:
        """An entry counts only while its family still offers that schedule for this very task."""
        entry = self.entry_for(task)
        if (
            entry
            and entry.family not in distrusted
            and (choice := offered(task, entry.family, entry.schedule))
        ):
            return replace(choice, reason="the tuning file says that it is fastest", timed=True)
        return choose(task, distrusted)

    def with_entry(self, new: Entry) -> "Tuning":
        """It takes the place of any earlier timing of its layer. An outline may serve another layer too."""
        outline = new.key and new.key.outline()
        entries = [
            new if old.key == new.key or (old.key, old.layer) == (outline, new.layer) else old
            for old in self.entries
        ]
        return Tuning({id(entry): entry for entry in (*entries, new)}.values())
