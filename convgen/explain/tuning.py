"""Which entries of a tuning file a net does not use, and why."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convgen.compiler.lowering.choice import offered, why_not_offered
from convgen.compiler.lowering.lower import Compilation, fusions_in
from convgen.compiler.tuning import APART, Entry, TaskKey, Tuning, has_key, key_of
from convgen.compiler.tuning.key import FusedData, MatricesData, OtherData, TaskData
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
    is_run: bool  # or else the net groups its nodes in another way


def tuning_report(tuning: Tuning, compilation: Compilation) -> TuningReport | None:
    if not tuning.entries and not tuning.ignored:
        return None
    groups = {(group.name, group.layers) for group in compilation.program.groups}
    run = [piece for piece in compilation.pieces if (piece.name, piece.layers) in groups]
    others = [*(part for piece in run for part in piece.parts), *fusions_in(compilation)]
    layers = [
        _Layer(piece.name, piece.task, key_of(piece.task), tuning.entry_for(piece.task), is_run)
        for is_run, pieces in ((True, run), (False, others))
        for piece in pieces
        if has_key(piece.task)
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
    if served := [layer for layer in layers if layer.entry is entry]:
        return _why_passed_over(entry, served)

    # It is held against the layer that it was timed on, or else against layers with the same filter.
    named = [each for each in layers if each.name == entry.layer and _ops(each.key) == _ops(key)]
    alike = [layer for layer in layers if _filters(layer.key) == _filters(key)]
    if any(key in layer.key.wider() for layer in alike):
        return "a newer entry is for the same task"
    if not named and not alike:
        return "it matches no layer that can be tuned"
    fewest = min((_differences(key, layer) for layer in named or alike), key=len)
    return "; ".join(fewest)


def _why_passed_over(entry: Entry, layers: list[_Layer]) -> str | None:
    """For an entry that these layers match."""
    task = layers[0].task
    if entry.family == APART and entry.is_fused:
        return "the folder was built without it" if any(layer.is_run for layer in layers) else None
    takers = [layer for layer in layers if offered(layer.task, entry.family, entry.schedule)]
    if not takers:
        return why_not_offered(task, entry.family, entry.schedule)
    if any(layer.is_run for layer in takers):
        return None
    return "another grouping of its layers saves more" if entry.is_fused else "its layer is fused with others"


def _stages(key: TaskKey) -> list[TaskData | MatricesData | OtherData]:
    return [stage.task for stage in key.task.stages] if isinstance(key.task, FusedData) else [key.task]


def _ops(key: TaskKey) -> int:
    """How many it fuses, or 0."""
    return len(key.task.stages) if isinstance(key.task, FusedData) else 0


def _filters(key: TaskKey) -> list[object]:
    def of(task: TaskData | MatricesData | OtherData) -> object:
        if isinstance(task, OtherData):
            return task.kind
        window = (task.kernel_size, task.groups) if isinstance(task, TaskData) else ()
        return task.op, *window, task.input.shape[:1], task.output.shape[:1]

    return [key.task.op, *map(of, _stages(key))]


def _differences(tuned: TaskKey, layer: _Layer) -> list[str]:
    """Of the task's, only the first: another shape brings other strides, and another output."""
    actual = layer.key.outline() if tuned.task == tuned.task.outline() else layer.key
    found = []
    if tuned.arch != actual.arch:
        found.append(f"it was tuned for {tuned.arch}, not {actual.arch}")
    if tuned.batch != actual.batch:
        found.append(f"it was tuned at batch {tuned.batch}, not {actual.batch}")
    if tuned.named_sizes and not layer.key.named_sizes:
        found.append("it was tuned with named sizes")
    if tuned.task != actual.task:
        field, was, now = next(_changes(_fields(tuned.task.model_dump()), _fields(actual.task.model_dump())))
        found.append(f"its {field} is {json.dumps(was)}, and {layer.name!r} has {json.dumps(now)}")
    return found


def _fields(task: dict[str, Any]) -> dict[str, Any]:
    """With stages by their places, and an epilogue as the list of its ops and then each step by its place."""
    if stages := task.get("stages"):
        return {f"stage {place}": _fields(each.pop("task")) | each for place, each in enumerate(stages, 1)}
    steps = {f"epilogue step {place}": step for place, step in enumerate(task["epilogue"], 1)}
    return task | {"epilogue": [step["op"] for step in task["epilogue"]]} | steps


def _changes(was: Any, now: Any, *path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was:
            yield from _changes(was[name], now.get(name), *path, name)
    elif was != now:
        yield " ".join(path), was, now
