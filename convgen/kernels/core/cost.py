"""A cost model for tiled matrix products. It ranks schedules; its times are estimates, never measurements."""

from dataclasses import dataclass
from math import hypot, prod
from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.task import Task
from convgen.program.target import Target

# Round figures for one SM. They vary little between architectures.
L2_BYTES_PER_US = 60_000
SHARED_BYTES_PER_US = 200_000
REGISTERS = 65_536
SCHEDULERS = 4  # each feeds a quarter of the multipliers, from its own warps
ROUND_TRIP_US = 0.6  # to global memory and back
BARRIER_US = 0.02
LAUNCH_US = 1.5

MOST_SPLITS = 32
FEWEST_STEPS = 2  # for one split


@dataclass(frozen=True)
class Work:
    """What a schedule asks of the GPU, at the spec's batch. Edge waste is in the count of whole tiles."""

    tiles: int
    tile_rows: int
    tile_columns: int
    tile_depth: int
    steps: float  # of one tile's sum, before it is split; a mean where phases differ
    splits: int
    stages: int
    warps: int  # that multiply
    shared_reads: int  # rows of `tile_depth` elements that they read from shared memory in one step
    blocks_per_sm: int


def on_tensor_cores(task: Task[Any]) -> bool:
    """Whether the target has a matrix instruction for the task's dtype."""
    features = task.target.features
    has_mma = {DType.FLOAT16: True, DType.BFLOAT16: features.bfloat16, DType.TFLOAT32: features.tfloat32}
    return has_mma.get(task.dtype, False)


def peak_tflops(task: Task[Any]) -> float:
    if not on_tensor_cores(task):
        return task.target.float32_tflops
    return task.target.tensor_tflops * 2 / task.dtype.bytes


def least_bytes(task: Task[Any]) -> int:
    """Each input, weight and output once, at the spec's batch. Cells that a stride skips do not count."""
    tensors = [*task.inputs, task.output]
    if isinstance(task.op, Conv):
        axes = zip(task.output.sizes, task.op.window.stride, task.op.window.reach, strict=True)
        for axis, (outputs, stride, reach) in enumerate(axes, start=2):
            if stride > reach:
                tensors[0] = tensors[0].sliced(axis, 0, min(outputs * reach, task.input.shape[axis]))
    weights = sum(weight.size for weight in task.op.weights()) * task.dtype.bytes
    return weights + sum(prod(tensor.shape) * tensor.dtype.bytes for tensor in tensors)


def memory_us(task: Task[Any]) -> float:
    return least_bytes(task) / (task.target.memory_gb_per_s * 1e3)


def floor_us(task: Task[Any]) -> float:
    """The least time that the target's typical card could take, by its data sheet."""
    return max(2 * task.multiply_adds / (peak_tflops(task) * 1e6), memory_us(task))


def occupancy(target: Target, threads: int, shared_bytes: int, registers: int) -> int:
    """How many blocks fit one SM. The driver keeps a kilobyte of shared memory for each."""
    by_shared = target.shared_bytes_per_sm // (shared_bytes + target.features.reserved_shared_bytes)
    return min(target.threads_per_sm // threads, by_shared, REGISTERS // (threads * registers), 16)


def useful_splits(target: Target, tiles: int, steps: int) -> list[int]:
    """The numbers of blocks worth sharing each tile's sum between: only 1 once tiles fill the GPU."""
    if tiles >= target.sm_count:
        return [1]
    most = min(steps // FEWEST_STEPS, MOST_SPLITS)
    filling = {min(blocks * target.sm_count // tiles, most) for blocks in (1, 2)}
    return sorted({1, *filling, *(splits // 2 for splits in filling)} - {0})


def estimate_us(task: Task[Any], work: Work, share_of_peak: float = 1.0) -> float:
    target, tile = task.target, work.tile_rows * work.tile_columns
    blocks = ceil_div(work.tiles * work.splits, target.sm_count)  # on the busiest SM
    together = min(blocks, work.blocks_per_sm)
    steps = work.steps / work.splits

    # A step keeps three units busy. They overlap, but not perfectly.
    row_bytes = work.tile_depth * task.dtype.bytes
    multipliers = peak_tflops(task) * 1e6 / target.sm_count * share_of_peak
    step = hypot(
        2 * tile * work.tile_depth / (multipliers * min(together * work.warps / SCHEDULERS, 1)),
        (work.tile_rows + work.tile_columns) * row_bytes / L2_BYTES_PER_US,
        work.shared_reads * row_bytes / SHARED_BYTES_PER_US,
    )
    main_loop = hypot(
        blocks * steps * (step + BARRIER_US),
        blocks / together * steps * ROUND_TRIP_US / max(work.stages - 1, 1),  # what the stages do not hide
        memory_us(task),
    )

    # A block waits for its first loads and its last stores. Only other blocks on its SM can fill that time.
    sum_bytes = 4 if work.splits > 1 else task.output.dtype.bytes
    ends = blocks / together**2 * 2 * ROUND_TRIP_US + blocks / together * tile * sum_bytes / L2_BYTES_PER_US
    # One block reads every split's float32 sums back.
    join = 3 * ROUND_TRIP_US + work.splits * tile * 4 / L2_BYTES_PER_US if work.splits > 1 else 0
    return LAUNCH_US + main_loop + max(ends, 2 * ROUND_TRIP_US) + join
