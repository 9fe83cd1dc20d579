"""The arguments that several commands take."""

import re
from typing import Annotated, NamedTuple

import typer

from convgen.errors import SpecError
from convgen.frontends.model import InputShapes

Source = Annotated[str, typer.Argument(help="A .toml spec, an .onnx model or a generated folder.")]
Weights = Annotated[
    str | None, typer.Option("--weights", "-w", help="A .safetensors or .npz file, or hf://OWNER/MODEL.")
]
Arch = Annotated[
    str | None, typer.Option("--arch", help="sm_75, sm_80, sm_86, sm_87, sm_89, sm_90, sm_100 or sm_120.")
]
DType = Annotated[str | None, typer.Option("--dtype", help="float32, tfloat32, float16 or bfloat16.")]
Layout = Annotated[
    str | None, typer.Option("--layout", help="Of the inputs and outputs: channels_first or channels_last.")
]
Device = Annotated[str, typer.Option("--device", help="auto, cuda, cuda:1 or emulator.")]
InputShape = Annotated[
    list[str] | None,
    typer.Option("--input-shape", help="As in 1,3,224,224; or NAME=1,3,224,224, once for each input."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


class Overrides(NamedTuple):
    """The options that change which kernels a source gives."""

    arch: str | None
    dtype: str | None
    layout: str | None
    input_shape: list[str] | None

    @property
    def shapes(self) -> InputShapes | None:
        return input_shapes(self.input_shape)


def input_shapes(written: list[str] | None) -> InputShapes | None:
    if not written:
        return None
    shapes = {}
    for text in written:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"[\[( ]*\d{1,12}(\s*[,xX ]\s*\d{1,12})*[\]), ]*", sizes):
            raise SpecError(f"--input-shape {text!r}: write sizes as in 1,3,224,224 or NAME=1,3,224,224")
        shapes[name] = [int(size) for size in re.findall(r"\d+", sizes)]
    if len(shapes) < len(written) or ("" in shapes and len(shapes) > 1):
        raise SpecError("--input-shape: with several, give each input once, as NAME=1,3,224,224")
    return shapes.get("", shapes)
