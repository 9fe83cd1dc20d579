"""What the stem family takes, how it tiles a layer, and the plan of its kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import FEW_CHANNELS, ceil_div, round_up
from convgen.kernels.conv.stem.patch import Patch
from convgen.kernels.conv.stem.product import as_product
from convgen.kernels.core import resident
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import Family, OtherKind, Plan, Schedule
from convgen.kernels.core.plain import mending_reads
from convgen.kernels.core.resident import MOST_WEIGHT_REGISTERS
from convgen.kernels.core.sizes import WARP, even_share, in_3d
from convgen.kernels.core.task import Task
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import START_INSTRUCTIONS, finishing, memory_bytes, per_task
from convgen.kernels.gemm.implicit_gemm.family import ImplicitGemm
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule
from convgen.program.target import KB

STRIP = 8  # pixels; two strips are the rows of one mma
MOST_PATCH_BYTES = 32 * KB  # so that several blocks share an SM, and some multiply while others wait
OTHER_REGISTERS = 44


@dataclass(frozen=True)
class StemSchedule(Schedule):
    rows: int
    columns: int
    warp_channels: int  # a slice of the output channels
    slices: int  # in one block


class Stem(Family[Conv, StemSchedule | GemmSchedule]):
    name = "stem"
    ops = (Conv,)
    purpose = "few input channels, read from the image as it lies, with no padding or layout pass"

    def declines(self, task: Task[Conv]) -> str | None:
        if task.op.groups > 1 or task.op.in_channels > FEW_CHANNELS:
            return OtherKind(f"it takes one group of at most {FEW_CHANNELS} input channels")
        return None if _large_product(task) else _objection(_patch_of(task))

    def schedules(self, task: Task[Conv]) -> Sequence[StemSchedule | GemmSchedule]:
        if product := _large_product(task):
            return ImplicitGemm().schedules(product)
        patch = _patch_of(task)
        tiles = list(_tiles(patch))
        schedules: list[StemSchedule] = []
        for channels in _warp_channels(patch):
            total = ceil_div(task.op.out_channels, channels)
            slices = even_share(total, 4)
            schedules += (StemSchedule(rows, columns, channels, slices) for rows, columns in tiles)
        return schedules

    def plan(self, task: Task[Conv], schedule: StemSchedule | GemmSchedule) -> Sequence[Plan]:
        if isinstance(schedule, StemSchedule):
            return [_plan(Patch(task), schedule)]
        product = as_product(task)
        assert product, "only a product is offered a tiling"
        return ImplicitGemm().plan(product, schedule)

    def work(self, task: Task[Conv], schedule: StemSchedule | GemmSchedule) -> Sequence[Work]:
        if isinstance(schedule, StemSchedule):
            return [_work(_patch_of(task), schedule)]
        product = _large_product(task)
        assert product, "only a product is offered a tiling"
        return ImplicitGemm().work(product, schedule)


_patch_of = per_task(Patch)


def _objection(patch: Patch) -> str | None:
    window = patch.task.op.window
    if objection := resident.lacks_tensor_cores(patch.task):
        return objection
    if window.reach != window.kernel:
        return "the filter is dilated"
    if patch.chunks > MOST_WEIGHT_REGISTERS:
        return "the filter is too large to stay in registers"
    if not any(_tiles(patch)):
        return "the stride is too long for a patch to fit shared memory"
    return None


@per_task
def _large_product(task: Task[Conv]) -> Task[Conv] | None:
    """A patch embedding with more weights than a full slice can hold is better off with a product's tiles."""
    too_deep = task.op.in_channels * task.op.window.taps * task.dtype.bytes // 4 > MOST_WEIGHT_REGISTERS
    return as_product(task) if too_deep else None


