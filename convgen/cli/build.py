import os
from pathlib import Path
from typing import Annotated

import typer

from convgen.api import load
from convgen.cli import options
from convgen.cli.nets import is_folder_as_built, plan_net
from convgen.cli.printing import print_json, progress_bar, sizes_entry
from convgen.errors import SpecError
from convgen.export.folder import is_edited
from convgen.export.manifest import read_manifest
from convgen.net.building import valid_name
from convgen.runtime.selection import EMULATOR


def command(
    source: options.Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where NAME/ goes.")] = Path("generated"),
    name: Annotated[
        str | None, typer.Option("--name", help="Of the folder, its files and its C symbols.")
    ] = None,
    arch: options.Arch = None,
    weights: options.Weights = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    input_shape: options.InputShape = None,
    size: options.Size = None,
    force: Annotated[bool, typer.Option("--force", help="Go ahead where that leaves edits behind.")] = False,
    json: options.Json = False,
) -> None:
    """Write a folder of CUDA, a C header and a Python module, and compile it to prove it. Needs no GPU."""
    overrides = options.Overrides(arch, dtype, layout, input_shape, size)
    if name is not None:
        valid_name(name)  # before any time is spent
    keeps_edit = not force and _is_edited_folder_built_elsewhere(Path(source), output, name)
    if keeps_edit and not is_folder_as_built(source, overrides):
        raise SpecError(
            f"the .cu in {source} was edited, and these options give other kernels; "
            "leave them out to keep the edit, or pass --force to build without it"
        )
    with progress_bar("compiling"):
        net = load(source, weights, device=EMULATOR) if keeps_edit else plan_net(source, weights, overrides)
        folder = net.build(output, name, force=force)

    manifest = read_manifest(folder)
    program = manifest.program
    kernels = [launch.kernel for launch in program.launches]
    workspace = program.typical.workspace_bytes(program.batch)
    weights_file = str(folder / file) if (file := f"{program.name}.weights") in manifest.files else None
    if json:
        print_json(
            {
                "folder": str(folder),
                "arch": program.arch,
                "kernels": kernels,
                "weights_bytes": program.weights_bytes,
                "weights_file": weights_file,
                "workspace_bytes": workspace,
                "fixed_batch": program.fixed_batch,
                **sizes_entry(program.sizes),
            }
        )
        return
    to_come = " (not written: pass --weights)" if program.weights_bytes and not weights_file else ""
    print(
        f"wrote {folder} for {program.arch}: {len(kernels)} launch{'es' * (len(kernels) != 1)}, "
        f"{program.weights_bytes:,} bytes of weights{to_come}, {workspace:,} bytes of workspace at "
        f"{'the fixed ' * program.fixed_batch}batch {program.batch}"
        + "".join(f", {each.name} {each.typical}" for each in program.sizes)
        + "; it keeps your edit, which --force would undo" * keeps_edit
    )


def _is_edited_folder_built_elsewhere(source: Path, output: Path, name: str | None) -> bool:
    """To build a folder over itself is to make it again from its spec, which stops at any edit."""
    if not (os.path.isdir(source) and is_edited(source)):
        return False
    written = output / (name or read_manifest(source).program.name)
    return os.path.realpath(written) != os.path.realpath(source)
