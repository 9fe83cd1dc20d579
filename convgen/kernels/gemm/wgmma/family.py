"""What the wgmma family takes, and the tensor maps and constants of its kernel."""

from collections.abc import Sequence
from math import prod

from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, OtherKind, Parameter, Plan
from convgen.kernels.core.split_sums import split_scratch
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
from convgen.kernels.core.tile_grid import PersistentGrid, several
from convgen.kernels.gemm.wgmma.product import WgmmaProblem, problem_of
from convgen.kernels.gemm.wgmma.shortcut import summed
from convgen.kernels.gemm.wgmma.source import Source
from convgen.kernels.gemm.wgmma.tiling import CONSUMERS, Footprint, WgmmaSchedule, footprint, tilings, work_of

THREADS = 128 * (1 + CONSUMERS)
# Each phase has its own maps, among 4 KB of parameters, and its taps in a table in constant memory.
MOST_PHASES = 14
MOST_TRANSPOSED_TAPS = 256


class Wgmma(Family[Conv | ConvTranspose, WgmmaSchedule]):
    name = "wgmma"
    ops = (Conv, ConvTranspose)
    purpose = "Hopper's tensor cores, fed by TMA"
    fuses = "elementwise conv|conv conv|elementwise conv_transpose"

    def declines(self, task: Task[Conv | ConvTranspose]) -> str | None:
        if not task.target.features.wgmma:
            return OtherKind("it needs sm_90")
        if task.later and not summed(task):
            return OtherKind("the two convolutions are not just added")
        for stage in task.stages:
            if reason := _stage_objection(stage):
                return reason
        product = problem_of(task)
        if isinstance(task.op, ConvTranspose) and (reason := _transposed_objection(product)):
            return reason
        for source in product.sources:
            farthest = max(map(max, source.tap_offsets))
            if reason := source.pixel_box.objection(source.task.input.sizes, farthest):
                return reason
        return _prologue_objection(task.prologue, product.sources[0]) if task.prologue else None

    def schedules(self, task: Task[Conv | ConvTranspose]) -> Sequence[WgmmaSchedule]:
        return tilings(problem_of(task))

    def work(self, task: Task[Conv | ConvTranspose], schedule: WgmmaSchedule) -> Sequence[Work]:
        return [work_of(problem_of(task), schedule)]

    def plan(self, task: Task[Conv | ConvTranspose], schedule: WgmmaSchedule) -> Sequence[Plan]:
        product = problem_of(task)
        space, ending = footprint(product, schedule), product.ending
        across = ceil_div(task.op.out_channels, schedule.tile_channels)
        reads: dict[str, Parameter] = {
            **{source.name: _input_map(source, schedule) for source in product.sources},
            "weights": matrix_map(product.weights(schedule.tile_depth), schedule.tile_channels),
            **(task.prologue.operands if task.prologue else {}),
            **ending.operands,
        }
        writes: dict[str, Parameter]
        if schedule.splits > 1:
            tiles = ceil_div(product.pixels, schedule.tile_rows) * across
            scratch = split_scratch(schedule.splits, product.pixels * task.op.out_channels, tiles)
            writes = {**ending.writes, **scratch}
        else:
            writes = {**_slab_maps(product, space, "output", ending.output)}
            if product.residual:
                del reads[product.residual]
                reads |= _slab_maps(product, space, product.residual, ending.operands[product.residual])
        # Tiles of the same rows run together, and share their input in L2.
        grid = PersistentGrid(
            blocks_per_sm=1,
            channel_tile=across,
            **several(split=schedule.splits, phase=len(product.phases)),
            row_tile=(task.samples * product.pixels).tiles(schedule.tile_rows),
        )
        return [
            Plan(
                "gemm/wgmma/wgmma",
                task,
                reads,
                writes,
                grid=grid,
                threads=THREADS,
                shared_bytes=space.bytes,
                values={"product": product, "tiling": schedule, "space": space},
            )
        ]


def _stage_objection(stage: Task[Conv | ConvTranspose]) -> str | None:
    op = stage.op
    if stage.dtype is DType.FLOAT32:
        return "tensor cores would round float32"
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
    if input.dtype is not prologue.dtype or input.channels * input.dtype.bytes % 4:
        return "its prologue takes whole words of the operands' type"
    if source.reads_padding:
        return "TMA pads before the prologue"
    for tensor in prologue.operands.values():
        if any(stride for size, stride in zip(tensor.sizes, tensor.strides[2:], strict=True) if size != 1):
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
