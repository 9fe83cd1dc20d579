"""A spec's tables with the input shapes, the sizes and the types of weights that a caller gives."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convgen.checkpoint import read_tensors
from convgen.errors import SpecError
from convgen.frontends.model import InputShapes, Model, Sizes
from convgen.frontends.spec.build import name_of
from convgen.frontends.spec.registry import LAYERS
from convgen.frontends.spec.sizes import named_sizes_of
from convgen.frontends.spec.tables import lower_keys
from convgen.ir.dtypes import EIGHT_BITS

# Of a layer. These may name sizes.
_LENGTH_KEYS = ("shape", "normalized_shape", "start", "stop", "pad", "padding", "size")


def with_input(
    tables: dict[str, Any], input: InputShapes | None, sizes: Sizes | None = None
) -> dict[str, Any]:
    if input is not None:
        tables = _without_lost_names(_with_shapes(tables, input), _shapes_in(tables))
    if sizes is None:
        return tables
    own = _sizes_in(tables)
    given = {
        name: _promises(own.get(name, {})) | _promises(said) for name, said in size_tables(sizes).items()
    }
    return {**tables, "sizes": own | given}


def with_weight_types(model: Model) -> Model:
    """A valid spec, in which each product whose weight is stored in eight bits, with a scale, says so."""
    layers = list(map(lower_keys, model.tables["layers"]))
    prefixes = [str(table.get("weights") or name_of(table, place)) for place, table in enumerate(layers)]
    keys = [f"{prefix}.weight{part}" for prefix in prefixes for part in ("", "_scale", "_zero_point")]
    found = read_tensors(model.weights or {}, keys)
    for table, prefix in zip(layers, prefixes, strict=True):
        kind = LAYERS.get(str(table["op"]).lower())
        is_open = kind and "weight_dtype" in kind.model_fields and not table.get("weight_dtype")
        if not is_open or f"{prefix}.weight_scale" not in found:
            continue
        if (dtype := found[f"{prefix}.weight"].dtype).name in EIGHT_BITS:
            table["weight_dtype"] = dtype.name
            offset = found.get(f"{prefix}.weight_zero_point")
            if offset is None or (offset.dtype == dtype and not offset.any()):  # fewer kernels take one
                table["weight_zero_point"] = False
    return replace(model, tables={**model.tables, "layers": layers})


def size_tables(sizes: object) -> dict[str, Any]:
    if not isinstance(sizes, Mapping):
        raise SpecError('sizes= takes a mapping from names to typical values, as in {"height": 512}')
    return {str(name).lower(): said for name, said in sizes.items()}


def _promises(written: object) -> dict[str, Any]:
    return lower_keys(written) if isinstance(written, Mapping) else {"typical": written}


def _sizes_in(tables: Mapping[str, Any]) -> dict[str, Any]:
    return lower_keys(own) if isinstance(own := tables.get("sizes"), Mapping) else {}


def _shapes_in(tables: Mapping[str, Any]) -> dict[str, Any]:
    return (
        dict(named) if isinstance(named := tables.get("inputs"), Mapping) else {"input": tables.get("input")}
    )


def _with_shapes(tables: dict[str, Any], input: InputShapes) -> dict[str, Any]:
    own = _shapes_in(tables)
    if not isinstance(input, Mapping) and len(own) != 1:
        raise SpecError(f"the spec has the inputs {list(own)}; give each shape under its name")
    shapes = dict(input) if isinstance(input, Mapping) else {next(iter(own)): input}
    if unknown := [name for name in shapes if name not in own]:
        raise SpecError(f"the spec has no input {unknown[0]!r}; it has {list(own)}")
    return (
        {**tables, "inputs": own | shapes} if isinstance(tables.get("inputs"), Mapping) else tables | shapes
    )


def _without_lost_names(tables: dict[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A name that no input has any more stands for the number, or the other name, that took its place."""
    shapes = {name: _listed(shape) for name, shape in _shapes_in(tables).items()}
    kept = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    lost: dict[str, Any] = {}
    for input, shape in earlier.items():
        for old, new in zip(_listed(shape), shapes[input], strict=False):
            if isinstance(old, str) and old not in kept and lost.setdefault(old, new) != new:
                raise SpecError(f"{old} is {lost[old]} on one axis of the inputs, but {new} on another")
    if not lost:
        return tables
    sizes = _sizes_in(tables)
    for old, new in lost.items():
        if old not in sizes:
            continue
        said = sizes.pop(old)
        if isinstance(new, str):
            sizes.setdefault(new, said)
        elif isinstance(new, int):  # the layers may count on the promises
            named_sizes_of({old: said}, [[old]]).require({old: new})

    def bound(written: Any) -> Any:
        if isinstance(written, list | tuple):
            return list(map(bound, written))
        if not isinstance(written, str):
            return written
        return re.sub(r"\w+", lambda word: str(lost.get(word[0].lower(), word[0])), written)

    def layer(table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        return {
            key: bound(value) if str(key).lower() in _LENGTH_KEYS else value for key, value in table.items()
        }

    changed = {"sizes": sizes} | ({"require": bound(tables["require"])} if "require" in tables else {})
    if isinstance(tables.get("layers"), list):
        changed["layers"] = list(map(layer, tables["layers"]))
    return tables | changed


def _listed(shape: object) -> list[Any]:
    """What is no shape is left for the spec's own error."""
    sizes = shape if isinstance(shape, list | tuple) else ()
    return [size.lower() if isinstance(size, str) else size for size in sizes]
