"""What the grouped family takes, and the schedules that it offers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import gcd

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div
from convgen.kernels.conv.grouped.tile import MOST_COLUMNS, GroupedSchedule, GroupedTile, group_widths
from convgen.kernels.conv.grouped.work import work_of
from convgen.kernels.core import resident
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, OtherKind, Plan
from convgen.kernels.core.phases import cannot_part, phase_tasks
from convgen.kernels.core.plain import mending_reads
from convgen.kernels.core.sizes import LINE, WARP, in_2d
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.work import per_task

WIDEST_GROUP = 24


class Grouped(Family[Conv | ConvTranspose, GroupedSchedule]):
    """A transposed layer takes a launch for each phase, all with one schedule."""

    name = "grouped"
    ops = (Conv, ConvTranspose)
    purpose = "narrow groups: each row is read once, and the weights stay in registers"

    def declines(self, task: Task[Conv | ConvTranspose]) -> str | None:
        op = task.op
        if op.groups == 1 or max(op.in_channels, op.out_channels) > WIDEST_GROUP * op.groups:
            return OtherKind(f"it takes several groups of at most {WIDEST_GROUP} channels")
        if objection := resident.lacks_tensor_cores(task):
            return objection
        if op.window.rank > 2:
            return "it takes one or two spatial axes"
        if max(op.window.stride) > 2:
            return "it takes strides 1 and 2"
        if objection := cannot_part(task):
            return objection
        if not all(GroupedTile(layer, GroupedSchedule(1, 1, 1, 2)).fits for layer in _layers(task)):
            return "the filter is too large, or too dilated, to stay on chip"
        return None

    def schedules(self, task: Task[Conv | ConvTranspose]) -> Sequence[GroupedSchedule]:
        largest, *_ = layers = _layers(task)
        shapes = [*product((4, 8, 2, 1), (2, 1), (2, 4, 6, 8), [1], [1])]
        if isinstance(task.op, Conv) and _folds(task.op):
            narrow = typical(task.output.sizes[-1]) <= MOST_COLUMNS
            shapes += product((4, 8, 12, 2, 1), (2,), (2, 4, 6, 8), [2], (1, 2) if narrow else [1])
        offers = ([GroupedTile(layer, GroupedSchedule(1, *shape)) for layer in layers] for shape in shapes)
        tiles = [offer[0] for offer in offers if all(map(_is_useful, offer))]
        if largest.op.depthwise:  # its own family takes narrow tiles, which here would have bank conflicts
            tiles = [tile for tile in tiles if tile.channel_tiles == 1 or tile.inputs.bytes >= LINE] or tiles
        return [replace(tile.schedule, rows=rows) for tile in tiles for rows in _row_counts(tile)]

    def work(self, task: Task[Conv | ConvTranspose], schedule: GroupedSchedule) -> Sequence[Work]:
        return [work_of(GroupedTile(layer, schedule)) for layer in _layers(task)]

    def plan(self, task: Task[Conv | ConvTranspose], schedule: GroupedSchedule) -> Sequence[Plan]:
        return [_plan(layer, schedule) for layer in _layers(task)]


_layers = per_task(phase_tasks)


def _plan(task: Task[Conv], schedule: GroupedSchedule) -> Plan:
    tile = GroupedTile(task, schedule)
    weights = resident.packed_filters(tile.matrices(), task.dtype)
    mending = mending_reads(task, packs_zeros=tile.bundle_groups * schedule.fold > 1)
    return Plan(
        "conv/grouped",
        task,
        reads={"input": task.input, "weights": weights, **mending, **task.operands},
        writes={"output": task.output},
        grid=TileGrid(
            channel_tile=tile.channel_tiles,
            x_tile=tile.x_tiles,
            y_tile=(task.samples.tiles(schedule.abreast) * tile.period).tiles(schedule.rows),
        ),
        threads=WARP * schedule.warps,
        shared_bytes=tile.shared_bytes,
        blocks_per_sm=tile.blocks_per_sm,
        values={
            "schedule": schedule,
            "tile": tile,
            "width": gcd(tile.outputs.bundle, task.op.out_channels, 2),
            "in_2d": in_2d,
        },
    )


def _folds(op: Conv) -> bool:
    """Whether pairs of pixels halve a bundle, and so nearly halve the products of a wide filter."""
    window, (ins, outs) = op.window, group_widths(op)
    return (
        ins == outs
        and 4 % ins == 0
        and window.kernel[-1] >= 5
        and window.stride[-1] == window.dilation[-1] == 1
    )


def _is_useful(tile: GroupedTile) -> bool:
    """Whether it fits, with a thread for each piece of a pixel, and no stage or half a block to spare."""
    schedule = tile.schedule
    return (
        tile.fits
        and tile.blocks_per_sm > 0
        and all(side.threads % side.movers == 0 for side in (tile.inputs, tile.outputs))
        and (schedule.bundles == 1 or max(tile.inputs.slot, tile.outputs.slot) == 8)
        and (schedule.stages == 2 or tile.copies_async)
        and tile.inputs.bundles // 2 * tile.bundle_groups < tile.task.op.groups
    )


def _row_counts(tile: GroupedTile) -> list[int]:
    """Those that give each SM of the typical card a whole number of blocks."""
    task, resident_blocks = tile.task, tile.blocks_per_sm
    grids = (blocks * task.target.sm_count for blocks in (1, resident_blocks, 2 * resident_blocks))
    runs = (max(grid // (typical(tile.x_tiles) * tile.channel_tiles), 1) for grid in grids)
    return sorted({ceil_div(tile.tall_rows, count) for count in runs})
