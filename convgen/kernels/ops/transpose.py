"""Elementwise work between tensors whose innermost axes differ, as at the edges of a net."""

from collections.abc import Sequence
from math import gcd

from convgen.ir.op import Elementwise
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.axes import arranged, lengthened, outermost_first
from convgen.kernels.core.family import FixedFamily, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid

THREADS = 256
TILE_CELLS = 4096
# Along an axis this short, neighbouring threads share their sectors without a tile.
SHORT_AXIS = 4


class TiledTranspose(FixedFamily[Elementwise]):
    name = "transpose"
    ops = (Elementwise,)
    takes_large = True
    purpose = "changes the layout through shared memory, so that both reads and writes are contiguous"

    def declines(self, task: Task[Elementwise]) -> str | None:
        if task.on_integers:
            return OtherKind("the values are integers")
        grown = task.with_channel_axis(1)
        read_axis, write_axis = grown.input.innermost_axis, grown.output.innermost_axis
        if read_axis == write_axis or grown.input.strides[read_axis] != 1:
            return OtherKind("the layout does not change")
        planes = typical(_as_planes(task).output.shape)
        if min(planes[1], planes[-1]) <= SHORT_AXIS:
            return "one of the two axes is too short for a tile"
        return None

    def plan(self, task: Task[Elementwise], schedule: Schedule) -> Sequence[Plan]:
        seen = _as_planes(task)
        channels, rows = seen.output.channels, seen.output.shape[-1]
        tile_rows, tile_channels = _tile(typical(rows), typical(channels))
        source = seen.input.with_channel_axis(len(seen.input.shape) - 1)
        return [
            Plan(
                "ops/transpose",
                task,
                reads={"input": task.input, **task.operands},
                writes={"output": task.output},
                grid=TileGrid(
                    channel_tile=ceil_div(channels, tile_channels),
                    row_tile=ceil_div(rows, tile_rows),
                    plane=task.samples * (seen.output.pixels // rows),
                ),
                threads=THREADS,
                values={
                    "seen": seen,
                    "source": source.transposed([0, 1, *range(3, len(source.shape)), 2]),
                    "tile_rows": tile_rows,
                    "tile_channels": tile_channels,
                    "read_width": gcd(source.width, tile_rows),
                    "write_width": gcd(seen.output.width, tile_channels),
                },
            )
        ]


def _as_planes(task: Task[Elementwise]) -> Task[Elementwise]:
    """Its channels are adjacent in the output, and its last axis is adjacent in the input."""
    read_axis, write_axis = task.input.innermost_axis, task.output.innermost_axis
    others = [axis for axis in range(1, len(task.output.shape)) if axis not in (read_axis, write_axis)]
    joined = lengthened(lengthened(task, read_axis, others), write_axis, others)
    return arranged(joined, write_axis, [*outermost_first(task.output, others), read_axis])


def _tile(rows: int, channels: int) -> tuple[int, int]:
    """Square, unless one side is short. Then the other grows, to keep as many bytes in flight."""
    tile_rows = min(power_of_two_above(rows), TILE_CELLS // min(power_of_two_above(channels), 64))
    return tile_rows, min(power_of_two_above(channels), TILE_CELLS // tile_rows)
