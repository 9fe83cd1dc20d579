"""Two computed matrices, multiplied a tile at a time through shared memory."""

from collections.abc import Sequence
from math import prod

from convgen.ir.matmul import Matmul
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import streaming

# A block is SIDE x SIDE threads, and each sums CELLS x CELLS outputs.
SIDE, CELLS = 16, 4


class TiledMatmul(FixedFamily[Matmul]):
    name = "matmul"
    ops = (Matmul,)
    purpose = "multiplies two computed matrices, in float32 tiles"

    def plan(self, task: Task[Matmul], schedule: Schedule) -> Sequence[Plan]:
        _, *stack, rows, columns = task.output.shape
        seen = task.with_channel_axis(len(task.output.shape) - 1)
        left, right = map(Tensor.named, seen.inputs, ("left", "right"))
        down, across = ceil_div(rows, SIDE * CELLS), ceil_div(columns, SIDE * CELLS)
        return [
            Plan(
                "gemm/matmul",
                seen,
                reads={"left": left, "right": right, **seen.operands},
                writes={"output": seen.output},
                grid=TileGrid(column_tile=across, row_tile=down, matrix=task.samples * prod(stack)),
                threads=SIDE * SIDE,
                values={"rows": rows, "left": left, "right": right, "side": SIDE, "cells": CELLS},
            )
        ]

    def work(self, task: Task[Matmul], schedule: Schedule) -> Sequence[Work]:
        """The left matrix is read for each tile across, and the right one for each tile down."""
        (plan,), (left, right) = self.plan(task, schedule), map(bytes_of, task.inputs)
        down, across = (ceil_div(size, SIDE * CELLS) for size in task.output.shape[-2:])
        steps = ceil_div(task.input.shape[-1], SIDE)
        return [
            streaming(plan, rereads=(left * across + right * down) / (left + right), round_trips=1 + steps)
        ]
