"""An expression in one pass over memory."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

from convgen.ir.doubles import DoubleMap
from convgen.ir.expr import Variable
from convgen.ir.integers import IntegerMap
from convgen.ir.op import Elementwise
from convgen.ir.resampling import PixelShuffle
from convgen.kernels.core.axes import arranged, lengthened, outermost_first, split_axis
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import FixedFamily, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import SECTOR
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.work import streaming

THREADS = 256


class Map(FixedFamily[Elementwise | PixelShuffle]):
    name = "elementwise"
    ops = (Elementwise, PixelShuffle)
    takes_large = True
    purpose = "reads and writes each element once"

    def declines(self, task: Task[Elementwise | PixelShuffle]) -> str | None:
        return OtherKind("the values are integers") if task.on_integers else None

    def plan(self, task: Task[Elementwise | PixelShuffle], schedule: Schedule) -> Sequence[Plan]:
        seen = _in_output_order(_cell_for_cell(task))
        output, lanes = seen.output, seen.output.dtype.lanes
        width = output.width
        template, values = "ops/elementwise", dict[str, object](seen=seen)
        if width < lanes and _is_flat(output) and not task.is_large:
            tensors = {"output": output, "input": seen.input, **seen.operands}
            template, width = "ops/elementwise_flat", lanes
            values["flat"] = [name for name, tensor in tensors.items() if _is_flat(tensor)]
        return [
            Plan(
                template,
                task,
                reads={"input": task.input, **task.operands},
                writes={"output": task.output},
                grid=(seen.rows * output.channels).tiles(THREADS * width),
                threads=THREADS,
                values={**values, "width": width},
            )
        ]

    def work(self, task: Task[Elementwise | PixelShuffle], schedule: Schedule) -> Sequence[Work]:
        """Where the layout changes, neighbouring threads read cells that lie apart."""
        (plan,), source = self.plan(task, schedule), _in_output_order(_cell_for_cell(task)).input
        scatters = abs(source.channel_stride) * source.dtype.bytes >= SECTOR
        return [streaming(plan, run_bytes=source.dtype.bytes if scatters else inf)]


class Integers(FixedFamily[Elementwise | PixelShuffle | IntegerMap]):
    name = "integers"
    ops = (Elementwise, PixelShuffle, IntegerMap)
    takes_large = True
    purpose = "holds each element in 64 bits, since float32 would round it"

    def declines(self, task: Task[Elementwise | PixelShuffle | IntegerMap]) -> str | None:
        is_needed = isinstance(task.op, IntegerMap) or task.on_integers
        return None if is_needed else OtherKind("float32 holds its values")

    def plan(self, task: Task[Elementwise | PixelShuffle | IntegerMap], schedule: Schedule) -> Sequence[Plan]:
        op = task.op if isinstance(task.op, IntegerMap) else IntegerMap(Variable("0"), wraps=False)
        return [_cell_by_cell("ops/integers", task, expr=op.expr, wraps=op.wraps)]


class Doubles(FixedFamily[DoubleMap]):
    name = "doubles"
    ops = (DoubleMap,)
    takes_large = True
    purpose = "holds each element in float64"

    def plan(self, task: Task[DoubleMap], schedule: Schedule) -> Sequence[Plan]:
        return [_cell_by_cell("ops/doubles", task)]


def _cell_by_cell(template: str, task: Task[Any], **values: object) -> Plan:
    seen = _in_output_order(_cell_for_cell(task))
    return Plan(
        template,
        task,
        reads={f"input{i + 1 if i else ''}": tensor for i, tensor in enumerate(task.inputs)},
        writes={"output": task.output},
        grid=(seen.rows * seen.output.channels).tiles(THREADS),
        threads=THREADS,
        values={"seen": seen, **values},
    )


def _cell_for_cell(task: Task[Any]) -> Task[Any]:
    """The task with an input of the output's shape. A pixel shuffle is a copy between views of six axes."""
    if not isinstance(task.op, PixelShuffle):
        return task.with_channel_axis(1)
    factor = task.op.factor
    stacked = split_axis(split_axis(task.input, 1, factor), 1, factor)
    woven = replace(task, inputs=()).mapped(lambda t: split_axis(split_axis(t, 3, factor), 2, factor))
    return replace(woven, inputs=(stacked.transposed([0, 1, 4, 2, 5, 3]),))


def _in_output_order(task: Task[Any]) -> Task[Any]:
    inner, axes = task.output.innermost_axis, range(1, len(task.output.shape))
    return arranged(lengthened(task, inner, axes), inner, outermost_first(task.output, axes))


def _is_flat(tensor: Tensor) -> bool:
    """Whether the elements of the whole batch follow one another, from an aligned start."""
    return tensor.pitch == tensor.channels and tensor.offset % tensor.dtype.lanes == 0
