"""Share one workspace between buffers that are never alive together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from convgen.ir.open_extents import typical
from convgen.ir.shapes import extent, is_open, larger, round_up
from convgen.ir.size import Size
from convgen.ir.size_parts import never_passes
from convgen.program.records import ALIGNMENT


@dataclass(frozen=True)
class Lifetime:
    size: int  # an open one is still a product of aliases
    groups: range


def assign_offsets(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int | None]:
    """Largest first. Every offset is aligned. With named sizes, it also gives where the last slot ends."""
    in_order = dict(
        sorted(lifetimes.items(), key=lambda item: (-_aligned(typical(item[1].size)), item[1].groups.start))
    )
    if any(is_open(life.size) for life in in_order.values()):
        return _in_slots(in_order)
    return _in_gaps(in_order), None


def largest_of(sizes: Iterable[int]) -> int:
    """In the net's own names, and without those that another is known to pass, so that it stays short."""
    kept: list[int] = []
    for size in sorted(dict.fromkeys(sizes), key=typical, reverse=True):
        if not any(never_passes(Size.of(size), Size.of(other)) for other in kept):
            kept.append(size)
    kept = list(map(in_net_sizes, kept))
    while len(kept) > 1:  # in pairs, so that the formula stays shallow too
        kept = [larger(*kept[n : n + 2]) for n in range(0, len(kept), 2)]
    return kept[0]


def in_net_sizes(size: int) -> int:
    return extent(Size.of(size).expanded)


def _aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def _in_slots(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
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
    return offsets, start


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
