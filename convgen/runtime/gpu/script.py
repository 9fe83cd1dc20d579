"""One chunk's launches, ready for the driver. Filling it again, for any size, allocates nothing."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convgen.program.records import Launch
from convgen.runtime.gpu.parameters import MapPlace, ParameterLayout, Place
from convgen.runtime.gpu.steps import ClearStep, KernelStep, Step, enqueue_kernels
from convgen.runtime.gpu.tensor_maps import MapEncoder


@dataclass(frozen=True)
class EdgeUse:
    """A pointer into one of the call's arrays."""

    edge: int  # among the program's
    pointer: ctypes.c_uint64
    maps: list[MapEncoder]  # that start there
    steps: list[KernelStep]


class Script:
    """The context must be current for all of it."""

    def __init__(self, layout: ParameterLayout, kernels: Sequence[tuple[Any, Launch]]) -> None:
        """`kernels` has each launch with its function."""
        self._layout = layout
        self._block = (ctypes.c_uint64 * (layout.size // 8))()
        start = ctypes.addressof(self._block)
        maps = dict.fromkeys(
            place for places in layout.places for place in places if isinstance(place, MapPlace)
        )
        self._maps = {m: MapEncoder(m.tensor_map, start + m.base, start + m.geometry) for m in maps}
        self._changing = [encoder for place, encoder in self._maps.items() if not place.is_constant]
        self._stale = list(self._maps.values())

        def address(place: Place) -> int:
            return self._maps[place].address if isinstance(place, MapPlace) else start + place

        self._kernels = [
            KernelStep(function, launch, list(map(address, places)), self._block)
            for (function, launch), places in zip(kernels, layout.places, strict=True)
        ]
        self._clearing: list[ClearStep] = []

    def fill(self, workspace: int, edges: Sequence[int], sizes: Sequence[int]) -> "Script":
        """`sizes` has the chunk's batch, each named size, and the chunk's start."""
        grids, carried, zeroed = self._layout.fill(self._block, workspace, *edges, *sizes)
        for step, blocks in zip(self._kernels, grids, strict=True):
            step.config.gridDimX = blocks
        for encoder in self._stale:
            encoder.encode()
        self._stale = self._changing
        self._clearing = [ClearStep(workspace + carried, zeroed)] if zeroed else []
        return self

    def enqueue(self, stream: int) -> None:
        for step in self._clearing:
            step.enqueue(stream)
        enqueue_kernels(self._kernels, stream)

    @property
    def steps(self) -> list[Step]:
        return [*self._clearing, *self._kernels]

    def edge_uses(self) -> list[EdgeUse]:
        uses = {
            place: EdgeUse(edge, ctypes.c_uint64.from_buffer(self._block, place), [], [])
            for place, edge in self._layout.edge_at.items()
        }
        for place, encoder in self._maps.items():
            if place.base in uses:
                uses[place.base].maps.append(encoder)
        for step, places in zip(self._kernels, self._layout.places, strict=True):
            for pointer in uses.keys() & {p.base if isinstance(p, MapPlace) else p for p in places}:
                uses[pointer].steps.append(step)
        return list(uses.values())
