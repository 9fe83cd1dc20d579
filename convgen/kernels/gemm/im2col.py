"""A convolution in two kernels: unroll every window into a workspace, then multiply that matrix."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from convgen.base import limits
from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.shapes import Layout, round_up
from convgen.ir.window import Window
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, Plan
from convgen.kernels.core.phases import merged_phase, phases_of
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.kernels.core.traffic import tensor_bytes
from convgen.kernels.core.work import streaming
from convgen.kernels.gemm.implicit_gemm.family import plan_product
from convgen.kernels.gemm.implicit_gemm.product import ConvTask, GemmProblem
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule, GemmTile, tilings

THREADS = 256


class Im2col(Family[Conv | ConvTranspose, GemmSchedule]):
    name = "im2col"
    ops = (Conv, ConvTranspose)
    purpose = "unrolls the windows into a workspace, then takes a matrix product"
    only_by_name = True  # implicit_gemm takes the same product without the workspace

    def declines(self, task: ConvTask) -> str | None:
        elements = _unrolled(_windows(task.typical)).source.strides[0]
        if elements > limits.LAUNCH_ELEMENTS:
            return f"one sample unrolls to {elements:,} elements, and the limit is {limits.LAUNCH_ELEMENTS:,}"
        return None

    def schedules(self, task: ConvTask) -> Sequence[GemmSchedule]:
        return tilings([_unrolled(_windows(task))])

    def plan(self, task: ConvTask, schedule: GemmSchedule) -> Sequence[Plan]:
        windows = _windows(task)
        product = _unrolled(windows)
        width = gcd(task.input.alignment, windows.inputs)
        copies = windows.positions * windows.groups * product.inputs // width
        unroll = Plan(
            "gemm/im2col",
            task,
            reads={"input": task.input},
            writes={"matrix": product.source},
            grid=(task.samples * copies).tiles(THREADS),
            threads=THREADS,
            values={"windows": windows, "matrix": product.source, "width": width},
        )
        return [unroll, plan_product(product, schedule)]

    def work(self, task: ConvTask, schedule: GemmSchedule) -> Sequence[Work]:
        windows, (unroll, multiply) = _windows(task), self.plan(task, schedule)
        product = GemmTile(_unrolled(windows), schedule).work
        return [streaming(unroll), replace(product, memory_bytes=tensor_bytes(multiply))]


def _windows(task: ConvTask) -> GemmProblem:
    phase = phases_of(task)[0] if isinstance(task.op, Conv) else merged_phase(task)
    return GemmProblem(task, task.input, (phase,))


def _unrolled(windows: GemmProblem) -> GemmProblem:
    """The same product, from a matrix in the workspace. Each group's part of a row starts on 16 bytes."""
    task, (phase,) = windows.task, windows.phases
    depth = phase.window.taps * windows.inputs
    row = windows.groups * round_up(depth, task.dtype.lanes)
    shape = (task.batch, row, *windows.sizes)
    scratch = Scratch("matrix", task.dtype, row * windows.positions)
    matrix = Tensor.dense(scratch, shape, task.dtype, Layout.CHANNELS_LAST.order(len(shape))).named("matrix")
    weight = phase.weight.reshape(windows.groups, phase.columns, 1, depth)
    return GemmProblem(
        task, matrix, (replace(phase, window=Window.pointwise(len(windows.sizes)), weight=weight),)
    )
