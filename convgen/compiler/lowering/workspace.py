"""Share one workspace between buffers that are never alive together."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Lifetime:
    size: int
    groups: range


def assign_offsets(lifetimes: Mapping[str, Lifetime]) -> dict[str, int]:
    """Largest first, each into the lowest gap that is free for its whole life."""
    offsets: dict[str, int] = {}
    occupied: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for name, life in sorted(lifetimes.items(), key=lambda item: (-item[1].size, item[1].groups.start)):
        offset = 0
        for start, end in sorted({span for group in life.groups for span in occupied[group]}):
            if start >= offset + life.size:
                break
            offset = max(offset, end)
        offsets[name] = offset
        for group in life.groups:
            occupied[group].append((offset, offset + life.size))
    return offsets
