"""What the stem family takes, how it tiles a layer, and the plan of its kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from convgen.base import limits
from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import FEW_CHANNELS, ceil_div, round_up
from convgen.kernels.conv.stem.patch import STRIP, Patch
from convgen.kernels.conv.stem.product import as_product
from convgen.kernels.core import resident
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import Family, OtherKind, Plan, Schedule
from convgen.kernels.core.plain import mending_reads
from convgen.kernels.core.resident import MOST_WEIGHT_REGISTERS
from convgen.kernels.core.sizes import WARP, even_share, in_3d
from convgen.kernels.core.statistics import STATISTICS, Statistics, producer_of
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import bytes_of, cells_under
from convgen.kernels.core.work import START_INSTRUCTIONS, finishing, instructions_of, memory_bytes, per_task
from convgen.kernels.core.zero_points import ZeroPoints, cannot_multiply
from convgen.kernels.gemm.implicit_gemm.family import ImplicitGemm
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule
from convgen.program.target import KB

MOST_PATCH_BYTES = 32 * KB  # so that several blocks share an SM, and some multiply while others wait
MOST_STAGED_BYTES = 64 * KB  # with the results
OTHER_REGISTERS = 44
RESCALING_REGISTERS = 24  # in eight bits, for a lane's scales and corrections


@dataclass(frozen=True)
class StemSchedule(Schedule):
    rows: int
    columns: int
    warp_channels: int  # a slice of the output channels
    slices: int  # in one block


class Stem(Family[Conv, StemSchedule | GemmSchedule]):
    name = "stem"
    ops = (Conv,)
    takes_large = True
    purpose = "few input channels, read from the image as it lies, with no padding or layout pass"
    fuses = f"(elementwise )?conv( max_pool|{STATISTICS})"
    eight_bits = True

    def declines(self, task: Task[Conv]) -> str | None:
        if task.op.groups > 1 or task.op.in_channels > FEW_CHANNELS:
            return OtherKind(f"it takes one group of at most {FEW_CHANNELS} input channels")
        product = _large_product(task)
        return ImplicitGemm().declines(product) if product else _objection(_patch_of(task))

    def schedules(self, task: Task[Conv]) -> Sequence[StemSchedule | GemmSchedule]:
        if product := _large_product(task):
            return ImplicitGemm().schedules(product)
        return list(_schedules(_patch_of(task)))

    def plan(self, task: Task[Conv], schedule: StemSchedule | GemmSchedule) -> Sequence[Plan]:
        if isinstance(schedule, StemSchedule):
            patch = Patch(task)
            statistics = _statistics(patch, schedule)
            return [_plan(patch, schedule), *([statistics.plan] if statistics else [])]
        product = as_product(task)
        assert product, "only a product is offered a tiling"
        return ImplicitGemm().plan(product, schedule)

    def work(self, task: Task[Conv], schedule: StemSchedule | GemmSchedule) -> Sequence[Work]:
        if isinstance(schedule, StemSchedule):
            patch = _patch_of(task)
            statistics = _statistics(patch, schedule)
            return [_work(patch, schedule), *([statistics.work] if statistics else [])]
        product = _large_product(task)
        assert product, "only a product is offered a tiling"
        return ImplicitGemm().work(product, schedule)


_patch_of = per_task(Patch)


def _objection(patch: Patch) -> str | None:
    task, window = patch.task, patch.task.op.window
    if objection := resident.lacks_tensor_cores(task) or cannot_multiply(task) or patch.staging.objection:
        return objection
    if task.output.dtype.is_integer and not task.dtype.is_integer and patch.reads_spare_cells:
        return "its whole numbers would hide the NaNs that it must mend"
    if window.reach != window.kernel:
        return "the filter is dilated"
    if typical(task.input.sizes[-1] * patch.pixel) > limits.LAUNCH_ELEMENTS:
        return "it takes lines of up to 2^30 elements"
    if patch.chunks > MOST_WEIGHT_REGISTERS:
        return "the filter is too large to stay in registers"
    if not any(_schedules(patch)):
        return "the stride is too long for a patch to fit shared memory"
    return None


@per_task
def _large_product(task: Task[Conv]) -> Task[Conv] | None:
    """A patch embedding with more weights than a full slice can hold is better off with a product's tiles."""
    too_deep = task.op.in_channels * task.op.window.taps * task.dtype.bytes // 4 > MOST_WEIGHT_REGISTERS
    return as_product(task) if too_deep and not task.is_fused else None


