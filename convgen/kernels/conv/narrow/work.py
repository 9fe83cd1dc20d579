"""What a patching asks of the machine."""

from dataclasses import replace
from math import ceil, prod

from convgen.ir.shapes import ceil_div
from convgen.ir.window import Window
from convgen.kernels.conv.narrow.patching import STRIPS, Patched
from convgen.kernels.conv.narrow.product import SLICE, Product
from convgen.kernels.core.cost import IDLE, Usage, Work
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.statistics import producer_of
from convgen.kernels.core.stream_k import Sharing
from convgen.kernels.core.traffic import cells_under, taps_inside
from convgen.kernels.core.work import (
    START_INSTRUCTIONS,
    STORE_INSTRUCTIONS,
    finishing,
    instructions_of,
    memory_bytes,
    ring_trips,
)

PREPARERS = 96  # on Hopper, the threads that apply a prologue
DRAIN_INSTRUCTIONS = 400  # that could issue while the tensor cores stand between two patches


def work_of(patched: Patched) -> Work:
    task, first, last = patched.task, patched.first, patched.last
    hopper = task.target.features.wgmma
    tiles = patched.tiles
    load, prepare = _loading(patched, tiles), _preparing(patched, tiles)
    multiply = _multiplying(patched, first)
    channels = last.columns * (last.column_tiles if patched.is_chain else 1)
    finish = finishing(last.task, tiles, patched.pixels, channels, 4 * last.width)
    memory = memory_bytes(producer_of(task))
    if statistics := patched.statistics:
        groups = patched.strips // STRIPS
        # Dealing the channels out to the lanes about halves the merges.
        finish = finish.beside(statistics.usage(patched.pixels, channels, 16 * groups, groups))
        memory += statistics.bytes
    if patched.streams:
        parts = first.patches * first.parts
        trips = ring_trips(parts, patched.weight_slots - patched.busy_slots + 2, first.part_bytes)
        stream = Usage(
            shared_bytes=parts * first.part_bytes + first.patches * first.patch_bytes,
            l2_bytes=parts * first.part_bytes,
            round_trips=max(trips, first.patches),
        )
        # Nothing is multiplied between two patches, or while the epilogue waits for its operands.
        drains = Usage(instructions=first.patches * DRAIN_INSTRUCTIONS)
        bursts = ceil_div(first.columns // 4, patched.burst)
        waits = Usage(round_trips=bursts * any(not each.per_channel for each in task.loads))
        stretches: tuple[Usage, ...] = (multiply.beside(load, prepare, stream), drains, waits, finish)
        setup = Usage(instructions=prepare.instructions / first.patches, round_trips=2)
        return _shared(Work(tiles, 8, 1, memory, stretches, setup), patched.sharing)

    sms = min(tiles, task.target.sm_count)
    blocks = min(tiles, sms * patched.blocks_per_sm)
    setup, wait = Usage(l2_bytes=patched.weight_bytes * blocks / sms, round_trips=2), Usage(round_trips=1)
    # A consumer with a second patch has it made ready while it multiplies the first.
    if patched.patching.stages > 2:
        stretches = (multiply.beside(load, wait, prepare),)
        setup = setup.beside(Usage(instructions=prepare.instructions))
    else:
        stretches = (load, wait, prepare, multiply)
    if patched.is_chain:
        stretches += (_handing_over(first), _multiplying(patched, last))
    together = 2 if hopper else patched.blocks_per_sm
    return Work(tiles, 4, together, memory, (*stretches, finish), setup)


def _shared(work: Work, sharing: Sharing) -> Work:
    """A tile becomes all that one block does. L2's bytes are the mean block's, and the rest the busiest's."""
    if not sharing.shared_tiles:
        return work
    mean = work.tiles / sharing.blocks
    most = ceil_div(work.tiles * sharing.units, sharing.blocks) / sharing.units
    loop, drains, *endings = work.stretches

    def repeated(usage: Usage, times: float) -> Usage:
        return Usage(*(times * each for each in usage))._replace(l2_bytes=mean * usage.l2_bytes)

    stretches = (
        repeated(loop, most),
        repeated(drains, most),
        *(repeated(each, ceil(mean)) for each in endings),
        sharing.moving_parts(sharing.blocks),
    )
    return replace(work, tiles=sharing.blocks, stretches=stretches, last_trips=sharing.last_trips)


def _multiplying(patched: Patched, product: Product) -> Usage:
    hopper, rows, groups = patched.task.target.features.wgmma, product.strip_rows, patched.strips // STRIPS
    steps = groups * product.steps * (product.patches if patched.streams else product.column_tiles)
    fragments = steps // product.taps_down * product.fragments
    # wgmma reads a slice of the weights once for each row of a strip; mma.sync, once for each warp.
    weight_rows = steps * product.columns * (rows if hopper else 4)
    flops = 2 * STRIPS * rows * product.columns * steps * SLICE
    products = steps * (rows if hopper else (2 * rows + 1) * product.columns / 16)
    return Usage(
        mma_flops=0 if hopper else flops,
        wgmma_flops=flops if hopper else 0,
        instructions=4 * (fragments + products + START_INSTRUCTIONS),
        shared_bytes=2 * SLICE * (weight_rows + fragments * STRIPS),
    )


def _loading(patched: Patched, tiles: int) -> Usage:
    task, first = patched.task, patched.first
    # The spare bytes of a pixel come from memory too, where more channels follow.
    channels = task.op.in_channels + (first.pitch - first.depth) * (first.chunks - 1)
    pieces = first.patch_pixels * first.depth / 8
    return Usage(
        instructions=0 if task.target.features.wgmma else 8 * pieces / WARP,
        l2_bytes=2 * _pixels_read(patched) * channels / tiles,
    )


def _preparing(patched: Patched, tiles: int) -> Usage:
    task, first = patched.task, patched.first
    if not task.prologue:
        return IDLE
    threads = PREPARERS if task.target.features.wgmma else 128
    cells = first.patches * first.patch_pixels * first.depth
    by_pixel = [each.tensor for each in task.prologue.loads if any(each.tensor.strides[2:])]
    instructions = instructions_of(task.prologue.expr) + STORE_INSTRUCTIONS + 2 * len(by_pixel)
    read = _pixels_read(patched) * task.op.in_channels / tiles
    return Usage(
        instructions=cells * instructions / WARP * 128 / threads,
        shared_bytes=4 * cells,
        l2_bytes=read * sum(tensor.dtype.bytes for tensor in by_pixel),
        # A thread waits for such operands piece by piece.
        round_trips=cells / (8 * threads) if by_pixel else 0,
    )


def _handing_over(product: Product) -> Usage:
    cells = prod(product.tile) * product.columns
    return Usage(
        instructions=cells * (instructions_of(product.task.epilogue) + STORE_INSTRUCTIONS) / WARP,
        shared_bytes=2 * cells,
        round_trips=any(not each.per_channel for each in product.task.loads),
    )


def _pixels_read(patched: Patched) -> int:
    """By all the tiles, without padding."""
    task, first = patched.task, patched.first
    window, sizes, outputs = task.op.window, task.input.sizes, patched.last.task.output.sizes
    pixels = first.column_tiles * (1 if first.tall else task.batch)
    box = first.box if first.tall else first.halo
    for axis, (halo, step, before) in enumerate(zip(box, patched.step, patched.before, strict=True)):
        along = (sizes[axis],), (outputs[axis],)
        if axis == 0 and first.tall:
            pixels *= _lines_read(patched)
        elif axis == 0 and first.planes > 1:
            pixels *= taps_inside(Window((first.planes,), (1,), window.dilation[:1], ((before, 0),)), *along)
        else:
            pixels *= cells_under(Window((halo - step + 1,), (1,), (1,), ((before, 0),)), *along, (step,))
    return pixels


def _lines_read(patched: Patched) -> int:
    """By the tall tiles of one band. The first starts above the image, and the last may end below it."""
    task, width, box = patched.task, patched.patching.tile_width, patched.first.box[0]
    lines, above = task.batch * task.input.sizes[0], patched.before[0]
    others = ceil_div(lines * width, patched.pixels) - 1
    last_top = others * patched.pixels // width - above
    return others * box + min(box, lines - last_top) - above
