"""What a reduction keeps of a set of cells: a struct in device/summaries.cuh.j2, and its size in words."""

from typing import Any

from convgen.ir import reductions as ops
from convgen.ir.dtypes import WITHIN_FLOAT32
from convgen.ir.op import Op
from convgen.ir.pooling import AvgPool, MaxPool
from convgen.kernels.core.statistics import moments_for
from convgen.kernels.core.task import Task

_OF_FLOATS: dict[type[Op], tuple[str, int]] = {
    **dict.fromkeys((ops.Mean, ops.Sum, ops.RmsNorm, AvgPool), ("Sum", 1)),
    **dict.fromkeys((ops.Maximum, ops.Minimum, ops.AnyTrue, ops.AllTrue, MaxPool), ("Largest", 1)),
    **dict.fromkeys((ops.Argmax, ops.Argmin), ("Best", 2)),
    **dict.fromkeys((ops.LogSumExp, ops.LogSoftmax), ("LesserPowers", 2)),
    ops.Softmax: ("Powers", 2),
    ops.Product: ("Factors", 4),
}
_OF_INTEGERS: dict[type[Op], tuple[str, int]] = {
    ops.Sum: ("WholeSum", 2),
    ops.Product: ("WholeProduct", 2),
    **dict.fromkeys((ops.Maximum, ops.Minimum), ("WholeLargest", 2)),
    **dict.fromkeys((ops.Argmax, ops.Argmin), ("WholeBest", 4)),
}


def is_exact(task: Task[Any]) -> bool:
    """Whether it holds its cells in int64. To choose among them, float32 does wherever it holds them."""
    source = task.input.dtype
    if isinstance(task.op, ops.Maximum | ops.Minimum | ops.ArgExtreme) and source in WITHIN_FLOAT32:
        return False
    return bool(task.op.reads_integers and source.is_integer and task.output.dtype.is_integer)


def summary_of(task: Task[Any]) -> tuple[str, int]:
    if isinstance(task.op, ops.LayerNorm | ops.GroupNorm | ops.Moments | ops.Variance):
        summary = moments_for(task.input.dtype)
        return summary.name, summary.words
    return (_OF_INTEGERS if is_exact(task) else _OF_FLOATS)[type(task.op)]
