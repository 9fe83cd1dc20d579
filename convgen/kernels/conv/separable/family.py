"""Which runs of layers the `separable` kernel takes, and in which ways."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from convgen.ir.conv import Conv
from convgen.ir.expr import Expr
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, round_up
from convgen.kernels.conv.separable.tile import RUN, Layers, SeparableSchedule, SeparableTile
from convgen.kernels.conv.separable.work import work_of
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, OtherKind, Plan
from convgen.kernels.core.fragments import cannot_chain, is_pointwise
from convgen.kernels.core.sizes import WARP, even_share
from convgen.kernels.core.statistics import STATISTICS, cannot_summarise, producer_of
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.work import per_task
from convgen.program.records import Packed

MOST_TAPS = 7 * 7
LONGEST_STRIDE = 2
MOST_WARPS = 16
WIDEST_CHUNK = 64  # of which a pixel fills one pass through the banks


class Separable(Family[Conv, SeparableSchedule]):
    name = "separable"
    ops = (Conv,)
    fuses = "conv conv conv|conv conv" + STATISTICS
    purpose = "the hidden channels around a depthwise layer stay on chip"

    def declines(self, task: Task[Conv]) -> str | None:
        if not (layers := _layers(task)):
            return OtherKind("it takes a depthwise layer with a 1x1 before it, after it, or both")
        window, products = layers.depthwise.op.window, producer_of(task)
        if objection := cannot_chain(products) or cannot_summarise(task):
            return objection
        if products is not task and (layers.projection or not layers.depthwise.stored):
            return "it gathers statistics only of a depthwise layer that it stores"
        if any(stage.stored for stage in products.stages[:-1]):
            return "another layer reads what lies between them"
        if not all(_is_weight_of_channels(load) for layer in layers.hidden for load in layer.loads):
            return "the hidden channels meet another tensor"
        if window.rank != 2 or window.taps > MOST_TAPS or max(window.stride) > LONGEST_STRIDE:
            return f"it takes 2D filters up to 7x7, with strides up to {LONGEST_STRIDE}"
        if products.later[-1].op.out_channels % RUN:
            return f"its output channels come in {RUN}s"
        return None if any(_tiles(task, layers)) else "no tile fits on chip"

    def schedules(self, task: Task[Conv]) -> Sequence[SeparableSchedule]:
        layers = _layers(task)
        return [tile.schedule for tile in _tiles(task, layers)] if layers else []

    def work(self, task: Task[Conv], schedule: SeparableSchedule) -> Sequence[Work]:
        layers = _layers(task)
        assert layers
        tile = SeparableTile(task, layers, schedule)
        return [work_of(tile), *([tile.statistics.work] if tile.statistics else [])]

    def plan(self, task: Task[Conv], schedule: SeparableSchedule) -> Sequence[Plan]:
        layers = _layers(task)
        assert layers
        expansion = layers.expansion and _in_whole_chunks(layers.expansion, schedule.chunk)
        layers = Layers(expansion, _in_whole_chunks(layers.depthwise, schedule.chunk), layers.projection)
        tile = SeparableTile(task, layers, schedule)
        statistics = tile.statistics
        operands = {name: tensor for layer in layers if layer for name, tensor in layer.operands.items()}
        return [
            Plan(
                "conv/separable",
                task,
                reads={"input": task.input, "weights": tile.slabs(), **operands},
                writes={**producer_of(task).writes, **(statistics.writes if statistics else {})},
                grid=tile.grid,
                threads=tile.warps * WARP,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={"tile": tile, "schedule": schedule, "statistics": statistics, **layers._asdict()},
            ),
            *([statistics.plan] if statistics else []),
        ]


@per_task
def _layers(task: Task[Conv]) -> Layers | None:
    stages = producer_of(task).stages
    if not all(isinstance(stage.op, Conv) for stage in stages):
        return None
    match stages:
        case (first, second, third) if is_pointwise(first.op) and second.op.depthwise:
            return Layers(first, second, third) if is_pointwise(third.op) else None
        case (first, second) if first.op.depthwise and is_pointwise(second.op):
            return Layers(None, first, second)
        case (first, second) if is_pointwise(first.op) and second.op.depthwise:
            return Layers(first, second, None)
    return None


def _tiles(task: Task[Conv], layers: Layers) -> Iterator[SeparableTile]:
    """Those that fit. A third stage is taken where it costs no block."""
    for schedule in _shapes(layers):
        tile = SeparableTile(task, layers, schedule)
        if tile.warps <= MOST_WARPS and tile.blocks_per_sm:
            deeper = SeparableTile(task, layers, replace(schedule, stages=3))
            yield deeper if tile.steps > 2 and deeper.blocks_per_sm == tile.blocks_per_sm else tile


def _shapes(layers: Layers) -> Iterator[SeparableSchedule]:
    hidden, (height, width) = layers.depthwise.op.groups, typical(layers.depthwise.output.sizes)
    for chunk in (64, 32, 16):
        chunks = ceil_div(hidden, chunk)
        if chunk > 16 and chunks * chunk > 1.25 * round_up(hidden, 16):
            continue
        # The threads of one pass through the banks filter adjacent columns.
        widths = {round_up(even_share(width, most), WIDEST_CHUNK // chunk) for most in (8, 16)}
        heights = {
            (even_share(ceil_div(height, rows), most), rows)
            for rows in {even_share(height, most) for most in (2, 4, 7)}
            for most in (1, 2, 4)
        }
        divisors = [count for count in range(1, chunks + 1) if chunks % count == 0]
        shares = {1} if layers.projection else {1, divisors[len(divisors) // 2], chunks}
        for columns, (strips, rows), count in product(sorted(widths), sorted(heights), sorted(shares)):
            if strips * rows >= min(height, 4):
                yield SeparableSchedule(chunk, columns, strips, rows, 2, count)


def _is_weight_of_channels(load: Load) -> bool:
    axes = zip(load.tensor.sizes, load.tensor.strides[2:], strict=True)
    return load.is_weight and all(size == 1 or stride == 0 for size, stride in axes)


def _in_whole_chunks(layer: Task[Conv], chunk: int) -> Task[Conv]:
    """Its bias and the like are padded as its weights are, so every lane has one."""
    padded: dict[Expr, Expr] = {}
    for load in layer.loads:
        packed = load.tensor.storage
        assert isinstance(packed, Packed)
        values = packed.recipe.reshape(-1)
        if values.size < layer.op.out_channels:  # one for all
            values = values.take([0] * layer.op.out_channels, 0)
        values = values.pad_to_multiple(0, chunk)
        shape = (layer.batch, values.size, *layer.output.sizes)
        padded[load] = replace(
            load, tensor=Tensor(Packed(values, packed.dtype), shape, packed.dtype, (0, 1, 0, 0))
        )
    return replace(layer, epilogue=layer.epilogue.substitute(padded))
