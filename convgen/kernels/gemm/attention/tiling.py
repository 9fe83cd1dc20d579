"""An attention's sizes, the tiles that it can be cut into, and what each asks of the machine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import e, log2

from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, X
from convgen.ir.matmul import Attention
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, common_factor, most, round_up
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import Schedule
from convgen.kernels.core.sizes import WARP, even_share
from convgen.kernels.core.split_sums import useful_splits
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.work import finishing, instructions_of, memory_bytes
from convgen.kernels.gemm import panels
from convgen.kernels.gemm.panels import FRAGMENT, REGISTER_SHARES, Multiplier, Panel

WIDEST = 512  # a block's part of a head. Each further part of the values computes the scores again
MOST_WARPS = 8
MOST_REGISTERS = 240  # by the estimate, which ptxas may pass a little
OTHER_REGISTERS = 56  # for addresses, the softmax, and operands on their way
SOFTMAX_INSTRUCTIONS = 6  # for each score
GATE_INSTRUCTIONS = 3  # more
STEP_INSTRUCTIONS = 80  # for each of a warp's rows of fragments


@dataclass(frozen=True)
class AttentionSchedule(Schedule):
    tile_queries: int
    tile_keys: int
    tile_depth: int  # of queries and keys
    tile_columns: int  # of values
    warp_queries: int
    warps_across: int = 1  # that share their queries, and divide the depth and the columns
    splits: int = 1  # blocks that divide the keys


class AttentionProblem:
    def __init__(self, task: Task[Attention], on_tensor_cores: bool) -> None:
        self.task, self.multiplier = task, Multiplier(task.dtype, on_tensor_cores)
        self.queries, self.depth = task.input.shape[-2:]
        self.keys, self.columns = task.inputs[2].shape[-2:]
        self.width = common_factor(4, self.columns)  # of a lane's stores

    def panel(self, place: int, name: str, rows: int, depth: int) -> Panel:
        """The product with the values sums over their keys."""
        tensor = self.task.inputs[place].named(name)
        tensor = panels.transposed(tensor) if place == 2 else tensor
        return Panel(self.task, tensor, rows, depth, self.multiplier.rounds)

    @property
    def rate(self) -> float:
        """From scores to exponents of 2. A plain scale joins it, and so costs nothing."""
        return (self.task.op.scale or 1) * log2(e)

    @cached_property
    def scoring(self) -> Task[Attention]:
        """Its epilogue scales and masks the scores, whose channels are the keys."""
        return self._for_each_score(X if self.task.op.scale else self.task.op.scores)

    @cached_property
    def gating(self) -> Task[Attention]:
        return self._for_each_score(self.task.op.gate)

    @property
    def summary_width(self) -> int:
        """A row's largest score and the total of its powers, and then how many shares pass a gate."""
        return 4 if self.task.op.gate else 2

    def _for_each_score(self, expr: Expr) -> Task[Attention]:
        task, shape = self.task, (*self.task.output.shape[:-2], self.queries, self.keys)
        loads = {}
        for place, tensor in enumerate(task.inputs[3:], start=3):
            name = f"mask{place - 2 if place > 3 else ''}"
            seen = tensor.named(name).broadcast(shape).with_channel_axis(len(shape) - 1)
            loads[Attention.at(place)] = Load(name, seen)
        return replace(
            task, epilogue=expr.substitute(loads), output=replace(task.output, dtype=DType.FLOAT32)
        )

    @property
    def scoring_width(self) -> int:
        return common_factor(2, self.keys)


