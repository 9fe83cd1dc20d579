from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
import typer

from convgen.checkpoint import load_checkpoint
from convgen.cli import options
from convgen.cli.printing import print_json
from convgen.compiler import spec_of
from convgen.errors import SpecError
from convgen.files import write_whole
from convgen.frontends.source import read_source
from convgen.frontends.spec.text import spec_text


def command(
    model: Annotated[str, typer.Argument(help="An .onnx file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for both files.")] = Path(),
    input_shape: options.InputShape = None,
    weights: options.Weights = None,
    dtype: options.DType = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files of the same names.")] = False,
    json: options.Json = False,
) -> None:
    """Write an ONNX model as a spec to edit, NAME.toml, and its weights, NAME.safetensors."""
    if not model.lower().endswith(".onnx"):
        raise SpecError(f"{model}: give an .onnx file")
    source = read_source(model, options.input_shapes(input_shape), weights)
    spec = spec_of(source, dtype)
    graph = spec.graph
    tensors = load_checkpoint(source.weights or {}, graph.stored_weights)
    spec_path, weights_path = output / f"{graph.name}.toml", output / f"{graph.name}.safetensors"
    _write(
        {
            spec_path: spec_text(spec.tables).encode(),
            weights_path: safetensors.numpy.save(
                {key: np.ascontiguousarray(t) for key, t in tensors.items()}
            ),
        },
        force,
    )

    layers = len(spec.tables["layers"])
    if json:
        paths = {"spec": str(spec_path), "weights": str(weights_path)}
        print_json({**paths, "layers": layers, "fixed_batch": graph.fixed_batch})
    else:
        batch = f"the fixed batch {graph.batch}" if graph.fixed_batch else "any batch"
        print(f"wrote {spec_path} and {weights_path}: {layers} layer{'s' * (layers != 1)}, for {batch}")


def _write(files: dict[Path, bytes], force: bool) -> None:
    try:
        for path, content in files.items():
            if not force and path.exists() and path.read_bytes() != content:
                raise SpecError(f"{path} exists; move it, choose another folder with -o, or pass --force")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
    except OSError as error:
        raise SpecError(f"{error.filename}: {error.strerror}") from None
