"""Share one workspace between buffers that are never alive together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from convgen.ir.open_extents import typical
from convgen.ir.shapes import is_open, larger, most, round_up
from convgen.program.records import ALIGNMENT


@dataclass(frozen=True)
class Lifetime:
    size: int
    groups: range


def assign_offsets(lifetimes: Mapping[str, Lifetime]) -> dict[str, int]:
    """Largest first. Every offset is aligned."""
    in_order = dict(
        sorted(lifetimes.items(), key=lambda item: (-_aligned(typical(item[1].size)), item[1].groups.start))
    )
    return (
        _in_slots(in_order) if any(is_open(life.size) for life in in_order.values()) else _in_gaps(in_order)
    )


def largest_of(sizes: Iterable[int]) -> int:
    """Without those that another is known to pass, so that the formula stays short."""
    kept: list[int] = []
    for size in sorted(dict.fromkeys(sizes), key=typical, reverse=True):
        if not any(most(size - other) <= 0 for other in kept):
            kept.append(size)
    return larger(*kept)


def _aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def _in_slots(lifetimes: Mapping[str, Lifetime]) -> dict[str, int]:
    """Only a call says which gaps are wide enough. So buffers take turns in slots that fit them all."""
    slots: list[tuple[set[int], list[str]]] = []
    for name, life in lifetimes.items():
        if not (free := [slot for slot in slots if slot[0].isdisjoint(life.groups)]):
            slots += (free := [(set(), [])])
        free[0][0].update(life.groups)
        free[0][1].append(name)
    offsets, start = dict[str, int](), 0
    for _, names in slots:
        offsets |= dict.fromkeys(names, start)
        start += _aligned(largest_of(lifetimes[name].size for name in names))
    return offsets


def _in_gaps(lifetimes: Mapping[str, Lifetime]) -> dict[str, int]:
    """Each into the lowest gap that is free for its whole life."""
    offsets: dict[str, int] = {}
    occupied: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for name, life in lifetimes.items():
        offset, size = 0, _aligned(life.size)
        for start, end in sorted({span for group in life.groups for span in occupied[group]}):
            if start >= offset + size:
                break
            offset = max(offset, end)
        offsets[name] = offset
        for group in life.groups:
            occupied[group].append((offset, offset + size))
    return offsets
