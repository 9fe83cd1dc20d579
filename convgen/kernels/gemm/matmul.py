"""Two computed matrices, multiplied a tile at a time through shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from convgen.ir.dtypes import DType
from convgen.ir.matmul import Matmul
from convgen.ir.shapes import ceil_div, common_factor
from convgen.kernels.core.cost import Usage, Work, occupancy, on_tensor_cores
from convgen.kernels.core.family import Family, FixedFamily, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import finishing, memory_bytes, streaming
from convgen.kernels.gemm import panels
from convgen.kernels.gemm.panels import Multiplier, Panel

# A block's rows and columns, and each of its warps'.
TILES = {
    (128, 256): (64, 64),
    (128, 128): (64, 64),
    (128, 64): (64, 32),
    (64, 128): (32, 64),
    (64, 64): (32, 32),
    (32, 32): (16, 16),
    (128, 16): (32, 16),
    (16, 128): (16, 32),
}
MOST_EPILOGUES = 64  # each of a lane's stores has its own unrolled copy
OTHER_REGISTERS = 80  # for addresses, and operands on their way
# Without tensor cores, a block is SIDE x SIDE threads, and each sums CELLS x CELLS outputs.
SIDE, CELLS = 16, 4


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    tile_rows: int
    tile_columns: int
    tile_depth: int
    stages: int


@dataclass(frozen=True)
class _Tiled:
    task: Task[Matmul]
    tiling: MatmulSchedule

    @property
    def multiplier(self) -> Multiplier:
        return Multiplier(self.task.dtype, on_tensor_cores=True)

    @cached_property
    def left(self) -> Panel:
        return self._panel(self.task.input.named("left"), self.tiling.tile_rows)

    @cached_property
    def right(self) -> Panel:
        return self._panel(panels.transposed(self.task.inputs[1].named("right")), self.tiling.tile_columns)

    @property
    def warp_tile(self) -> tuple[int, int]:
        return TILES[self.tiling.tile_rows, self.tiling.tile_columns]

    @property
    def warps(self) -> int:
        return self.tiling.tile_rows * self.tiling.tile_columns // prod(self.warp_tile)

    @property
    def width(self) -> int:
        """Of a lane's stores."""
        return common_factor(4, self.task.output.shape[-1])

    @property
    def grid(self) -> TileGrid:
        rows, columns = self.task.output.shape[-2:]
        return TileGrid(
            column_tile=ceil_div(columns, self.tiling.tile_columns),
            row_tile=ceil_div(rows, self.tiling.tile_rows),
            matrix=panels.matrices(self.task),
        )

    @property
    def shared_bytes(self) -> int:
        return self.tiling.stages * (self.left.bytes + self.right.bytes)

    @property
    def blocks_per_sm(self) -> int:
        needed = prod(self.warp_tile) // WARP + OTHER_REGISTERS
        registers = next(share for share in panels.REGISTER_SHARES if share >= needed)
        return occupancy(self.task.target, WARP * self.warps, self.shared_bytes, registers)

    @property
    def fits(self) -> bool:
        epilogues = prod(self.warp_tile) // (WARP * self.width) if self.task.epilogue else 0
        return self.shared_bytes <= self.task.target.shared_bytes and epilogues <= MOST_EPILOGUES

    def _panel(self, tensor: Tensor, rows: int) -> Panel:
        return Panel(self.task, tensor, rows, self.tiling.tile_depth, self.multiplier.rounds)


class TensorCoreMatmul(Family[Matmul, MatmulSchedule]):
    name = "matmul"
    ops = (Matmul,)
    purpose = "multiplies two computed matrices on tensor cores"

    def declines(self, task: Task[Matmul]) -> str | None:
        """A float32 product of 16-bit tensors suits it too, since their products are exact."""
        left, right = (tensor.dtype for tensor in task.inputs)
        suits = left is right and on_tensor_cores(task) and (left.is_half or task.op.dtype is DType.TFLOAT32)
        return None if suits else OtherKind("tensor cores cannot multiply its types")

    def schedules(self, task: Task[Matmul]) -> Sequence[MatmulSchedule]:
        steps = ceil_div(task.typical.input.shape[-1] * task.dtype.bytes, 64)
        stages = (2, 3, 4) if task.target.features.cp_async and steps > 2 else (2,)
        tilings = (
            MatmulSchedule(*tile, line_bytes // task.dtype.bytes, count)
            for tile, line_bytes, count in product(TILES, (128, 64), stages)
        )
        return [tiling for tiling in tilings if _Tiled(task, tiling).fits]

    def plan(self, task: Task[Matmul], schedule: MatmulSchedule) -> Sequence[Plan]:
        tiled, seen = _Tiled(task, schedule), panels.with_columns_as_channels(task)
        return [
            Plan(
                "gemm/matmul",
                seen,
                reads={"left": tiled.left.tensor, "right": tiled.right.tensor, **seen.operands},
                writes={"output": seen.output},
                grid=tiled.grid,
                threads=WARP * tiled.warps,
                shared_bytes=tiled.shared_bytes,
                blocks_per_sm=tiled.blocks_per_sm,
                values={"tiled": tiled, "tiling": schedule},
            )
        ]

    def work(self, task: Task[Matmul], schedule: MatmulSchedule) -> Sequence[Work]:
        tiled = _Tiled(task, schedule)
        tiles, steps = (
            tiled.grid.blocks(batch=task.batch),
            ceil_div(task.input.shape[-1], schedule.tile_depth),
        )
        products = panels.times(tiled.warps, tiled.multiplier.usage(tiled.warp_tile, schedule.tile_depth))
        waits = Usage(round_trips=1 / (schedule.stages - 1))
        loop = panels.times(steps, products, tiled.left.filling, tiled.right.filling, waits)
        ending = finishing(task, tiles, schedule.tile_rows, schedule.tile_columns)
        return [
            Work(
                tiles,
                tiled.warps,
                tiled.blocks_per_sm,
                memory_bytes(task),
                (Usage(round_trips=2), loop, ending),
            )
        ]


class PlainMatmul(FixedFamily[Matmul]):
    name = "plain_matmul"
    ops = (Matmul,)
    purpose = "multiplies two computed matrices, in float32 tiles"
    stands_in = True

    def plan(self, task: Task[Matmul], schedule: Schedule) -> Sequence[Plan]:
        rows, columns = task.output.shape[-2:]
        seen, side = panels.with_columns_as_channels(task), SIDE * CELLS
        left = Panel(task, task.input.named("left"), side, SIDE)
        right = Panel(task, panels.transposed(task.inputs[1].named("right")), side, SIDE)
        return [
            Plan(
                "gemm/plain_matmul",
                seen,
                reads={"left": left.tensor, "right": right.tensor, **seen.operands},
                writes={"output": seen.output},
                grid=TileGrid(
                    column_tile=ceil_div(columns, side),
                    row_tile=ceil_div(rows, side),
                    matrix=panels.matrices(task),
                ),
                threads=SIDE * SIDE,
                values={"left": left, "right": right, "side": SIDE, "cells": CELLS},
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
