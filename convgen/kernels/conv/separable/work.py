"""What the `separable` kernel asks of the machine."""

from math import inf, prod

from convgen.ir.conv import Conv
from convgen.kernels.conv.separable.tile import RUN, SeparableTile, WarpGrid
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.fragments import SIDE, multiplying
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.statistics import producer_of
from convgen.kernels.core.task import Task
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import evaluating, finishing, memory_bytes, ring_trips

START_INSTRUCTIONS = 120  # of a warp, to find its places
PHASE_INSTRUCTIONS = 12  # for a barrier and its addresses
PHASE_ROUND_TRIPS = 0.1  # after a barrier, loads, products and stores each wait for the one before
COPY_INSTRUCTIONS = 8
KEEP_INSTRUCTIONS = 1.5  # for each hidden cell: its share of a conversion, a test and a store


def work_of(tile: SeparableTile) -> Work:
    task, schedule, (expansion, depthwise, projection) = tile.task, tile.schedule, tile.layers
    tiles = task.batch * prod(tile.tiles) * schedule.channel_tiles
    channels = tile.steps * schedule.chunk
    phases = [_filtering(tile)]
    start = Usage(instructions=tile.warps * START_INSTRUCTIONS, round_trips=1)
    ring = _copying(tile.steps * tile.slab_bytes / 16, 16, tile.steps * tile.slab_bytes)

    cells = task.batch * cells_under(
        depthwise.op.window, task.input.sizes, depthwise.output.sizes, tile.shape
    )
    input_bytes = 2 * cells * task.input.channels / tiles
    pieces = tile.patch_pixels * tile.pieces
    if expansion:
        start = start.beside(_copying(pieces, 2 * tile.piece, input_bytes * schedule.channel_tiles))
        keeping = _keeping(expansion, tile.patch_pixels, channels)
        phases.append(_multiplying(tile.expanding, tile.steps * tile.depth).beside(keeping))
    else:
        ring = ring.beside(_copying(tile.steps * pieces, 2 * tile.piece, input_bytes))

    if projection:
        phases[0] = phases[0].beside(_keeping(depthwise, tile.pixels, channels))
        phases.append(_multiplying(tile.projecting, channels))
        ending = finishing(projection, tiles, tile.pixels, tile.projecting.columns, SIDE)
        ending = ending.beside(Usage(round_trips=bool(projection.operands)))
    else:
        phases[0] = phases[0].beside(finishing(depthwise, tiles, tile.pixels, channels, schedule.chunk))
        ending = Usage()

    memory = memory_bytes(producer_of(task))
    if statistics := tile.statistics:
        phases.append(statistics.usage(tile.pixels, channels, schedule.columns * schedule.strips))
        memory += statistics.bytes

    # The ring fills during all the phases, each of which ends at a barrier.
    ring = ring.beside(Usage(round_trips=ring_trips(tile.steps - 1, schedule.stages, tile.stage_bytes)))
    share = Usage(*(amount / len(phases) for amount in ring))
    barriers = tile.steps * len(phases)
    waits = Usage(
        instructions=barriers * tile.warps * PHASE_INSTRUCTIONS, round_trips=barriers * PHASE_ROUND_TRIPS
    )
    stretches = (start, *(phase.beside(share) for phase in phases), waits, ending)
    run = inf if task.input.channel_stride == 1 else 2
    return Work(tiles, tile.warps, tile.blocks_per_sm, memory, stretches, run_bytes=run)


def _copying(pieces: float, piece_bytes: int, l2_bytes: float) -> Usage:
    return Usage(
        instructions=pieces * COPY_INSTRUCTIONS / WARP,
        shared_bytes=pieces * max(piece_bytes, 4),
        l2_bytes=l2_bytes,
    )


def _keeping(layer: Task[Conv], pixels: int, channels: int) -> Usage:
    """A hidden layer's epilogue, and its stores to shared memory."""
    cells = pixels * channels
    moving = Usage(shared_bytes=2 * cells, l2_bytes=4 * channels * len(layer.operands))
    return evaluating(layer, cells, KEEP_INSTRUCTIONS).beside(moving)


def _multiplying(grid: WarpGrid, depth: int) -> Usage:
    return multiplying(grid.down * grid.across * depth / SIDE, grid.tall, grid.wide, loads_rows=True)


def _filtering(tile: SeparableTile) -> Usage:
    """A thread loads each cell and each weight once for a column of taps, and widens it."""
    window, rows = tile.layers.depthwise.op.window, tile.schedule.rows
    cells = min((rows - 1) * window.stride[0] + window.reach[0], rows * window.kernel[0])
    loads, multiply_adds = cells * window.kernel[1] + window.taps, RUN * rows * window.taps
    turns = tile.steps * tile.warps
    return Usage(
        float32_flops=2 * turns * WARP * multiply_adds,
        instructions=turns * (multiply_adds + loads * (1 + RUN)),
        shared_bytes=turns * loads * WARP * RUN * 2,
    )
