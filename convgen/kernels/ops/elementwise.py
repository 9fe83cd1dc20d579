"""An expression in one pass over memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from convgen.ir.op import Elementwise
from convgen.ir.resampling import PixelShuffle
from convgen.kernels.core.axes import arranged, lengthened, outermost_first, split_axis
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor

THREADS = 256


class Map(FixedFamily[Elementwise | PixelShuffle]):
    name = "elementwise"
    ops = (Elementwise, PixelShuffle)
    purpose = "reads and writes each element once"

    def plan(self, task: Task[Elementwise | PixelShuffle], schedule: Schedule) -> Sequence[Plan]:
        seen = _in_output_order(_cell_for_cell(task))
        output, lanes = seen.output, seen.output.dtype.lanes
        width = 1 if task.on_integers else output.width
        template, values = "ops/elementwise", dict[str, object](seen=seen)
        if not task.on_integers and width < lanes and _is_flat(output):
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
