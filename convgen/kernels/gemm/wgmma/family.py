"""What the wgmma family takes, and the tensor maps and constants of its kernel."""

from collections.abc import Sequence
from math import prod

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.dtypes import DType
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, OtherKind, Parameter, Plan
from convgen.kernels.core.statistics import STATISTICS, cannot_summarise, producer_of
from convgen.kernels.core.stream_k import SharedGrid
from convgen.kernels.core.task import Prologue, Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tensor_maps import (
    Map,
    PixelBox,
    as_operand,
    matrix_map,
    pixels_map,
    rows_map,
    unmappable,
)
from convgen.kernels.core.tile_grid import several
from convgen.kernels.core.zero_points import ZeroPoints, cannot_multiply
from convgen.kernels.gemm.shortcut import joined
from convgen.kernels.gemm.wgmma.product import WgmmaProblem, problem_of
from convgen.kernels.gemm.wgmma.sequel import Sequel
from convgen.kernels.gemm.wgmma.source import Source
from convgen.kernels.gemm.wgmma.tiling import (
    CONSUMERS,
    Footprint,
    WgmmaSchedule,
    division_of,
    footprint,
    tilings,
)
from convgen.kernels.gemm.wgmma.work import work_of

THREADS = 128 * (1 + CONSUMERS)
# Each phase has its own maps, among 4 KB of parameters, and its taps in a table in constant memory.
MOST_PHASES = 14
MOST_TRANSPOSED_TAPS = 256


class Wgmma(Family[Conv | ConvTranspose, WgmmaSchedule]):
    name = "wgmma"
    ops = (Conv, ConvTranspose)
    takes_large = True
    purpose = "Hopper's tensor cores, fed by TMA"
    fuses = "((elementwise )?conv(_transpose)?|conv conv)" + STATISTICS
    eight_bits = True

    def declines(self, task: Task[Conv | ConvTranspose]) -> str | None:
        if not task.target.features.wgmma:
            return OtherKind("it needs sm_90")
        if reason := cannot_summarise(task):
            return reason
        if (producer := producer_of(task)).later and not (joined(producer) or Sequel.of(producer)):
            return OtherKind("what follows is neither added to it nor a statistic")
        for stage in producer.stages:
            if reason := _stage_objection(stage):
                return reason
        product = problem_of(task)
        if isinstance(task.op, ConvTranspose) and (reason := _transposed_objection(product)):
            return reason
        for source in product.sources:
            farthest = max(map(max, source.tap_offsets))
            if reason := source.pixel_box.objection(source.task.input.sizes, farthest):
                return reason
        if product.carries and not tilings(product):
            return "no tile has room for all of it"
        return _prologue_objection(task.prologue, product.sources[0]) if task.prologue else None

    def schedules(self, task: Task[Conv | ConvTranspose]) -> Sequence[WgmmaSchedule]:
        return tilings(problem_of(task))

    def work(self, task: Task[Conv | ConvTranspose], schedule: WgmmaSchedule) -> Sequence[Work]:
        return work_of(problem_of(task), schedule)

    def plan(self, task: Task[Conv | ConvTranspose], schedule: WgmmaSchedule) -> Sequence[Plan]:
        product = problem_of(task)
        space, division, ending = footprint(product, schedule), division_of(product, schedule), product.ending
        statistics = product.statistics(space.consumer_rows)
        reads: dict[str, Parameter] = {
            **{source.name: _input_map(source, schedule) for source in product.sources},
            "weights": matrix_map(product.weights(schedule.tile_depth), schedule.tile_channels),
            **(task.prologue.operands if task.prologue else {}),
            **(task.operands if product.carries else {}),
            **{load.name: load.tensor for load in product.fetched},
        }
        for stage in product.producer.stages:
            reads |= ZeroPoints(stage).reads
        if product.sequel:
            matrix = product.packed(product.sequel.weights(schedule.tile_channels))
            reads["stage2_weights"] = matrix_map(matrix, schedule.tile_channels)
        if product.residual:
            reads |= _slab_maps(product, space, product.residual, ending.operands[product.residual])
        writes: dict[str, Parameter] = {
            **(_slab_maps(product, space, "output", ending.output) if ending.stored else {}),
            **(division.scratch if schedule.splits > 1 else {}),
            **(statistics.writes if statistics else {}),
        }
        # Tiles of the same rows run together, and share their input in L2.
        grid = SharedGrid(
            division.splits,
            channel_tile=division.channel_tiles,
            **several(phase=len(product.phases)),
            row_tile=(task.samples * product.pixels).tiles(schedule.tile_rows),
        )
        parts = {"tiling": schedule, "space": space, "division": division, "statistics": statistics}
        values = {"product": product, **parts}
        plan = Plan("gemm/wgmma/wgmma", task, reads, writes, grid, THREADS, space.bytes, values=values)
        return [plan, statistics.plan] if statistics else [plan]