@dataclass(frozen=True)
class AttentionTile:
    """A problem and a tiling, and all that follows from the two."""

    problem: AttentionProblem
    tiling: AttentionSchedule

    @cached_property
    def queries(self) -> Panel:
        return self.problem.panel(0, "queries", self.tiling.tile_queries, self.tiling.tile_depth)

    @cached_property
    def keys(self) -> Panel:
        return self.problem.panel(1, "keys", self.tiling.tile_keys, self.tiling.tile_depth)

    @cached_property
    def values(self) -> Panel:
        return self.problem.panel(2, "values", self.tiling.tile_columns, self.tiling.tile_keys)

    @property
    def streams_depth(self) -> bool:
        return most(self.problem.depth) > self.tiling.tile_depth

    @property
    def warps(self) -> int:
        return self.tiling.tile_queries // self.tiling.warp_queries * self.tiling.warps_across

    @property
    def grid(self) -> TileGrid:
        """Neighbouring blocks read the same keys, and so find them in L2."""
        problem, tiling = self.problem, self.tiling
        return TileGrid(
            column_tile=ceil_div(problem.columns, tiling.tile_columns),
            query_tile=ceil_div(problem.queries, tiling.tile_queries),
            split=tiling.splits,
            matrix=panels.matrices(problem.task),
        )

    @property
    def tiles(self) -> int:
        return self.grid.blocks.typical(batch=self.problem.task.batch)

    @property
    def shared_bytes(self) -> int:
        partial_scores = 4 * WARP * self.warps * self._scores * (self.tiling.warps_across > 1)
        return self.queries.bytes + self.keys.bytes + self.values.bytes + partial_scores

    @property
    def registers(self) -> int:
        """An estimate of the fewest that ptxas can do with. It sets the launch bounds."""
        task = self.problem.task
        reads = len(self.problem.scoring.loads) + len(self.problem.gating.loads)
        masks = reads * (self._scores // 2 + 8)
        operands = (
            0
            if task.dtype.bytes == 2 and self.problem.multiplier.on_tensor_cores
            else 2 * self.tiling.warp_queries
        )
        return self._sums + self._scores + masks + operands + OTHER_REGISTERS + self.tiling.warp_queries // 2

    @property
    def blocks_per_sm(self) -> int:
        registers = next(share for share in REGISTER_SHARES if share >= self.registers)
        return occupancy(self.problem.task.target, WARP * self.warps, self.shared_bytes, registers)

    @property
    def fits(self) -> bool:
        task = self.problem.task
        # The product with the values is unrolled, and must fit the instruction cache.
        is_short = self.problem.multiplier.on_tensor_cores or self._sums * self.tiling.tile_keys <= 2048
        return is_short and self.registers <= MOST_REGISTERS and self.shared_bytes <= task.target.shared_bytes

    def work(self) -> Work:
        problem, tiling, task = self.problem, self.tiling, self.problem.task
        firsts = range(0, problem.queries, tiling.tile_queries)
        seen = (
            [min(first + tiling.tile_queries, problem.keys) for first in firsts]
            if task.op.causal
            else [problem.keys]
        )
        steps = sum(ceil_div(keys, tiling.tile_keys * tiling.splits) for keys in seen) / len(seen)
        parts, rows = ceil_div(problem.depth, tiling.tile_depth), tiling.warp_queries

        scores = problem.multiplier.usage((rows, tiling.tile_keys), tiling.tile_depth // tiling.warps_across)
        columns = tiling.tile_columns // tiling.warps_across
        mixing = problem.multiplier.usage((rows, columns), tiling.tile_keys, reads_left=False)
        for_each_score: float = SOFTMAX_INSTRUCTIONS + GATE_INSTRUCTIONS * bool(task.op.gate)
        for each in (problem.scoring, problem.gating):
            for_each_score += instructions_of(each.epilogue) + 3 * len(each.loads)
        softmax = Usage(
            instructions=self._scores * for_each_score + self._sums + STEP_INSTRUCTIONS * rows / FRAGMENT,
            shared_bytes=4 * WARP * self._scores * (tiling.warps_across + 1) * (tiling.warps_across > 1),
            l2_bytes=sum(map(self._mask_bytes, task.inputs[3:])) / tiling.warps_across,
        )
        wait = Usage(round_trips=1)
        streamed = self.queries.filling if self.streams_depth else Usage()
        first = panels.times(parts, panels.times(self.warps, scores), self.keys.filling, streamed, wait)
        second = panels.times(self.warps, mixing).beside(self.values.filling, wait)
        stretches = (
            Usage(round_trips=2).beside(Usage() if self.streams_depth else self.queries.filling),
            *(panels.times(steps, each) for each in (first, panels.times(self.warps, softmax), second)),
            finishing(task, self.tiles // tiling.splits, tiling.tile_queries, tiling.tile_columns),
        )
        return Work(self.tiles, self.warps, self.blocks_per_sm, memory_bytes(task), stretches)

    def _mask_bytes(self, mask: Tensor) -> float:
        """What a warp reads of it in the mean step."""
        rows, keys = mask.shape[-2:]
        row_share = rows / round_up(rows, self.tiling.tile_queries)
        down = self.tiling.warp_queries * row_share if rows != 1 else 1
        return mask.dtype.bytes * down * keys / ceil_div(keys, self.tiling.tile_keys)

    @property
    def _sums(self) -> int:
        """In each lane."""
        return self.tiling.warp_queries * self.tiling.tile_columns // (self.tiling.warps_across * WARP)

    @property
    def _scores(self) -> int:
        return self.tiling.warp_queries * self.tiling.tile_keys // WARP


def tilings(problem: AttentionProblem) -> Iterator[AttentionSchedule]:
    queries, keys, depth, columns = typical((problem.queries, problem.keys, problem.depth, problem.columns))
    sharing = (1, 2, 4) if max(depth, columns) > 128 else (1,)
    # A deep head may leave little room in shared memory, unless it passes through in parts.
    depths = (WIDEST, 128) if depth > 128 else (WIDEST,)
    for deepest, across, down, rows, tile_keys in product(
        depths, sharing, (8, 4, 2, 1), (32, 16), (128, 64, 32, 16)
    ):
        warps = across * down
        is_wasteful = (down * rows >= 2 * queries and warps > 4) or (
            tile_keys >= 2 * keys and tile_keys > FRAGMENT
        )
        if warps > MOST_WARPS or is_wasteful:
            continue
        tile_depth = round_up(even_share(depth, deepest), FRAGMENT * across)
        tile_columns = round_up(even_share(columns, WIDEST), FRAGMENT * across)
        tiled = AttentionTile(
            problem, AttentionSchedule(down * rows, tile_keys, tile_depth, tile_columns, rows, across)
        )
        if tiled.fits:
            for splits in useful_splits(problem.task.target, tiled.tiles, ceil_div(keys, tile_keys)):
                yield replace(tiled.tiling, splits=splits)
