"""The input shapes and the sizes that a user gives for a foreign graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from convgen.errors import SpecError
from convgen.frontends.model import InputShapes, Sizes
from convgen.frontends.overrides import size_tables
from convgen.frontends.spec.header import Header
from convgen.frontends.spec.sizes import batches_of, named_sizes_of
from convgen.frontends.spec.tables import parse
from convgen.ir.named_sizes import NamedSizes
from convgen.ir.shapes import Range, Shape

WrittenShape = tuple[int | str, ...]  # numbers, and the names of sizes


@dataclass(frozen=True)
class Inputs:
    shapes: Mapping[str, WrittenShape]
    sizes: NamedSizes
    batches: Range  # that the user allows

    @staticmethod
    def of(shapes: Mapping[str, WrittenShape], sizes: Sizes | None = None) -> "Inputs":
        table = size_tables({} if sizes is None else sizes)
        return Inputs(shapes, named_sizes_of(table, shapes.values()), batches_of(table))

    @property
    def batch(self) -> int:
        return int((*next(iter(self.shapes.values())), 1)[0])

    @property
    def typical(self) -> dict[str, Shape]:
        values = self.sizes.typical
        return {
            name: tuple(values[size] if isinstance(size, str) else size for size in shape)
            for name, shape in self.shapes.items()
        }


def given_shapes(input: InputShapes | None, names: Sequence[str]) -> dict[str, WrittenShape]:
    if input is None:
        return {}
    if not isinstance(input, Mapping) and len(names) != 1:
        raise SpecError(f"it has the inputs {list(names)}; give each shape under its name")
    shapes = dict(input) if isinstance(input, Mapping) else {names[0]: input}
    if unknown := [name for name in shapes if name not in names]:
        raise SpecError(f"it has no input {unknown[0]!r}; it has {list(names)}")
    return dict(parse(Header, {"inputs": shapes, "layers": []}).inputs or {})
