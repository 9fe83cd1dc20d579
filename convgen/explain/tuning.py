"""Which entries of a tuning file a net does not use, and why."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convgen.compiler.lowering.choice import offered, why_not_offered
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.tuning import Entry, TaskKey, Tuning, key_of
from convgen.compiler.tuning.key import TUNED_OPS, TaskData
from convgen.kernels.core.task import Task


@dataclass(frozen=True)
class UnusedEntry:
    index: int  # in the file's `layers`, from 0
    layer: str
    reason: str


@dataclass(frozen=True)
class TuningReport:
    entries: int
    unused: tuple[UnusedEntry, ...]
    ignored: str | None  # why the whole file is

    def __str__(self) -> str:
        if self.ignored:
            return f"the tuning file is ignored: {self.ignored}"
        return f"tuning file entries used: {self.entries - len(self.unused)} of {self.entries}"


@dataclass(frozen=True)
class _Layer:
    name: str
    task: Task[Any]
    key: TaskKey
    entry: Entry | None


def tuning_report(tuning: Tuning, compilation: Compilation) -> TuningReport | None:
    if not tuning.entries and not tuning.ignored:
        return None
    layers = [
        _Layer(group.name, task, key_of(task), tuning.entry_for(task))
        for group in compilation.program.groups
        if (task := compilation.task_of(group)) and isinstance(task.op, TUNED_OPS)
    ]
    unused = tuple(
        UnusedEntry(index, entry.layer, reason)
        for index, entry in enumerate(tuning.entries)
        if (reason := _why_unused(entry, layers))
    )
    return TuningReport(len(tuning.entries), unused, tuning.ignored)


def _why_unused(entry: Entry, layers: list[_Layer]) -> str | None:
    if (key := entry.key) is None:
        return "its task is not one that `convgen tune` wrote"
    if tasks := [layer.task for layer in layers if layer.entry is entry]:
        if any(offered(task, entry.family, entry.schedule) for task in tasks):
            return None
        return why_not_offered(tasks[0], entry.family, entry.schedule)

    # It is held against the layer that it was timed on, or else against layers with the same filter.
    named = [layer for layer in layers if layer.name == entry.layer]
    alike = [layer for layer in layers if _filter(layer.key) == _filter(key)]
    if same := [layer for layer in alike if key in (layer.key, layer.key.outline())]:
        superseded = any(layer.entry for layer in same)
        return "a newer entry is for the same task" if superseded else "its layer is fused with another"
    if not named and not alike:
        return "it matches no layer that can be tuned"
    fewest = min((_differences(key, layer) for layer in named or alike), key=len)
    return "; ".join(fewest)


def _filter(key: TaskKey) -> tuple[object, ...]:
    task = key.task
    window = (task.kernel_size, task.groups) if isinstance(task, TaskData) else ()
    return task.op, *window, task.input.shape[:1], task.output.shape[:1]


def _differences(tuned: TaskKey, layer: _Layer) -> list[str]:
    """Of the task's, only the first: another shape brings other strides, and another output."""
    actual = layer.key.outline() if tuned == tuned.outline() else layer.key
    found = []
    if tuned.arch != actual.arch:
        found.append(f"it was tuned for {tuned.arch}, not {actual.arch}")
    if tuned.batch != actual.batch:
        found.append(f"it was tuned at batch {tuned.batch}, not {actual.batch}")
    if tuned.task != actual.task:
        field, was, now = next(_changes(_fields(tuned), _fields(actual)))
        found.append(f"its {field} is {json.dumps(was)}, and {layer.name!r} has {json.dumps(now)}")
    return found


def _fields(key: TaskKey) -> dict[str, Any]:
    """With the epilogue as the list of its ops, and then each step by its place."""
    fields = key.task.model_dump()
    steps = {f"epilogue step {place}": step for place, step in enumerate(fields["epilogue"], 1)}
    return fields | {"epilogue": [step.op for step in key.task.epilogue]} | steps


def _changes(was: Any, now: Any, *path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was:
            yield from _changes(was[name], now.get(name), *path, name)
    elif was != now:
        yield " ".join(path), was, now
