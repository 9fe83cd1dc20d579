"""The general family, and the plan of its kernel: the packed weights, the grid and the phase table."""

from collections.abc import Sequence
from itertools import accumulate

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.shapes import Shape, ceil_div
from convgen.ir.weight import Weight
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, Parameter, Plan
from convgen.kernels.core.phases import Phase
from convgen.kernels.core.plain import mending_reads
from convgen.kernels.core.split_sums import split_scratch
from convgen.kernels.core.statistics import producer_of
from convgen.kernels.core.tile_grid import TileGrid, several
from convgen.kernels.core.zero_points import cannot_multiply
from convgen.kernels.gemm.implicit_gemm.fusion import FUSES, cannot_fuse
from convgen.kernels.gemm.implicit_gemm.product import ConvTask, GemmProblem, products_of
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule, GemmTile, tilings
from convgen.program.records import Packed


class ImplicitGemm(Family[Conv | ConvTranspose, GemmSchedule]):
    name = "implicit_gemm"
    ops = (Conv, ConvTranspose)
    takes_large = True
    purpose = "a tiled matrix product, gathered straight from the input"
    fuses = FUSES
    eight_bits = True

    def declines(self, task: ConvTask) -> str | None:
        for stage in producer_of(task).stages:
            if isinstance(stage.op, self.ops) and (
                why := cannot_multiply(stage, takes_weight_zero_points=True)
            ):
                return why
        if not task.is_fused:
            return None
        return cannot_fuse(task) or (None if self.schedules(task) else "no tile has room for all of it")

    def schedules(self, task: ConvTask) -> Sequence[GemmSchedule]:
        return tilings(products_of(task))

    def plan(self, task: ConvTask, schedule: GemmSchedule) -> Sequence[Plan]:
        product = _product_for(task, schedule)
        statistics = GemmTile(product, schedule).statistics
        return [plan_product(product, schedule), *([statistics.plan] if statistics else [])]

    def work(self, task: ConvTask, schedule: GemmSchedule) -> Sequence[Work]:
        tiled = GemmTile(_product_for(task, schedule), schedule)
        return [tiled.work, *([tiled.statistics.work] if tiled.statistics else [])]


def _product_for(task: ConvTask, schedule: GemmSchedule) -> GemmProblem:
    (product,) = (product for product in products_of(task) if product.merged == schedule.merged)
    return product


def plan_product(product: GemmProblem, tiling: GemmSchedule) -> Plan:
    task, tiled = product.task, GemmTile(product, tiling)
    reads: dict[str, Parameter] = {}
    for source in tiled.sources:
        prefix = source.product.task.prefix
        reads |= {f"{prefix}input": source.product.source, f"{prefix}weights": _packed(source)}
        reads |= source.product.zero_points.reads
    scratch = split_scratch(
        tiling.splits,
        sums=product.positions * tiled.tiles_across * tiling.tile_columns,
        tiles=ceil_div(product.positions, tiling.tile_rows) * tiled.tiles_across,
    )
    mending = mending_reads(task, product.packs_zeros)
    if mending and product.source != task.input:
        mending["plain_input"] = task.input
    return Plan(
        "gemm/implicit_gemm/implicit_gemm",
        task,
        reads={
            **reads,
            **mending,
            **(task.prologue.operands if task.prologue else {}),
            **(task.operands if product.carries else {}),
            **product.ending.operands,
            **(product.pool.operands if product.pool else {}),
        },
        writes={
            **producer_of(task).writes,
            **(tiled.statistics.writes if tiled.statistics else {}),
            **scratch,
        },
        grid=_grid(tiled),
        threads=tiled.threads,
        shared_bytes=tiled.shared_bytes,
        blocks_per_sm=tiled.blocks_per_sm,
        values={"product": product, "tiling": tiling, "tiled": tiled, "table": _phase_table(tiled)},
    )


def _grid(tiled: GemmTile) -> TileGrid:
    """Neighbouring blocks read the same input, and so find it in L2."""
    product, tiling = tiled.product, tiled.tiling
    return TileGrid(
        **several(split=tiling.splits),
        column_tile=tiled.column_tiles,
        **several(group=product.groups, phase=len(product.phases)),
        row_tile=(product.task.samples * product.positions).tiles(tiling.tile_rows),
    )


def _packed(tiled: GemmTile) -> Packed:
    weights = Weight.concatenate([_in_reading_order(tiled, phase) for phase in tiled.product.phases])
    weights = weights.pad(0, 0, int(weights.size == 0))  # padding may crop away every tap
    return Packed(weights, tiled.product.task.weight_dtype)


def _in_reading_order(tiled: GemmTile, phase: Phase) -> Weight:
    """[step][tile], where a tile lies just as its warps read it, so that a plain copy brings it in.

    The columns are dealt to the four lanes that share a row of sums in runs of adjacent channels.
    A lane can then store a whole run from its registers.
    """
    product, tiling = tiled.product, tiled.tiling
    matrix = phase.matrix(product.piece, tiling.tile_depth, tiling.tile_columns)
    groups, columns, depth = matrix.shape
    warp_columns, steps = tiled.warp_tile[1], depth // tiling.tile_depth
    warps, runs = groups * columns // warp_columns, warp_columns // (4 * tiled.run)
    dealt = matrix.reshape(warps, runs, 4, tiled.run, depth).transpose(0, 2, 1, 3, 4)
    fours = warp_columns // 16  # a lane's columns, four at a time
    if product.on_tensor_cores:
        lanes = product.source.dtype.lanes
        cut = dealt.reshape(warps, 4, fours, 2, 2, steps, tiling.tile_depth // (2 * lanes), 2, lanes)
        # [step][warp][slice][four][8-column block][half of the slice][lane][its pair][depth]
        ordered = cut.transpose(5, 0, 6, 2, 3, 7, 1, 4, 8)
    else:
        # [step][warp][depth][four][lane][its four]
        ordered = dealt.reshape(warps, 4, fours, 4, steps, tiling.tile_depth).transpose(4, 0, 5, 2, 1, 3)
    return ordered.reshape(ordered.size)


def _phase_table(tiled: GemmTile) -> dict[str, Shape]:
    """The figures that differ from phase to phase, by their names in the kernel."""
    table = {
        "steps_before": tuple(accumulate(tiled.steps[:-1], initial=0)),
        "taps": tuple(phase.window.taps for phase in tiled.product.phases),
    }
    for axis in tiled.product.axes:
        table |= {
            f"taps_{axis.name}": axis.taps,
            f"corner_{axis.name}": axis.corners,
            f"first_{axis.name}": axis.firsts,
        }
    return {name: figures for name, figures in table.items() if len(set(figures)) > 1}
