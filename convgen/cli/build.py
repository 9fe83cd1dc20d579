import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from convgen.api import read_model
from convgen.checkpoint import load_checkpoint, pack_weights
from convgen.cli import options
from convgen.cli.nets import target_of
from convgen.cli.printing import print_json
from convgen.compiler.driver import lower_model, without_overflowing_folds
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.tuning import tuning_path
from convgen.export.folder import weights_packed_in, write_folder
from convgen.frontends.model import Model
from convgen.frontends.spec.build import Spec
from convgen.frontends.spec.tables import lower_keys
from convgen.ir.dtypes import Array
from convgen.nvrtc import compile_cuda
from convgen.program.target import Target


def command(
    source: options.Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where NAME/ goes.")] = Path("generated"),
    arch: options.Arch = None,
    weights: options.Weights = None,
    dtype: options.DType = None,
    input_shape: options.InputShape = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that were edited.")] = False,
    json: options.Json = False,
) -> None:
    """Write a folder of CUDA, a C header and a Python module, and compile it to prove it. Needs no GPU."""
    model = read_model(source, options.input_shapes(input_shape), weights)
    target = target_of(source, arch)
    compilation, packed = without_overflowing_folds(partial(_packed, dtype, target), model, dtype)
    spec, program = compilation.spec, compilation.program
    # With no weights given, those of the folder that is built from, or else over.
    for earlier in (Path(source), output / program.name):
        packed = weights_packed_in(earlier, program, force) if packed is None else packed
    compile_cuda(compilation.source, program.arch, f"{program.name}.cu")
    tables, companions = _with_companions(spec, model.folder or Path())
    folder = write_folder(output, tables, program, compilation.source, packed, companions, force)

    kernels = [launch.kernel for launch in program.launches]
    workspace = program.workspace_bytes(program.batch)
    weights_file = None if packed is None else str(folder / f"{program.name}.weights")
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
            }
        )
        return
    to_come = " (not written: pass --weights)" if program.weights_bytes and not weights_file else ""
    print(
        f"wrote {folder} for {program.arch}: {len(kernels)} launch{'es' * (len(kernels) != 1)}, "
        f"{program.weights_bytes:,} bytes of weights{to_come}, {workspace:,} bytes of workspace at "
        f"{'the fixed ' * program.fixed_batch}batch {program.batch}"
    )


def _packed(dtype: str | None, target: Target, model: Model) -> tuple[Compilation, Array | None]:
    compilation = lower_model(model, dtype, target)
    if model.weights is None:
        return compilation, None
    checkpoint = load_checkpoint(model.weights, compilation.spec.graph.stored_weights)
    return compilation, pack_weights(compilation.program, checkpoint)


def _with_companions(spec: Spec, beside: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """The tuning and labels files that lie beside a spec, and its tables as they name the copies."""
    tables, tuning = spec.tables, tuning_path(beside, spec.graph.name)
    companions = {tuning.name: tuning} if tuning.is_file() else {}
    if spec.image.labels and os.path.isfile(labels := beside / spec.image.labels):
        copy = f"{spec.graph.name}.labels" + (".json" if labels.suffix.lower() == ".json" else ".txt")
        companions[copy] = labels
        tables = {**tables, "image": {**lower_keys(tables["image"]), "labels": copy}}
    return tables, companions
