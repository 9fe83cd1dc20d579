"""The record of what ran where."""

import logging
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from convgen.errors import Error

WHOLE_GRAPH = ("the whole graph",)


@dataclass(frozen=True)
class Placement:
    where: Literal["convgen", "pytorch"]
    ops: tuple[str, ...]
    reason: str = ""  # why they stay in PyTorch

    def __str__(self) -> str:
        ops = ", ".join(op if n == 1 else f"{op} x {n}" for op, n in Counter(self.ops).items())
        return f"{self.where} runs {ops}" + (f": {self.reason}" if self.reason else "")


_recent: deque[Placement] = deque(maxlen=10_000)


def placements(clear: bool = False) -> list[Placement]:
    """What the backend has decided in this process, oldest first. `clear` then starts the record afresh."""
    recorded = list(_recent)
    if clear:
        _recent.clear()
    return recorded


def reason_in(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"convgen failed with {error!r}"


def record(ops: Iterable[str], reason: str = "") -> None:
    """With a reason, the ops stay in PyTorch."""
    placement = Placement("pytorch" if reason else "convgen", tuple(ops), reason)
    level = logging.WARNING if reason and placement not in _recent else logging.INFO
    logging.getLogger("convgen").log(level, "convgen: %s", placement)
    _recent.append(placement)
