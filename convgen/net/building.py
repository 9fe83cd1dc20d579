"""A net to a generated folder: the very kernels that it runs, with what lay beside its source."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.tuning import Tuning, tuning_path
from convgen.emit.text import renamed_text
from convgen.errors import SpecError
from convgen.export.folder import Companion, weights_packed_in, write_folder
from convgen.frontends.spec.build import Spec
from convgen.frontends.spec.header import Header
from convgen.frontends.spec.tables import lower_keys, parse
from convgen.ir.dtypes import Array
from convgen.program.records import Program


@dataclass(frozen=True)
class Provenance:
    """Where a net came from, as far as `build` and `explain` need to know."""

    folder: Path | None = None  # of its source, if that was a file
    is_generated: bool = False  # then the folder may hold packed weights
    tuning: Tuning = field(default_factory=Tuning)  # as it was when the net was made
    unedited_digest: str | None = None  # if its .cu was edited: of what convgen had written


def build_folder(
    compilation: Compilation,
    provenance: Provenance,
    weights: Array | None,
    parent: Path,
    name: str | None,
    force: bool,
) -> Path:
    spec, program, source = compilation.spec, compilation.program, compilation.source
    if name is not None and valid_name(name) != program.name:
        spec, program = replace(spec, tables={**spec.tables, "name": name}), _renamed(program, name)
        source = renamed_text(source, compilation.program, program)
    # A net with no weights gets those of the folder that it came from, or else of the one that it replaces.
    for earlier in (provenance.folder if provenance.is_generated else None, parent / program.name):
        if weights is None and earlier:
            weights = weights_packed_in(earlier, program, force)
    tables, companions = _with_companions(spec, provenance, program.name)
    return write_folder(
        parent, tables, program, source, weights, companions, force, provenance.unedited_digest
    )


def valid_name(name: object) -> str:
    return parse(Header, {"name": name, "layers": []}).name


def _renamed(program: Program, name: str) -> Program:
    groups = (
        replace(
            group,
            launches=tuple(
                replace(launch, kernel=name + launch.kernel.removeprefix(program.name))
                for launch in group.launches
            ),
        )
        for group in program.groups
    )
    return replace(program, name=name, groups=tuple(groups))


def _with_companions(
    spec: Spec, provenance: Provenance, name: str
) -> tuple[dict[str, Any], dict[str, Companion]]:
    """The tuning and labels files that lie beside a spec, and its tables as they name the copies."""
    tables, beside, companions = spec.tables, provenance.folder or Path(), {}
    if content := provenance.tuning.content:
        companions[tuning_path(beside, name).name] = Companion(tuning_path(beside, spec.graph.name), content)
    if spec.image.labels and os.path.isfile(labels := beside / spec.image.labels):
        copy = f"{name}.labels" + (".json" if labels.suffix.lower() == ".json" else ".txt")
        try:
            companions[copy] = Companion(labels, labels.read_bytes())
        except OSError as error:
            raise SpecError(f"cannot read {labels}: {error.strerror}") from None
        tables = {**tables, "image": {**lower_keys(tables["image"]), "labels": copy}}
    return tables, companions
