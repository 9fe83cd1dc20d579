"""The arguments that several commands take."""

import re
from typing import Annotated, NamedTuple

import typer

from convgen.errors import SpecError
from convgen.frontends.model import InputShapes, Sizes

Source = Annotated[str, typer.Argument(help="A .toml spec, an .onnx model or a generated folder.")]
Weights = Annotated[
    str | None,
    typer.Option(
        "--weights",
        "-w",
        help="A .safetensors, .npz or PyTorch file, a folder of shards, or hf://OWNER/MODEL.",
    ),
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
    typer.Option("--input-shape", help="As in 1,3,224,224 or 1,3,height,width; INPUT=... for each input."),
]
Size = Annotated[
    list[str] | None,
    typer.Option("--size", help="A named size: height=512, or MIN:TYPICAL:MAX as in height=64:512:2048."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


class Overrides(NamedTuple):
    """The options that change which kernels a source gives."""

    arch: str | None
    dtype: str | None
    layout: str | None
    input_shape: list[str] | None
    size: list[str] | None

    @property
    def shapes(self) -> InputShapes | None:
        return input_shapes(self.input_shape)

    @property
    def sizes(self) -> Sizes | None:
        return named_sizes(self.size)


def input_shapes(written: list[str] | None) -> InputShapes | None:
    if not written:
        return None
    shapes = {}
    for text in written:
        name, _, sizes = text.rpartition("=")
        axes = _axes(sizes.lstrip("[( ").rstrip("]), "))
        if not axes[0].isdecimal() or not all(re.fullmatch(r"\d{1,12}|[a-zA-Z]\w*", axis) for axis in axes):
            raise SpecError(
                f"--input-shape {text!r}: write sizes as in 1,3,224,224 or NAME=1,3,224,224; "
                "or name an axis after the batch, as in 1,3,height,width"
            )
        shapes[name] = [int(axis) if axis.isdecimal() else axis for axis in axes]
    if len(shapes) < len(written) or ("" in shapes and len(shapes) > 1):
        raise SpecError("--input-shape: with several, give each input once, as NAME=1,3,224,224")
    return shapes.get("", shapes)


def named_sizes(written: list[str] | None) -> Sizes | None:
    sizes: dict[str, dict[str, int]] = {}
    for text in written or ():
        name, _, numbers = (part.strip() for part in text.lower().partition("="))
        values = [value.strip() for value in numbers.split(":")]
        keys = ["typical"] if len(values) == 1 else ["min", "typical", "max", "multiple_of"]
        are_numbers = any(values) and all(re.fullmatch(r"\d{0,12}", value) for value in values)
        if not (name and are_numbers and len(values) in (1, 3, 4)):
            raise SpecError(
                f"--size {text!r}: write NAME=TYPICAL or NAME=MIN:TYPICAL:MAX, as in width=64:512:2048, "
                "with a --size for each name"
            )
        if name in sizes:
            raise SpecError(f"--size: {name!r} is given twice")
        sizes[name] = {key: int(value) for key, value in zip(keys, values, strict=False) if value}
    return sizes or None


def _axes(shape: str) -> list[str]:
    """An `x` parts two numbers, or stands alone where there are no commas. Elsewhere it is in a name."""
    between = r"\s*,\s*|\s+" if "," in shape else r"\s+[xX]\s+|\s+"
    if re.fullmatch(r"\d+(\s*[,xX ]\s*\d+)*", shape):
        between = r"\D+"
    return [axis.strip("\"'") for axis in re.split(between, shape)]
