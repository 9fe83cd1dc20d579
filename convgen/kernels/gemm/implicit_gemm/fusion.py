"""Which fused tasks the kernel computes."""

from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.pooling import Pool
from convgen.kernels.core.family import OtherKind
from convgen.kernels.core.statistics import STATISTICS, cannot_summarise, producer_of
from convgen.kernels.core.task import Prologue, Task
from convgen.kernels.gemm.implicit_gemm.product import ConvTask, GemmProblem, products_of
from convgen.kernels.gemm.shortcut import joined

FUSES = f"(elementwise )?conv( max_pool|{STATISTICS})|conv conv{STATISTICS}|elementwise conv_transpose"


def cannot_fuse(task: ConvTask) -> str | None:
    producer = producer_of(task)
    if producer is not task and task.op.groups > 1:
        return "its statistics take one group"
    if objection := cannot_summarise(task):
        return objection
    if len(producer.later) > 1:
        return OtherKind("it takes one more convolution, or one pool")
    for stage in producer.later:
        if objection := _cannot_add(producer) if isinstance(stage.op, Conv) else _cannot_pool(task, stage):
            return objection
    return _cannot_prepare(products_of(task)[0], task.prologue) if task.prologue else None


def _cannot_prepare(product: GemmProblem, prologue: Prologue) -> str | None:
    lanes = prologue.dtype.lanes
    if product.source.dtype is not prologue.dtype or product.piece != lanes or product.inputs % lanes:
        return "its prologue takes 16 bytes at a time of the operands' type"
    if prologue.varies_by_pixel:
        return "its prologue takes no operand that differs from pixel to pixel"
    return None


def _cannot_add(task: ConvTask) -> str | None:
    if not joined(task):
        return OtherKind("the two convolutions are not just added")
    if any(stage.op.groups > 1 for stage in task.stages):
        return "a sum of two convolutions takes one group"
    if len({source.copies_async for source in products_of(task)[0].sources}) > 1:
        return "only one of the two inputs is aligned"
    if task.in_eight_bits and products_of(task)[0].run < 4:
        return "a lane carries the first one's results four channels at a time"
    return None


def _cannot_pool(task: ConvTask, pool: Task[Any]) -> str | None:
    if not isinstance(pool.op, Pool):
        return OtherKind("the mean is not over all the pixels")
    if task.later != (pool,) or not task.is_chain or pool.input.shape != task.output.shape:
        return OtherKind("the pool is not of its output")
    window = pool.op.window
    if not (window.kernel == window.reach == window.stride) or any(map(any, window.padding)):
        return OtherKind("the pool's windows do not lie side by side")
    if window.taps not in (2, 4, 8) or (task.output.dtype.is_integer and not task.in_eight_bits):
        return "a lane pools 2, 4 or 8 floats"
    if pool.op.ceil_mode and any(size % k for size, k in zip(task.output.sizes, window.kernel, strict=True)):
        return "the pool's last window is cut short"
    return None