def _stage_objection(stage: Task[Conv | ConvTranspose]) -> str | None:
    op = stage.op
    if stage.dtype is DType.FLOAT32:
        return "tensor cores would round float32"
    if reason := cannot_multiply(stage):
        return reason
    if op.groups > 1:
        return "it takes one group"
    if isinstance(op, Conv) and op.padding_mode != "zeros":
        return "TMA pads only with zeros"
    for role, tensor in (("input", stage.input), ("output", stage.output)):
        if reason := unmappable(tensor):
            return f"the {role} {reason}"
    if op.out_channels % stage.dtype.lanes:
        return f"it stores 16 bytes at a time, so output channels come in {stage.dtype.lanes}s"
    return None


def _prologue_objection(prologue: Prologue, source: Source) -> str | None:
    input = source.task.input
    if source.task.in_eight_bits:
        return "it takes no prologue in eight bits"
    if input.dtype is not prologue.dtype or input.channels * input.dtype.bytes % 4:
        return "its prologue takes whole words of the operands' type"
    if source.reads_padding:
        return "TMA pads before the prologue"
    if prologue.varies_by_pixel:
        return "its prologue takes no operand that differs from pixel to pixel"
    return None


def _transposed_objection(product: WgmmaProblem) -> str | None:
    window = product.task.op.window
    if prod(window.stride) > MOST_PHASES or window.taps > MOST_TRANSPOSED_TAPS:
        return f"it takes up to {MOST_PHASES} phases and {MOST_TRANSPOSED_TAPS} taps of a transposed layer"
    if any(size % stride for size, stride in zip(product.task.output.sizes, window.stride, strict=True)):
        return "its phases must be of one size, so the stride must divide the output's sizes"
    if not all(phase.window.taps for phase in product.phases):
        return "some output pixels are reached by no tap"
    if len(product.phases) > 1 and not all(step.per_channel for step in product.fetched):
        return "after a transposed layer it fuses one residual, and otherwise only values for each channel"
    return None


def _input_map(source: Source, tiling: WgmmaSchedule) -> Map:
    box = (source.task.input, source.task.samples, tiling.tile_rows, tiling.tile_depth)
    plain = rows_map(*box) if source.reads_rows else pixels_map(*box, source.pixel_box)
    return plain if source.task.prologue else as_operand(plain)


def _slab_maps(product: WgmmaProblem, space: Footprint, name: str, tensor: Tensor) -> dict[str, Map]:
    """A map for each phase's pixels of the output or the residual."""
    box = (product.task.samples, space.consumer_rows, space.slab_channels)
    if product.writes_rows:
        return {name: rows_map(tensor, *box)}
    maps = [pixels_map(phase.view(tensor), *box, PixelBox.over(phase.positions)) for phase in product.phases]
    return {f"{name}_{index}" if len(maps) > 1 else name: each for index, each in enumerate(maps)}
