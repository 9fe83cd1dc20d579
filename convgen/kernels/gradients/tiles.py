"""A tile of dy and the patch of x under it, in shared memory. See templates/kernels/gradients/tiles.j2.

Each 16-byte *chunk* of the channels has its own plane, with one *place* for each pixel. A stride's phases
lie apart. So the cell that a tap meets lies at the place of dy's pixel plus a constant, whatever the window.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from convgen.ir.shapes import Shape, ceil_div, round_up
from convgen.kernels.core.cost import Usage
from convgen.kernels.core.sizes import CHUNK_BYTES, SECTOR, WARP, in_3d
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import ring_trips
from convgen.kernels.gemm.panels import times
from convgen.kernels.gradients.problem import Problem

BANK_CHUNKS = 8  # that cover the banks
# Of a warp: to find a pixel on its own, or in the next line; and for each copy.
PLACE_INSTRUCTIONS, LINE_INSTRUCTIONS, COPY_INSTRUCTIONS = 14, 5, 3


@dataclass(frozen=True)
class Axis:
    """One axis of a patch."""

    tile: int
    taps: int
    stride: int
    dilation: int

    @cached_property
    def spacing(self) -> int:
        """Of the taps, in the patch. What lies unread between them is left out."""
        return min(self.dilation, self.tile * self.stride) if self.taps > 1 else self.stride

    @cached_property
    def phases(self) -> int:
        """Of the stride, that taps can meet."""
        return self.stride // gcd(self.stride, self.spacing)

    @cached_property
    def length(self) -> int:
        """Of each phase."""
        return self.tile + (self.taps - 1) * self.spacing // self.stride


@dataclass(frozen=True)
class Planes:
    """Of one tensor."""

    chunks: int
    places: int
    piece: int  # the elements of one copy

    @property
    def across(self) -> int:
        """The threads that copy one pixel together."""
        return gcd(self.chunks, BANK_CHUNKS)

    @property
    def waste(self) -> float:
        """A copy asks L2 for whole sectors."""
        return max(SECTOR / (self.across * CHUNK_BYTES), 1) if self.chunks > 1 else 1

    @property
    def pitch(self) -> int:
        """In bytes. Eight neighbouring threads then cover the banks."""
        return (self.places + (BANK_CHUNKS // self.across - self.places) % BANK_CHUNKS) * CHUNK_BYTES

    @property
    def bytes(self) -> int:
        return self.chunks * self.pitch


@dataclass(frozen=True)
class Tiles:
    problem: Problem
    shape: Shape  # of a tile: rows and columns
    tap_rows: int  # that one block takes
    x_chunks: int
    dy_chunks: int
    gap: int = 0  # places after each row
    multiple: int = 1  # of the places of dy, which zeros fill up
    fold: int = 0  # where x has few channels, the taps of a row whose cells one chunk holds

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        window, fold = self.problem.window, self.fold or 1
        _, down, across = zip(*map(in_3d, (window.kernel, window.stride, window.dilation)), strict=True)
        taps, stride, dilation = across
        return (
            Axis(self.shape[0], self.tap_rows, *down[1:]),
            Axis(self.shape[1], ceil_div(taps, fold), stride, dilation * fold),
        )

    @property
    def row(self) -> int:
        """The places of one, in dy too."""
        return self.axes[1].length + self.gap

    @property
    def patch(self) -> int:
        down, across = self.axes
        return down.phases * across.phases * down.length * self.row

    @cached_property
    def dy(self) -> Planes:
        return self._planes(self.problem.dy, self.dy_chunks, round_up(self._dy_places, self.multiple))

    @cached_property
    def x(self) -> Planes:
        return self._planes(self.problem.x, self.x_chunks, self.patch + self.dy.places - self._dy_places)

    @property
    def bytes(self) -> int:
        return self.x.bytes + self.dy.bytes

    @property
    def tap_tiles(self) -> dict[str, int]:
        """The axes of the grid that divide the taps."""
        planes, rows, _ = in_3d(self.problem.window.kernel)
        return {"tap_tile": ceil_div(rows, self.tap_rows), "tap_plane": planes}

    @property
    def walk(self) -> TileGrid:
        """The tiles of a batch, which are the steps of a sum."""
        planes, *sizes = in_3d(self.problem.dy.sizes)
        down, across = map(ceil_div, sizes, self.shape)
        return TileGrid(x_tile=across, y_tile=down, plane=planes, sample=self.problem.task.samples)

    @cached_property
    def steps(self) -> int:
        """At the spec's batch and the typical sizes."""
        return self.problem.task.batch * prod(map(ceil_div, in_3d(self.problem.positions), (1, *self.shape)))

    def filling(self, steps: float, stages: int, x_share: float, dy_share: float) -> Usage:
        """Of one block, which reads these shares of all the patches and of all the tiles."""
        problem, task = self.problem, self.problem.task
        dy_bytes = problem.dy_bytes * prod(self.tap_tiles.values())
        x_bytes = self._patch_cells * problem.x.channels * task.dtype.bytes
        loads = Usage(
            instructions=self.x.places * self.fold * (PLACE_INSTRUCTIONS + 2 * problem.x.channels) / WARP,
            round_trips=1,
        )
        step = self._copying(self.dy).beside(loads if self.fold else self._copying(self.x))
        return times(steps, step).beside(
            Usage(
                shared_bytes=steps * self.bytes,
                l2_bytes=x_bytes * x_share * (1 if self.fold else self.x.waste)
                + dy_bytes * dy_share * self.dy.waste,
                round_trips=ring_trips(steps, stages, self.bytes),
            )
        )

    def _copying(self, planes: Planes) -> Usage:
        task, passes = (
            self.problem.task,
            ceil_div(planes.places, self.row) * ceil_div(self.row * planes.across, WARP),
        )
        copies = planes.chunks // planes.across * task.dtype.lanes // planes.piece
        waits = 0 if task.copies_async(planes.piece) else passes / 8
        return Usage(
            instructions=passes * (LINE_INSTRUCTIONS + copies * COPY_INSTRUCTIONS), round_trips=waits
        )

    @property
    def _patch_cells(self) -> int:
        """That all the blocks of a channel read. Padding is not read."""
        problem, window = self.problem, self.problem.window
        held = self.steps * self.patch * prod(self.tap_tiles.values()) * (self.fold or 1)
        under = cells_under(window, problem.x.sizes, problem.positions, (1, *self.shape)[-window.rank :])
        return min(held, problem.task.batch * under * self.tap_tiles["tap_tile"])

    @property
    def _dy_places(self) -> int:
        return (self.shape[0] - 1) * self.row + self.shape[1]

    def _planes(self, tensor: Tensor, chunks: int, places: int) -> Planes:
        return Planes(chunks, places, tensor.width)
