"""The weights of the plain formula, which templates/macros/plain.j2 writes out.

It is all that `direct` does. A kernel that multiplies real input by packed zeros also ends with it, to *mend*
the outputs that those zeros made NaN. A plan asks for that by reading `plain_weights`.
"""

from convgen.ir.conv import Conv, ConvTranspose
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.records import Packed


def plain_weights(task: Task[Conv | ConvTranspose]) -> Tensor:
    """[input channel of the group, output channel, *kernel], with the taps outermost in memory."""
    op = task.op
    grouped = op.weight.reshape(op.groups, -1, op.weight.shape[1], op.window.taps)
    axes = (3, 2, 0, 1) if isinstance(op, Conv) else (3, 1, 0, 2)
    shape = (op.in_channels // op.groups, op.out_channels, *op.window.kernel)
    order = (*range(2, len(shape)), 0, 1)
    dtype = op.weight_dtype or task.dtype
    filters = Tensor.dense(Packed(grouped.transpose(*axes), dtype), shape, dtype, order)
    return filters.named("weights", first_axis="input")


def mending_reads(task: Task[Conv | ConvTranspose], packs_zeros: bool) -> dict[str, Tensor]:
    """Whole numbers have no NaN."""
    return {"plain_weights": plain_weights(task)} if packs_zeros and not task.dtype.is_integer else {}
