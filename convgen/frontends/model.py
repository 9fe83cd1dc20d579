"""What every frontend gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convgen.checkpoint import WeightSource
from convgen.errors import SpecError

InputShapes = Sequence[int | str] | Mapping[str, Sequence[int | str]]
Sizes = Mapping[str, int | Mapping[str, int]]  # as a spec's [sizes]


class Outdated(SpecError):
    """A value that shaped a net, such as a mask that picks cells, is no longer what it was."""

    def __str__(self) -> str:
        return "a value that decides its layers changes while it is being read"


@dataclass(frozen=True)
class Model:
    tables: dict[str, Any]  # a spec, with lower-case keys at the top
    weights: WeightSource | None
    origin: str  # what errors call it
    folder: Path | None  # where its labels and its tuning file lie
    # If its tables were worked out for one input shape: the same model, as it was read, for another.
    resized: "Callable[[InputShapes], Model] | None" = None
    look: Callable[[], object] | None = None  # if the net follows its source: changes whenever that does
    reread: "Callable[[InputShapes], Model] | None" = None  # and then reads it as it has become
    follow: Callable[[], Mapping[str, Any]] | None = None  # gives its weights as they now are, at each call
    is_generated: bool = False  # whether `folder` is one that `build` wrote

    def with_layout(self, layout: str | None) -> "Model":
        return self if layout is None else replace(self, tables={**self.tables, "layout": layout})
