"""Two computed matrices, multiplied a tile at a time through shared memory."""

from collections.abc import Sequence
from math import prod

from convgen.ir.matmul import Matmul
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tile_grid import TileGrid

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
