from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
import typer

from convgen.base.files import write_together
from convgen.checkpoint import load_checkpoint
from convgen.cli import options
from convgen.cli.printing import print_json, progress_bar, sizes_entry
from convgen.compiler.driver import spec_of
from convgen.errors import SpecError
from convgen.frontends.source import read_source
from convgen.frontends.spec.text import spec_text


def command(
    model: Annotated[str, typer.Argument(help="An .onnx file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for both files.")] = Path(),
    input_shape: options.InputShape = None,
    size: options.Size = None,
    weights: options.Weights = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files of the same names.")] = False,
    json: options.Json = False,
) -> None:
    """Write an ONNX model as a spec to edit, NAME.toml, and its weights, NAME.safetensors."""
    if not model.lower().endswith(".onnx"):
        raise SpecError(f"{model}: give an .onnx file")
    shapes, sizes = options.input_shapes(input_shape), options.named_sizes(size)
    with progress_bar("importing"):
        source = read_source(model, shapes, weights, sizes=sizes).with_layout(layout)
        spec = spec_of(source, dtype)
    graph = spec.graph
    tensors = load_checkpoint(source.weights or {}, graph.stored_weights)
    spec_path, weights_path = output / f"{graph.name}.toml", output / f"{graph.name}.safetensors"
    # The layers were worked out for these sizes, even where the model leaves them open.
    fixed = {"fixed_sizes": True} if any(len(node.shape) > 2 for node in graph.inputs) else {}
    packed = safetensors.numpy.save({key: np.ascontiguousarray(t) for key, t in tensors.items()})
    _write(
        output, {spec_path.name: spec_text(spec.tables | fixed).encode(), weights_path.name: packed}, force
    )

    layers = len(spec.tables["layers"])
    if json:
        paths = {"spec": str(spec_path), "weights": str(weights_path)}
        print_json({**paths, "layers": layers, "fixed_batch": graph.fixed_batch, **sizes_entry(graph.sizes)})
    else:
        batch = f"the fixed batch {graph.batch}" if graph.fixed_batch else graph.batches.of("batch")
        batch += "".join(f"; {each.name} {each.promises}" for each in graph.sizes)
        print(f"wrote {spec_path} and {weights_path}: {layers} layer{'s' * (layers != 1)}, for {batch}")


def _write(folder: Path, files: dict[str, bytes], force: bool) -> None:
    try:
        for name, content in files.items():
            if not force and (path := folder / name).exists() and path.read_bytes() != content:
                raise SpecError(f"{path} exists; move it, choose another folder with -o, or pass --force")
        write_together(folder, files)
    except OSError as error:
        raise SpecError(f"cannot write to {folder}: {error.strerror}") from None
