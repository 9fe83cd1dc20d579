"""What a grouped tile asks of the machine."""

from math import inf

from convgen.ir.shapes import ceil_div
from convgen.kernels.conv.grouped.tile import MOST_COLUMNS, GroupedTile
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import evaluating, finishing, memory_bytes, ring_trips

STEP_INSTRUCTIONS = 26  # of a warp, for its copies, its barrier and its place in the tall image
STEP_ROUND_TRIPS = 0.15  # its barrier, fragments, products and staging each wait for the one before


def work_of(tile: GroupedTile) -> Work:
    task, schedule, window = tile.task, tile.schedule, tile.task.op.window
    inputs, outputs, warps = tile.inputs, tile.outputs, schedule.warps
    tiles = ceil_div(tile.tall_rows, schedule.rows) * tile.x_tiles * tile.channel_tiles
    steps = schedule.rows + tile.live - 1
    # Every row is read once, and those between two blocks again.
    strip = (task.output.sizes[0], tile.pixels)[-window.rank :]
    cells = task.batch * cells_under(window, task.input.sizes, task.output.sizes, strip) * task.input.channels
    chunks = schedule.bundles * tile.stride[0] * tile.taps[1] * inputs.chunks
    copied = schedule.abreast * tile.stride[0] * tile.in_columns
    moves = (copied * inputs.movers + schedule.abreast * tile.columns * outputs.movers) / WARP
    loop = Usage(
        mma_flops=steps * warps * tile.weight_registers * MOST_COLUMNS * 8 * 16,
        instructions=steps * (warps * (STEP_INSTRUCTIONS + (tile.weight_registers + chunks) / 2) + 8 * moves),
        shared_bytes=steps
        * (MOST_COLUMNS * (warps * chunks * 16 + 2 * outputs.bytes) + copied * inputs.bytes),
        l2_bytes=cells * task.dtype.bytes / tiles * steps / schedule.rows,
        round_trips=ring_trips(steps, schedule.stages, tile.stage_bytes),
    )
    pixels, channels = schedule.rows * MOST_COLUMNS, outputs.bundles * outputs.slot
    # A pair of results is packed and staged by two instructions. Their stores are among the moves.
    staging = evaluating(task, pixels * channels, beside=1).instructions
    finish = finishing(task, tiles, pixels, channels)._replace(instructions=staging)
    start = Usage(l2_bytes=tile.weight_registers * 4 * WARP * warps, round_trips=2)
    run = inputs.bundles * inputs.bundle * task.dtype.bytes if tile.channel_tiles > 1 else inf
    run = run if task.input.channel_stride == 1 else task.dtype.bytes
    stretches = (start, loop.beside(finish), Usage(round_trips=steps * STEP_ROUND_TRIPS))
    return Work(tiles, warps, tile.blocks_per_sm, memory_bytes(task), stretches, run_bytes=run)
