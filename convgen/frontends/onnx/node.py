"""A node as its converter sees it, and the table of converters."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from convgen.errors import SpecError
from convgen.frontends.importing.extents import Extents, at_batch
from convgen.frontends.importing.values import Tensor, Value, axis_of
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.dtypes import Array


@dataclass(frozen=True)
class Node:
    writer: SpecWriter
    schema: onnx.defs.OpSchema
    inputs: Sequence[Value | None]  # None where an optional one is left out
    attributes: dict[str, Any]  # with the defaults of the model's opset
    output_count: int
    exported_batch: int | None  # while the batch is free: the one for which its constant shapes were written

    @property
    def op(self) -> str:
        return str(self.schema.name)

    @property
    def version(self) -> int:
        return int(self.schema.since_version)

    @property
    def x(self) -> Value:
        return self.value(0)

    @property
    def values(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def axes(self) -> list[int]:
        """Those that it names, counted from the front, or else all."""
        return [axis_of(axis, self.x.ndim) for axis in self.get("axes") or range(self.x.ndim)]

    def value(self, position: int) -> Value:
        value = self.inputs[position]
        if value is None:
            raise SpecError(f"its input {position} is missing")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute or a constant input, as plain Python. Many an attribute became an input later."""
        array = self.optional_weight(name)
        return self.attributes.get(name, default) if array is None or not array.size else array.tolist()

    def number(self, name: str) -> float | None:
        value = self.get(name)
        return None if value is None else np.asarray(value).item()

    def as_exported(self, shape: Extents) -> Extents:
        return at_batch(shape, self.exported_batch) if self.exported_batch else shape

    def like(self, sizes: Sequence[Any], shape: Extents) -> Extents:
        """Sizes, with the batch as a symbol where they have it as a number. Both end on the same axis."""
        like, exported = list(sizes), self.as_exported(shape)
        for axis in range(-min(len(sizes), len(shape)), 0):
            if sizes[axis] == exported[axis]:
                like[axis] = shape[axis]
        return tuple(like)

    def weight(self, name: str) -> Array:
        array = self.optional_weight(name)
        if array is None:
            raise SpecError(f"its input {name} is missing")
        return array

    def optional_weight(self, name: str) -> Array | None:
        formal = (parameter.name for parameter in self.schema.inputs)
        value = dict(zip(formal, self.inputs, strict=False)).get(name)
        if isinstance(value, Tensor):
            raise SpecError(
                f"its input {name} must be a constant; if it is a graph input, give it in weights="
            )
        return value


Convert = Callable[[Node], Value | Sequence[Value]]


@dataclass(frozen=True)
class Converter:
    convert: Convert
    # Every attribute that it heeds, with the values that it takes, or None for all.
    attributes: dict[str, Container[object] | None]
    symbolic: Container[int]  # the inputs in which it takes the batch as a symbol; the others are settled


CONVERTERS: dict[str, Converter] = {}


def converts(
    ops: str, attributes: str = "", symbolic: Container[int] = (), **choices: Container[object]
) -> Callable[[Convert], Convert]:
    """`ops` and `attributes` are names with spaces between. Any attribute that is not named is refused."""

    def register(convert: Convert) -> Convert:
        converter = Converter(convert, {**dict.fromkeys(attributes.split()), **choices}, symbolic)
        CONVERTERS.update(dict.fromkeys(ops.split(), converter))
        return convert

    return register
