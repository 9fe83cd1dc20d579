"""A weight's gradient on tensor cores, from patches that all taps share: small groups, stems and more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import gcd

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import FEW_CHANNELS, ceil_div
from convgen.kernels.core.cost import Usage, Work, on_tensor_cores
from convgen.kernels.core.family import Family, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import CHUNK_BYTES, WARP, even_share, in_3d
from convgen.kernels.core.work import per_task
from convgen.kernels.gemm.panels import MMA_FLOPS, times
from convgen.kernels.gradients.parts import Parts, useful_splits
from convgen.kernels.gradients.problem import GradientTask, Problem, divisors
from convgen.kernels.gradients.tiles import Tiles

CHUNK = 8  # channels
SLICE = 32  # places that a warp multiplies at a time
MOST_PRODUCTS = 36  # of 16x8 sums, in one warp
MOST_FOLDING_PASSES = 6  # whose cells a thread holds at once


@dataclass(frozen=True)
class PatchSchedule(Schedule):
    bundles: int  # of one block
    x_chunks: int  # of each of those
    dy_chunks: int
    warp_pairs: int  # of slabs
    warp_chunks: int  # of dy
    rows: int = 1
    columns: int = 1
    stages: int = 2
    splits: int = 1


@dataclass(frozen=True)
class Bundles(Problem):
    """A *bundle* is the fewest groups that fill whole chunks. A *slab* is one chunk of x under one tap."""

    @cached_property
    def bundle(self) -> int:
        return min(CHUNK // gcd(CHUNK, self.inputs, self.outputs), self.groups)

    @cached_property
    def chunks(self) -> tuple[int, int]:
        """Of x and of dy, in one bundle."""
        return ceil_div(self.bundle * self.inputs, CHUNK), ceil_div(self.bundle * self.outputs, CHUNK)

    @property
    def bundle_count(self) -> int:
        return ceil_div(self.groups, self.bundle)

    @property
    def fold(self) -> int:
        channels = self.x.channels
        return min(CHUNK // channels, self.window.kernel[-1]) if channels <= FEW_CHANNELS else 0

    @cached_property
    def taps(self) -> int:
        """Of one plane of the filter. Those that are folded together count as one."""
        _, rows, columns = in_3d(self.window.kernel)
        return rows * ceil_div(columns, self.fold or 1)


@dataclass(frozen=True)
class Product(Bundles):
    schedule: PatchSchedule

    @cached_property
    def tiles(self) -> Tiles:
        s, tap_rows = self.schedule, in_3d(self.window.kernel)[1]
        chunks = (s.bundles * s.x_chunks, s.bundles * s.dy_chunks)
        return Tiles(self, (s.rows, s.columns), tap_rows, *chunks, multiple=SLICE, fold=self.fold)

    @property
    def slab_warps(self) -> int:
        return ceil_div(self.schedule.x_chunks * self.taps, 2 * self.schedule.warp_pairs)

    @property
    def warps(self) -> int:
        return self.schedule.bundles * self.slab_warps * self.schedule.dy_chunks // self.schedule.warp_chunks

    @property
    def folding_passes(self) -> int:
        return ceil_div(self.tiles.x.places, self.warps * WARP) if self.fold else 0

    @cached_property
    def grid(self) -> dict[str, int]:
        s, (x_chunks, dy_chunks) = self.schedule, self.chunks
        return {
            "input_tile": x_chunks // s.x_chunks,
            "output_tile": dy_chunks // s.dy_chunks,
            **self.tiles.tap_tiles,
            "bundle_tile": self.bundle_count // s.bundles,
        }

    @property
    def parts(self) -> Parts:
        return Parts(self.task, self.grid, self.schedule.splits)

    @property
    def together(self) -> int:
        s = self.schedule
        registers = (
            (4 * s.warp_chunks + 2) * s.warp_pairs + 4 * s.warp_chunks + 16 + 8 * self.folding_passes + 40
        )
        return self.blocks_per_sm(self.warps, s.stages * self.tiles.bytes, registers)


class PatchWeightGrad(Family[ConvWeightGrad, PatchSchedule]):
    name = "wgrad_patch"
    ops = (ConvWeightGrad,)
    purpose = "multiplies every tap from one patch, on tensor cores"

    def declines(self, task: GradientTask) -> str | None:
        problem = Bundles(task)
        if task.dtype.bytes != 2 or not on_tensor_cores(task):
            return "it needs 16-bit operands and tensor cores"
        if problem.taps == 1 and problem.groups == 1 and not problem.fold:
            return OtherKind("its taps share no patch")
        return None if _schedules(task) else "its filter is too large for one block"

    def schedules(self, task: GradientTask) -> Sequence[PatchSchedule]:
        return _schedules(task)

    def plan(self, task: GradientTask, schedule: PatchSchedule) -> Sequence[Plan]:
        whole = Product(task, schedule)
        block = whole.warps * WARP, schedule.stages * whole.tiles.bytes, whole.together
        return whole.parts.plans(
            "gradients/wgrad_patch", whole.reads, *block, problem=whole, tiles=whole.tiles, schedule=schedule
        )

    def work(self, task: GradientTask, schedule: PatchSchedule) -> Sequence[Work]:
        whole = Product(task, schedule)
        parts, tiles, grid = whole.parts, whole.tiles, whole.grid
        blocks, steps = parts.blocks, tiles.steps / schedule.splits
        products, loads = _slice_of(schedule)
        one_slice = Usage(
            mma_flops=products * MMA_FLOPS, instructions=products + 2 * loads, shared_bytes=loads * 512
        )
        reads = (grid["output_tile"] / blocks, grid["input_tile"] / blocks)
        loop = times(steps * whole.warps * tiles.dy.places / SLICE, one_slice).beside(
            tiles.filling(steps, schedule.stages, *reads)
        )
        is_whole = tiles.dy.chunks * CHUNK >= whole.dy.channels
        return parts.work(whole.warps, whole.together, loop, 0 if is_whole else tiles.dy.chunks * CHUNK_BYTES)


@per_task
def _schedules(task: GradientTask) -> list[PatchSchedule]:
    problem, found = Bundles(task), []
    for division, (rows, columns), stages in product(_divisions(problem), _tile_shapes(problem), (2, 3)):
        tried = Product(task, replace(division, rows=rows, columns=columns, stages=stages))
        if tried.together and tried.folding_passes <= MOST_FOLDING_PASSES:
            splits = useful_splits(task, tried.grid, tried.together, tried.tiles.steps)
            found += [replace(tried.schedule, splits=count) for count in splits]
    return found


def _divisions(problem: Bundles) -> Iterator[PatchSchedule]:
    """Of the channels between blocks. For each, the cheapest ways to divide a block's between its warps."""
    x_chunks, dy_chunks = problem.chunks
    several = [
        (n, x_chunks, dy_chunks) for n in divisors(problem.bundle_count, 16 // max(problem.chunks))[:3]
    ]
    single = list(product([1], divisors(x_chunks, 8)[:2], divisors(dy_chunks, 12)[:2]))
    for bundles, across, down in several if len(several) > 1 else single:
        pairs = ceil_div(across * problem.taps, 2)
        ways = {
            PatchSchedule(bundles, across, down, even_share(pairs, most), chunks)
            for chunks in divisors(down, 8)
            for most in range(1, min(MOST_PRODUCTS // chunks, 14) + 1)
        }
        warps = {way: bundles * ceil_div(pairs, way.warp_pairs) * down // way.warp_chunks for way in ways}
        best = (
            min((way for way in ways if warps[way] <= most), key=_slice_cost, default=None)
            for most in (4, 8, 16)
        )
        yield from filter(None, dict.fromkeys(best))


def _slice_of(schedule: PatchSchedule) -> tuple[int, int]:
    """One warp's products, and its loads of four matrices."""
    return 2 * schedule.warp_pairs * schedule.warp_chunks, 2 * schedule.warp_pairs + schedule.warp_chunks


def _slice_cost(schedule: PatchSchedule) -> tuple[int, int]:
    products, loads = _slice_of(schedule)
    return products + 2 * loads, schedule.warp_chunks


def _tile_shapes(problem: Bundles) -> list[tuple[int, int]]:
    _, height, width = in_3d(problem.positions)
    shapes = (
        (even_share(height, max(places // columns, 1)), columns)
        for places in (64, 128, 256)
        for columns in (even_share(width, most) for most in ((places,) if height == 1 else (30, 62)))
    )
    return list(dict.fromkeys(shapes))
