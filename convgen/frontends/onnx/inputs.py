"""The shapes of an ONNX model's inputs: as the user gives them, or else as the model declares them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx

from convgen.errors import SpecError
from convgen.frontends.importing.inputs import Inputs, WrittenShape, given_shapes
from convgen.frontends.model import InputShapes, Sizes
from convgen.frontends.overrides import size_tables
from convgen.frontends.spec.header import identifier_from, size_name


def inputs_of(infos: Sequence[onnx.ValueInfoProto], input: InputShapes | None, sizes: Sizes | None) -> Inputs:
    given = given_shapes(input, [info.name for info in infos])
    declared = {info.name: info.type.tensor_type for info in infos}
    bound: dict[str, int | str] = {}  # by the model's own names for its open axes
    for name, shape in given.items():
        dims = declared[name].shape.dim
        if declared[name].HasField("shape") and len(shape) != max(len(dims), 1):
            raise SpecError(f"the input {name!r} has {len(dims)} axes, not {len(shape)}")
        bound |= {dim.dim_param: size for dim, size in zip(dims, shape, strict=False) if dim.dim_param}
    tables = size_tables({} if sizes is None else sizes)
    others = [tensor.shape.dim for name, tensor in declared.items() if name not in given]
    for own in dict.fromkeys(dims[0].dim_param for dims in others if dims and dims[0].dim_param):
        bound.setdefault(own, _typical_batch(own, tables))
    for own in dict.fromkeys(dim.dim_param for dims in others for dim in dims if dim.dim_param):
        if own not in bound and (key := _key_for(own, tables)):
            if (name := _spec_name(own)) in bound.values():
                raise SpecError(f"two of its sizes would be called {name!r}; name the axes with input=")
            bound[own], tables[name] = name, tables.pop(key)
    shapes = {name: given.get(name) or _declared(name, tensor, bound) for name, tensor in declared.items()}
    return Inputs.of(shapes, tables)


def _spec_name(own: str) -> str:
    """`Height` is height, `unk__12` is unk_12, and `max` is max_size."""
    name = identifier_from(own).lower()
    with suppress(ValueError):
        return size_name(name)
    return f"{name}_size"


def _key_for(own: str, tables: Mapping[str, Any]) -> str | None:
    return next((key for key in (own.lower(), _spec_name(own)) if key in tables), None)


def _typical_batch(own: str, tables: dict[str, Any]) -> Any:
    """The batch is open whatever its name. What `sizes` says under that name goes to the batch."""
    if (key := _key_for(own, tables)) is None:
        return 1
    said = tables.pop(key)
    tables["batch"] = bounds = dict(said) if isinstance(said, Mapping) else {"typical": said}
    return given_shapes([bounds.pop("typical", bounds.get("min", 1))], [own])[own][0]


def _declared(name: str, tensor: onnx.TypeProto.Tensor, bound: Mapping[str, int | str]) -> WrittenShape:
    dims = tensor.shape.dim
    if any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in dims):
        raise SpecError(f"the input {name!r} is empty")
    sizes = [
        dim.dim_value if dim.dim_value > 0 else bound.get(dim.dim_param, 0 if axis else 1)
        for axis, dim in enumerate(dims)
    ]
    if tensor.HasField("shape") and all(sizes):
        return tuple(sizes)
    shown = [size or dim.dim_param or "?" for size, dim in zip(sizes, dims, strict=True)]
    named = [dim.dim_param for size, dim in zip(sizes, dims, strict=True) if not size]
    remedy = ", or keep them open with a typical value for each in sizes= or --size" * (
        bool(named) and all(named)
    )
    raise SpecError(
        f"the input {name!r} has open sizes, {shown}; give them with input= or --input-shape{remedy}"
    )