def _plan(patch: Patch, schedule: StemSchedule) -> Plan:
    task, channels = patch.task, schedule.warp_channels
    # A lane's sums are columns 2 * (lane % 4) and the next of each block of 8. Ordering the columns
    # like this makes them adjacent channels, which the lane stores at once.
    matrices = patch.matrices().pad_to_multiple(1, _block_channels(schedule))
    matrices = matrices.reshape(patch.phases, -1, 4, channels // 8, 2, matrices.shape[2])
    matrices = matrices.transpose(1, 0, 3, 2, 4, 5).reshape(-1, channels, 1, matrices.shape[-1])

    threads, shared_bytes, blocks_per_sm = _block(patch, schedule)
    copies_async = task.copies_async(patch.piece)
    mending = mending_reads(task, packs_zeros=patch.reads_spare_cells)
    return Plan(
        "conv/stem",
        task,
        reads={
            "input": task.input,
            "weights": resident.packed_filters(matrices, task.dtype),
            **mending,
            **task.operands,
        },
        writes={"output": task.output},
        grid=_grid(task, schedule),
        threads=threads,
        shared_bytes=shared_bytes,
        blocks_per_sm=blocks_per_sm,
        values={
            "schedule": schedule,
            "patch": patch,
            "copies_async": copies_async,
            "width": gcd(channels // 4, task.op.out_channels),
            "in_3d": in_3d,
        },
    )


def _block(patch: Patch, schedule: StemSchedule) -> tuple[int, int, int]:
    """Its threads, its shared bytes, and how many fit an SM."""
    filters = schedule.slices * patch.phases
    threads = WARP * filters * ceil_div(4, filters)
    shared_bytes = _patch_bytes(patch, schedule.rows, schedule.columns)
    registers = round_up(patch.chunks * schedule.warp_channels // 8 + OTHER_REGISTERS, 32)
    return threads, shared_bytes, min(occupancy(patch.task.target, threads, shared_bytes, registers), 8)


def _warp_channels(patch: Patch) -> list[int]:
    """Widest first. At the most, each lane stores 16 bytes of a pixel."""
    most = min(4 * patch.task.dtype.lanes, 2 * patch.task.op.out_channels - 1)
    return [n for n in (32, 16) if n <= most and patch.chunks * n // 8 <= MOST_WEIGHT_REGISTERS] or [8]


def _tiles(patch: Patch) -> Iterator[tuple[int, int]]:
    """Rows and columns that split the output evenly, in whole pairs of strips, and whose patch fits."""
    _, height, width = in_3d(typical(patch.task.output.sizes))
    strip = STRIP * patch.phases
    for rows in sorted({even_share(height, most) for most in (1, 2, 4, 8, 16)}):
        multiple = strip * (1 + rows % 2)
        widths = {even_share(width, most) for most in (16, 64, 128, 256, 512)}
        for columns in sorted({round_up(columns, multiple) for columns in widths}):
            if _patch_bytes(patch, rows, columns) <= MOST_PATCH_BYTES:
                yield rows, columns


def _patch_bytes(patch: Patch, rows: int, columns: int) -> int:
    return patch.lines(rows) * patch.pitch_words(columns) * 4


def _grid(task: Task[Conv], schedule: StemSchedule) -> TileGrid:
    """A frame is one plane of a sample's output. Below 3D it is the sample."""
    depth, height, width = in_3d(task.output.sizes)
    return TileGrid(
        channel_tile=ceil_div(task.op.out_channels, _block_channels(schedule)),
        x_tile=ceil_div(width, schedule.columns),
        y_tile=ceil_div(height, schedule.rows),
        frame=task.samples * depth,
    )


def _block_channels(schedule: StemSchedule) -> int:
    return schedule.slices * schedule.warp_channels


def _work(patch: Patch, schedule: StemSchedule) -> Work:
    task, pixels, channels = patch.task, schedule.rows * schedule.columns, _block_channels(schedule)
    threads, shared_bytes, blocks_per_sm = _block(patch, schedule)
    tiles, warps = _grid(task, schedule).blocks(batch=task.batch), threads // WARP
    tile = (1, schedule.rows, schedule.columns)[-task.op.window.rank :]
    cells = task.batch * cells_under(task.op.window, task.input.sizes, task.output.sizes, tile)
    inputs = cells * task.input.channels * task.dtype.bytes * ceil_div(task.op.out_channels, channels)
    pieces = shared_bytes / (patch.piece * task.dtype.bytes)
    load = Usage(
        instructions=10 * pieces / WARP + warps * (2 * START_INSTRUCTIONS + patch.chunks),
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
    stretches = (load, Usage(round_trips=2), multiply.beside(finish))
    run = schedule.columns * channels * task.output.dtype.bytes  # the output is most of what moves
    return Work(tiles, warps, blocks_per_sm, memory_bytes(task), stretches, run_bytes=run)
