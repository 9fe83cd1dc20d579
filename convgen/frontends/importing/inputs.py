"""The input shapes that a user gives for a foreign graph."""

from collections.abc import Mapping, Sequence

from convgen.errors import SpecError
from convgen.frontends.model import InputShapes
from convgen.frontends.spec.header import Header
from convgen.frontends.spec.tables import parse
from convgen.ir.shapes import Shape


def given_shapes(input: InputShapes | None, names: Sequence[str]) -> dict[str, Shape]:
    if input is None:
        return {}
    if not isinstance(input, Mapping) and len(names) != 1:
        raise SpecError(f"it has the inputs {list(names)}; give each shape under its name")
    shapes = dict(input) if isinstance(input, Mapping) else {names[0]: input}
    if unknown := [name for name in shapes if name not in names]:
        raise SpecError(f"it has no input {unknown[0]!r}; it has {list(names)}")
    return parse(Header, {"inputs": shapes, "layers": []}).inputs or {}
