"""Weights that stay in a warp's registers, as the right-hand operands of mma."""

from itertools import product
from typing import Any

from convgen.ir.dtypes import DType
from convgen.ir.weight import Weight
from convgen.kernels.core.cost import on_tensor_cores
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.program.records import Packed

MOST_WEIGHT_REGISTERS = 112


def lacks_tensor_cores(task: Task[Any]) -> str | None:
    return None if on_tensor_cores(task) else f"{task.target.name} has no tensor cores for {task.dtype}"


def packed_filters(matrices: Weight, dtype: DType) -> Packed:
    """Packs [warp, column, run, depth] as the registers of a `Filter`, in loads of 16 bytes a lane."""
    warps, columns, runs, depth = matrices.shape
    chunks, word = depth // dtype.lanes, dtype.lanes // 4
    by_chunk = matrices.reshape(warps, columns // 8, 8, runs, chunks, dtype.lanes).transpose(0, 3, 4, 1, 2, 5)
    by_chunk = by_chunk.reshape(warps, -1, WARP, word)

    def register(run: int, chunk: int, block: int) -> int:
        return (run * chunks + chunk) * (columns // 8) + block

    pairs = product(range(runs), range(0, chunks - 1, 2), range(columns // 8), (0, 1))
    order = [register(run, chunk + half, block) for run, chunk, block, half in pairs]
    if chunks % 2:
        order += [
            register(run, chunks - 1, block) for run, block in product(range(runs), range(columns // 8))
        ]
    registers = by_chunk.take(order, 1).pad_to_multiple(1, 4)
    return Packed(registers.reshape(warps, -1, 4, WARP, word).transpose(0, 1, 3, 2, 4), dtype)
