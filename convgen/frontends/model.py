"""What every frontend gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convgen.checkpoint import WeightSource

InputShapes = Sequence[int] | Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Model:
    tables: dict[str, Any]  # a spec, with lower-case keys at the top
    weights: WeightSource | None
    origin: str  # what errors call it
    folder: Path | None  # where its labels and its tuning file lie
    imported: bool = False  # its tables were worked out for one input shape
    source_weights: WeightSource | None = None  # what to read the source with, for another shape
    look: Callable[[], object] | None = None  # if the weights stay the source's: changes whenever they do
