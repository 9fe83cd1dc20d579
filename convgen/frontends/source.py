"""Whatever a user calls a source, as the tables of a spec and the weights that came with it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from convgen.base.files import path_of
from convgen.checkpoint import WeightSource
from convgen.errors import SpecError
from convgen.frontends.model import InputShapes, Model, Sizes
from convgen.frontends.overrides import with_input
from convgen.frontends.spec.file import read_tables
from convgen.frontends.spec.tables import lower_keys


def read_source(
    source: object,
    input: InputShapes | None = None,
    weights: WeightSource | None = None,
    input_dtype: object = None,
    sizes: Sizes | None = None,
    follows: bool = False,
) -> Model:
    """If it `follows`, a module is read for a net that takes its weights as they are at each call."""
    shapes = input.values() if isinstance(input, Mapping) else [input]
    if any(getattr(shape, "ndim", 1) > 1 for shape in shapes):
        raise SpecError("input= takes a shape, not an array; write input=x.shape")
    sizes = _plain(sizes)
    if is_path := isinstance(source, str | os.PathLike):
        source = path_of("source", source)
    if _is_instance(source, "onnx", "ModelProto") or (is_path and str(source).lower().endswith(".onnx")):
        if input_dtype is not None:
            raise SpecError("input_dtype: an ONNX model states its own; leave it out")
        with _extra("onnx"):
            from convgen.frontends.onnx import read_onnx
        return read_onnx(source, input, weights, sizes)
    if _is_instance(source, "torch.nn", "Module"):
        from convgen.frontends.torch import read_module

        return read_module(source, input, weights, input_dtype, sizes, follows)
    typed = {} if input_dtype is None else {"input_dtype": input_dtype}
    if isinstance(source, Path):
        if os.path.isdir(source):
            raise SpecError(f"{source} is a folder; open a generated one with convgen.load")
        return Model(
            with_input(read_tables(source) | typed, input, sizes),
            weights,
            str(source),
            source.absolute().parent,
        )
    if isinstance(source, Mapping):
        return Model(with_input(lower_keys(_plain(source)) | typed, input, sizes), weights, "spec", None)
    raise SpecError(
        f"cannot compile a {type(source).__name__}; give a .toml or .onnx path, a spec as a dict, "
        "an onnx.ModelProto or a torch.nn.Module"
    )


def _plain(value: Any, depth: int = 6) -> Any:
    """A copy in dicts and lists, as deep as a spec goes, so that the caller may go on changing theirs."""
    if depth and isinstance(value, Mapping):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, the value cannot be one of its."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SpecError(f"this needs the {error.name} package; install convgen's [{name}] extra") from None
