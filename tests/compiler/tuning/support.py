"""Short ways to tune a spec with no GPU, and to ask what became of the entries."""

from dataclasses import asdict
from pathlib import Path

import tomli_w

from convgen.api import read_model
from convgen.compiler.driver import lower_model, spec_of
from convgen.compiler.lowering.choice import candidates
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.tuning import Entry, key_of, read_tuning
from convgen.explain.tuning import tuning_report
from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.window import Window
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.measure.tune import tunable
from convgen.program.target import target_named


def saved(spec):
    Path("tiny.toml").write_text(tomli_w.dumps(spec))
    return Path("tiny.toml")


def entries_for(source, arch="sm_80", family="implicit_gemm"):
    """Each layer with the family's last schedule, which the cost model does not choose."""
    entries = []
    for piece in tunable(pieces_of(spec_of(read_model(source)).graph, target_named(arch), fusing="none")):
        *_, choice = (choice for choice in candidates(piece.task) if choice.family.name == family)
        won = {"family": family, "schedule": asdict(choice.schedule)}
        notes = {"layer": piece.name, "card": "none", "us": 1, "untuned_us": None}
        entries.append(Entry(**key_of(piece.task)._asdict(), **won, **notes))
    return entries


def outcome(source, arch="sm_80"):
    """The groups that the tuning file chose for, by name, and why each other entry was not used."""
    lowered = lower_model(model := read_model(source), None, target_named(arch))
    report = tuning_report(read_tuning(model.folder, lowered.program.name), lowered)
    tuned = {group.name: group for group in lowered.program.groups if "tuning file" in group.reason}
    return tuned, [entry.reason for entry in report.unused]


def reword_comments(monkeypatch):
    monkeypatch.setattr(Task, "describe", lambda task: ["some other words"])
    for described in (Conv, ConvTranspose, Window, Tensor):
        monkeypatch.setattr(described, "__str__", lambda _: "reworded")
        monkeypatch.setattr(described, "__repr__", lambda _: "reworded")
    monkeypatch.setattr(Conv, "kind", "renamed")