def _plan(patch: Patch, schedule: StemSchedule) -> Plan:
    task, channels = patch.task, schedule.warp_channels
    # A lane's sums are columns 2 * (lane % 4) and the next of each block of 8. Ordering the columns
    # like this makes them adjacent channels, which the lane stores at once.
    matrices = patch.matrices().pad_to_multiple(1, _block_channels(schedule))
    matrices = matrices.reshape(patch.phases, -1, 4, channels // 8, 2, matrices.shape[2])
    matrices = matrices.transpose(1, 0, 3, 2, 4, 5).reshape(-1, channels, 1, matrices.shape[-1])

    threads, shared_bytes, blocks_per_sm = _block(patch, schedule)
    copies_async = task.copies_async(patch.piece) and not task.prologue
    statistics, pool = _statistics(patch, schedule), patch.staging.pool
    mending, zero_points = mending_reads(task, packs_zeros=patch.reads_spare_cells), ZeroPoints(task)
    return Plan(
        "conv/stem/stem",
        task,
        reads={
            "input": task.input,
            "weights": resident.packed_filters(matrices, task.weight_dtype),
            **zero_points.reads,
            **mending,
            **(task.prologue.operands if task.prologue else {}),
            **task.operands,
            **(pool.operands if pool else {}),
        },
        writes={**producer_of(task).writes, **(statistics.writes if statistics else {})},
        grid=_grid(patch, schedule),
        threads=threads,
        shared_bytes=shared_bytes,
        blocks_per_sm=blocks_per_sm,
        values={
            "schedule": schedule,
            "patch": patch,
            "staging": patch.staging,
            "statistics": statistics,
            "zero_points": zero_points,
            "copies_async": copies_async,
            "width": gcd(channels // 4, task.op.out_channels),
            "in_3d": in_3d,
        },
    )


def _block(patch: Patch, schedule: StemSchedule) -> tuple[int, int, int]:
    """Its threads, its shared bytes, and how many fit an SM."""
    threads, shared_bytes = WARP * schedule.slices * _sharers(patch, schedule), _shared_bytes(patch, schedule)
    others = OTHER_REGISTERS + RESCALING_REGISTERS * patch.task.in_eight_bits
    registers = round_up(patch.chunks * schedule.warp_channels // 8 + others, 32)
    return threads, shared_bytes, min(occupancy(patch.task.target, threads, shared_bytes, registers), 8)


def _sharers(patch: Patch, schedule: StemSchedule) -> int:
    """The warps that have one slice of the channels."""
    return patch.phases * ceil_div(4, schedule.slices * patch.phases)


def _statistics(patch: Patch, schedule: StemSchedule) -> Statistics | None:
    """Each warp's share of a tile is a part."""
    depth, height, width = in_3d(patch.task.output.sizes)
    tiles = depth * ceil_div(height, schedule.rows) * ceil_div(width, schedule.columns)
    return Statistics.of_tiles(patch.task, tiles * _sharers(patch, schedule))


def _schedules(patch: Patch) -> Iterator[StemSchedule]:
    tiles, task = list(_tiles(patch)), patch.task
    for channels in _warp_channels(patch):
        total = ceil_div(task.op.out_channels, channels)
        # Fewer slices leave room for the results of more pixels.
        for slices in sorted({even_share(total, most) for most in ((1, 2, 4) if task.later else (4,))}):
            for rows, columns in tiles:
                schedule = StemSchedule(rows, columns, channels, slices)
                if _shared_bytes(patch, schedule) <= min(MOST_STAGED_BYTES, task.target.shared_bytes):
                    yield schedule


def _warp_channels(patch: Patch) -> list[int]:
    """Widest first. At the most, each lane stores 16 bytes of a pixel. It stages them in one piece."""
    task = patch.task
    most = min(4 * task.dtype.lanes, 2 * task.op.out_channels - 1)
    whole = [n for n in (32, 16) if not (task.later and task.op.out_channels % (n // 4))]
    return [n for n in whole if n <= most and patch.chunks * n // 8 <= MOST_WEIGHT_REGISTERS] or [8]


def _tiles(patch: Patch) -> Iterator[tuple[int, int]]:
    """Rows and columns that split the output evenly, in whole pairs of strips, and whose patch fits."""
    _, down, across = patch.staging.axes
    strip = STRIP * patch.phases
    widths = (7, 15, 31, 63) if patch.staging.pool else (16, 64, 128, 256, 512)  # a halo adds to them
    for rows in sorted({down.span(even_share(typical(down.pooled), most)) for most in (1, 2, 4, 8, 16)}):
        multiple = strip * (1 + rows % 2)
        spans = {across.span(even_share(typical(across.pooled), most)) for most in widths}
        for columns in sorted({round_up(span, multiple) for span in spans}):
            if _patch_bytes(patch, rows, columns) <= MOST_PATCH_BYTES:
                yield rows, columns


def _shared_bytes(patch: Patch, schedule: StemSchedule) -> int:
    tile = schedule.rows, schedule.columns
    return _patch_bytes(patch, *tile) + patch.staging.bytes(*tile, _block_channels(schedule))


def _patch_bytes(patch: Patch, rows: int, columns: int) -> int:
    return patch.lines(rows) * patch.pitch_words(columns) * 4


def _grid(patch: Patch, schedule: StemSchedule) -> TileGrid:
    """A frame is one plane of a sample's output. Below 3D it is the sample."""
    task, (depth, down, across) = patch.task, patch.staging.axes
    return TileGrid(
        channel_tile=ceil_div(task.op.out_channels, _block_channels(schedule)),
        x_tile=across.tiles(schedule.columns, task.stored),
        y_tile=down.tiles(schedule.rows, task.stored),
        frame=task.samples * depth.outputs,
    )


def _block_channels(schedule: StemSchedule) -> int:
    return schedule.slices * schedule.warp_channels


def _work(patch: Patch, schedule: StemSchedule) -> Work:
    task, pixels, channels = patch.task, schedule.rows * schedule.columns, _block_channels(schedule)
    threads, _, blocks_per_sm = _block(patch, schedule)
    tiles, warps = _grid(patch, schedule).blocks(batch=task.batch), threads // WARP
    _, down, across = patch.staging.axes
    tile = (1, schedule.rows, schedule.columns)[-task.op.window.rank :]
    overlap = pixels / (down.step(schedule.rows) * across.step(schedule.columns))
    cells = task.batch * cells_under(task.op.window, task.input.sizes, task.output.sizes, tile) * overlap
    inputs = cells * task.input.channels * task.input.dtype.bytes * ceil_div(task.op.out_channels, channels)
    elements = _patch_bytes(patch, schedule.rows, schedule.columns) / task.dtype.bytes
    copying = 10 / patch.piece
    if task.prologue:
        copying += 3 + instructions_of(task.prologue.expr) + 2 * len(task.prologue.loads)
    load = Usage(
        instructions=elements * copying / WARP + warps * (2 * START_INSTRUCTIONS + patch.chunks),
        shared_bytes=warps * patch.chunks * 16 * schedule.warp_channels,
        l2_bytes=inputs / tiles + patch.phases * patch.chunks * 16 * channels,
    )
    # A warp takes two strips at a time, with a load from each for each chunk.
    pairs = pixels / (2 * STRIP) * schedule.slices
    multiply = Usage(
        mma_flops=pixels * channels * patch.chunks * 16,
        instructions=pairs * (patch.chunks * (2 + schedule.warp_channels / 16) + 15),
        shared_bytes=pairs * patch.chunks * 2 * 4 * WARP,
    )
    finish = finishing(task, tiles, pixels, channels, schedule.warp_channels)
    stretches, memory = [load, Usage(round_trips=2), multiply.beside(finish)], memory_bytes(task)
    if task.later:
        finish = finish._replace(l2_bytes=finish.l2_bytes - bytes_of(task.output) / tiles * (not task.stored))
        stretches[-1:] = multiply.beside(finish), _reading_back(patch, schedule, tiles)
    if statistics := _statistics(patch, schedule):
        memory += statistics.bytes
    run = schedule.columns * channels * task.output.dtype.bytes  # the output is most of what moves
    return Work(tiles, warps, blocks_per_sm, memory, tuple(stretches), run_bytes=run)


def _reading_back(patch: Patch, schedule: StemSchedule, tiles: int) -> Usage:
    """What the later stages add to a tile's work."""
    task, pool, (_, down, across) = patch.task, patch.staging.pool, patch.staging.axes
    channels, sharers = _block_channels(schedule), _sharers(patch, schedule)
    windows = down.windows(schedule.rows) * across.windows(schedule.columns)
    own = down.step(schedule.rows) * across.step(schedule.columns)
    cells = channels * (windows * pool.op.window.taps + own * task.stored if pool else own)
    reading = Usage(instructions=3 * cells / WARP, shared_bytes=cells * task.dtype.bytes)
    if pool:
        return reading.beside(finishing(pool, tiles, windows, channels, schedule.warp_channels))
    statistics = _statistics(patch, schedule)
    assert statistics
    return reading.beside(statistics.usage(own, channels, STRIP * sharers, sharers))
