"""The keys at the top of a spec."""

import keyword
import re
import unicodedata
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from convgen.base import limits
from convgen.frontends.spec.tables import (
    BadKey,
    Finite,
    Flag,
    Keyword,
    OneOrMore,
    Positive,
    Table,
    parse,
    suggestion,
)
from convgen.ir.dtypes import DType
from convgen.ir.shapes import Layout

# A name becomes a folder, a Python module and the prefix of C symbols.
_IDENTIFIER = re.compile(rf"[A-Za-z][A-Za-z0-9_]{{0,{limits.NAME_LENGTH - 1}}}")
_SIZE_NAME = re.compile(rf"[a-z][a-z0-9_]{{0,{limits.NAME_LENGTH - 1}}}")
_RESERVED_SIZE_NAMES = ("batch", "sm_count", "chunk_start", "ceil_div", "min", "max")


def identifier_from(text: str) -> str:
    """The nearest valid name to a file's stem."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9]+", "_", letters).strip("_")[: limits.NAME_LENGTH - 4]
    return name if _IDENTIFIER.fullmatch(name) and not keyword.iskeyword(name) else f"net_{name}".strip("_")


def _identifier(name: str) -> str:
    if not _IDENTIFIER.fullmatch(name) or keyword.iskeyword(name):
        raise ValueError(
            f"use up to {limits.NAME_LENGTH} ASCII letters, digits and underscores, starting with a letter, "
            f"and no Python keyword, as in {identifier_from(name)!r}"
        )
    return name


def size_name(name: str) -> str:
    """It becomes a parameter in C, and a name in expressions."""
    if not _SIZE_NAME.fullmatch(name) or keyword.iskeyword(name) or name in _RESERVED_SIZE_NAMES:
        raise ValueError(
            f"use a number, or a size's name: up to {limits.NAME_LENGTH} ASCII letters, digits and "
            "underscores, starting with a letter, but no Python keyword and none of "
            + ", ".join(_RESERVED_SIZE_NAMES)
        )
    return name


def _number_or_name(value: object, as_number: ValidatorFunctionWrapHandler) -> Any:
    return size_name(value.lower()) if isinstance(value, str) else as_number(value)


def _input_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if shape and isinstance(shape[0], str):
        raise ValueError("the batch is always open, so give a typical number for it")
    if not 1 <= len(shape) <= limits.RANK:
        raise ValueError("list the batch, the channels, and then the spatial sizes")
    return shape


def _layer_list(layers: object) -> object:
    if isinstance(layers, dict):
        raise ValueError("use a list: in TOML, each layer starts with [[layers]], in double brackets")
    return layers


def _pixel_mean(mean: float) -> float:
    if mean > 1:
        raise ValueError("pixels run from 0 to 1, so divide mean and std by 255")
    return mean


# Numbers, and the names of sizes.
InputShape = Annotated[
    tuple[Annotated[Positive, WrapValidator(_number_or_name)], ...], AfterValidator(_input_shape)
]


class Image(Table):
    """How `run` prepares a picture."""

    # One number scales the shorter side, two give height and width, and false keeps the picture's size.
    resize: Annotated[
        OneOrMore[Positive] | None, BeforeValidator(lambda size: () if size is False else size)
    ] = None
    crop: OneOrMore[Positive] | None = None
    interpolation: Keyword[Literal["nearest", "bilinear", "bicubic"]] = "bilinear"
    mean: OneOrMore[Annotated[Finite, AfterValidator(_pixel_mean)]] = (0.0,)
    std: OneOrMore[Annotated[Finite, Field(gt=0)]] = (1.0,)
    labels: str | None = None


class Header(Table):
    name: Annotated[str, AfterValidator(_identifier)] = "net"
    input: InputShape | None = None
    inputs: dict[str, InputShape] | None = None
    outputs: OneOrMore[str] | None = None
    dtype: Keyword[Literal["float32", "tfloat32", "float16", "bfloat16"]] = "float32"
    input_dtype: Any = None  # read by input_types
    layout: Keyword[Layout] = Layout.CHANNELS_FIRST
    fixed_batch: Flag = False
    fixed_sizes: Flag = False
    sizes: dict[str, Any] = Field(default_factory=dict)  # read by sizes.py
    require: OneOrMore[str] = ()
    unfolded: OneOrMore[str] = ()
    image: Image = Image()
    layers: Annotated[list[dict[str, Any]], BeforeValidator(_layer_list)]


class _InputType(Table):
    input_dtype: Keyword[DType] | None = None


def input_types(written: object, names: Collection[str]) -> dict[str, DType]:
    """Those that are stated, by one type for every input or by a table of their names."""
    types = written if isinstance(written, dict) else dict.fromkeys(names, written)
    if unknown := [str(name) for name in types if name not in names]:
        raise BadKey("input_dtype", f"no input is called {unknown[0]!r:.80}; {suggestion(unknown[0], names)}")
    parsed = {name: parse(_InputType, {"input_dtype": each}).input_dtype for name, each in types.items()}
    return {name: dtype for name, dtype in parsed.items() if dtype is not None}
