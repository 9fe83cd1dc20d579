"""A node as its converter sees it, and the table of converters."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from convgen.errors import SpecError
from convgen.frontends.importing.writer import SpecWriter, Tensor, Value
from convgen.ir.dtypes import Array


@dataclass(frozen=True)
class Node:
    writer: SpecWriter
    schema: onnx.defs.OpSchema
    inputs: Sequence[Value | None]  # None where an optional one is left out
    attributes: dict[str, Any]  # with the defaults of the model's opset
    output_count: int
    # Takes an input's position and a shape that comes from it, and gives that for the batch being compiled.
    for_batch: Callable[[int, Sequence[int]], list[int]]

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
        return None if value is None else float(np.reshape(value, ()))

    def sizes(self, position: int) -> list[int]:
        """An input that holds a shape."""
        return self.for_batch(position, self.weight(self.schema.inputs[position].name).tolist())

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


CONVERTERS: dict[str, Converter] = {}


def converts(ops: str, attributes: str = "", **choices: Container[object]) -> Callable[[Convert], Convert]:
    """`ops` and `attributes` are names with spaces between. Any attribute that is not named is refused."""

    def register(convert: Convert) -> Convert:
        converter = Converter(convert, {**dict.fromkeys(attributes.split()), **choices})
        CONVERTERS.update(dict.fromkeys(ops.split(), converter))
        return convert

    return register
