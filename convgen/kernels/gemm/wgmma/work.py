"""What a tiling asks of the machine."""

from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import IDLE, Usage, Work
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import carrying, finishing, memory_bytes, ring_trips
from convgen.kernels.gemm.wgmma.product import WgmmaProblem
from convgen.kernels.gemm.wgmma.tiling import BLOCK_ROWS, CONSUMERS, WgmmaSchedule, division_of, footprint


def work_of(product: WgmmaProblem, tiling: WgmmaSchedule) -> list[Work]:
    """Where blocks share tiles, a `Work`'s tile is all that one block, or one of its consumers, does."""
    task, space, division = product.task, footprint(product, tiling), division_of(product, tiling)
    rows, channels, row_bytes = tiling.tile_rows, tiling.tile_channels, tiling.tile_depth * task.dtype.bytes
    # Consumers that take turns share the ring, and one's epilogue runs beside the other's products.
    together = CONSUMERS if tiling.ping_pong and division.tiles > division.blocks else 1
    tiles = division.blocks * together if division.shared_tiles else division.tiles
    share, steps = division.tiles / tiles, division.most_steps / ceil_div(tiles, division.blocks)
    gathered = sum(source.gathered_bytes for source in product.sources) * division.channel_tiles / tiles
    loop = Usage(
        wgmma_flops=steps * rows * channels * row_bytes,
        shared_bytes=steps * (rows // BLOCK_ROWS * (BLOCK_ROWS + channels) * row_bytes + space.stage_bytes),
        l2_bytes=gathered + share * division.mean_steps * channels * row_bytes,
        round_trips=together * ring_trips(steps, space.stages, space.stage_bytes),
    ).beside(_prologue_usage(product, tiling, steps))
    endings = max(share, 1)  # of the blocks that have one
    finished = channels * max(space.laps, 1)
    finish = finishing(product.ending, tiles, round(rows * endings), finished)
    if product.carries:
        finish = finish.beside(carrying(task, tiles, rows, channels))
    if statistics := product.statistics(space.consumer_rows):
        strips = round(rows // space.consumer_rows * endings)
        unstored = Usage(l2_bytes=0 if product.ending.stored else -bytes_of(product.ending.output) / tiles)
        finish = finish.beside(statistics.usage(round(rows * endings), finished, 8, strips), unstored)
    # A slab with no free slot waits for a store, and then for its residual.
    stalls = Usage(round_trips=endings * (space.slabs - space.slots) * (1.5 if product.residual else 0.5))
    # A sequel's consumer has other slabs to go on with meanwhile.
    stretches: tuple[Usage, ...] = (loop, finish, stalls)
    if product.sequel:
        waits = Usage(round_trips=stalls.round_trips / max(space.slots - 1, 1))
        depth = rows * finished * channels
        stretches = (loop, Usage(wgmma_flops=depth, shared_bytes=depth / BLOCK_ROWS), finish.beside(waits))
    work = Work(
        tiles,
        warps=4 if tiling.ping_pong else 4 * CONSUMERS,
        tiles_per_sm=together,
        memory_bytes=memory_bytes(product.producer) + (statistics.bytes if statistics else 0),
        stretches=(*stretches, division.moving_parts(tiles)),
        # The producer runs ahead, so only the first loads and the last epilogue are waited for.
        setup=Usage(
            instructions=finish.instructions / endings * (together - 1),
            l2_bytes=space.laps * channels**2,
            round_trips=2,
        ),
        last_trips=division.last_trips,
    )
    return [work, statistics.work] if statistics else [work]


def _prologue_usage(product: WgmmaProblem, tiling: WgmmaSchedule, steps: float) -> Usage:
    """Its operands come through L1. Those that are not held keep a step waiting for L2."""
    if not (prologue := product.task.prologue):
        return IDLE
    cells, late = steps * tiling.tile_rows * tiling.tile_depth, len(prologue.loads) - len(product.held)
    loads = cells / 8 / WARP * (2 * len(product.held) + 4 * late)  # a lane has 8 cells of a fragment
    samples = 1 + tiling.tile_rows // product.pixels
    by_channel = sum(
        load.tensor.dtype.bytes * (1 if load.per_channel else samples) for load in prologue.loads
    )
    return Usage(
        instructions=cells * product.prologue_instructions / WARP + loads,
        shared_bytes=loads * LINE,
        l2_bytes=by_channel * product.task.op.in_channels,
        round_trips=steps * 0.4 * bool(late),
    )
