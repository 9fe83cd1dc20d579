"""The cost model: what a launch asks of the machine, and how long that may take. See docs/cost.md.

Its times are estimates, never measurements.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.sizes import SECTOR
from convgen.kernels.core.task import Task
from convgen.kernels.core.traffic import least_bytes
from convgen.program.target import (
    CLOCKS_PER_US,
    MMA_TFLOPS,
    REGISTERS,
    SCHEDULERS,
    SHARED_BYTES_PER_CLOCK,
    SPECIAL_FUNCTIONS_PER_CLOCK,
    Target,
)


class Usage(NamedTuple):
    """What one tile asks of each unit of its SM, over a stretch in which they all work at once."""

    mma_flops: float = 0  # on 16-bit operands, so tfloat32's count twice
    wgmma_flops: float = 0
    float32_flops: float = 0
    instructions: float = 0  # issued, each by a whole warp
    shared_bytes: float = 0  # through shared memory or L1, which are one unit
    l2_bytes: float = 0
    round_trips: float = 0  # to memory, one after another
    special_functions: float = 0  # such as exponentials and reciprocals, each by one thread

    def beside(self, *others: "Usage") -> "Usage":
        """All of them in one stretch."""
        return Usage(*map(sum, zip(self, *others, strict=True)))


IDLE = Usage()


@dataclass(frozen=True)
class Work:
    """One launch, at the spec's batch. Tiles are whole, so they count the waste at the edges."""

    tiles: int  # a block takes one, or many in turn if it is persistent
    warps: int  # that work on one tile
    tiles_per_sm: int  # at once
    memory_bytes: int  # of the whole launch
    stretches: tuple[Usage, ...]  # of the mean tile, one after another
    setup: Usage = IDLE  # once on each SM, with nothing beside it
    last_trips: float = 0  # round trips of the last block, when all else is done
    run_bytes: float = inf  # that lie together in memory, where a tile takes only a part of each pixel

    def l2_bytes(self, target: Target) -> int:
        each = sum(stretch.l2_bytes for stretch in self.stretches)
        return round(self.tiles * each + min(self.tiles, target.sm_count) * self.setup.l2_bytes)


def estimate_us(target: Target, launches: Iterable[Work]) -> float:
    return sum(_launch_us(target, work) for work in launches)


def _launch_us(target: Target, work: Work) -> float:
    fit = target.calibration
    matrix_rate = target.tensor_tflops * fit.matrix_share * 1e6 / target.sm_count
    mma_rate = min(matrix_rate, MMA_TFLOPS * 1e6 / target.sm_count)
    float32_rate = target.float32_tflops * 1e6 / target.sm_count
    l2_rate = target.memory_gb_per_s * fit.l2_speedup * 1e3 / target.sm_count / _ragged(work.run_bytes)

    def overlapped(*times: float) -> float:
        """The longest, and somewhat more where others come close to it."""
        return float(sum([time**fit.overlap for time in times if time]) ** (1 / fit.overlap))

    def stretch_us(usage: Usage, multipliers: float, issuers: float, waits: bool) -> float:
        """With this share of the SM's multipliers, and of its turns to issue."""
        return overlapped(
            (usage.wgmma_flops / matrix_rate + usage.mma_flops / mma_rate) / multipliers,
            usage.float32_flops / float32_rate / multipliers,
            usage.instructions / (SCHEDULERS * CLOCKS_PER_US) / issuers,
            usage.special_functions / (SPECIAL_FUNCTIONS_PER_CLOCK * CLOCKS_PER_US) / multipliers,
            usage.shared_bytes / (SHARED_BYTES_PER_CLOCK * CLOCKS_PER_US),
            usage.l2_bytes / l2_rate,
            usage.round_trips * fit.round_trip_us * waits,
        )

    # A tile that is alone on its SM uses only its warps' schedulers, and nothing fills their stalls.
    turns = ceil_div(work.warps, SCHEDULERS)
    shares = work.warps / (SCHEDULERS * turns), work.warps / (SCHEDULERS * (turns + 0.5))
    alone = sum([stretch_us(stretch, *shares, waits=True) for stretch in work.stretches])
    # Among many, it costs only the time for which it keeps the units busy.
    busy = stretch_us(Usage.beside(*work.stretches), 1, 1, waits=False)

    def wave_us(tiles: int) -> float:
        return overlapped(alone, busy * (tiles**fit.overlap - 1) ** (1 / fit.overlap)) if tiles else 0

    full_waves, last_wave = divmod(ceil_div(work.tiles, target.sm_count), work.tiles_per_sm)
    setup = stretch_us(work.setup, *shares, waits=True)
    busiest_sm = setup + full_waves * wave_us(work.tiles_per_sm) + wave_us(last_wave)
    memory_rate = target.memory_gb_per_s * fit.memory_share * 1e3 / _ragged(max(work.run_bytes, SECTOR))
    ends = fit.launch_us + work.last_trips * fit.round_trip_us
    return ends + overlapped(busiest_sm, work.memory_bytes / memory_rate)


def _ragged(run_bytes: float) -> float:
    """Breaking off after a run costs about as much as half a sector more."""
    return 1 + SECTOR / 2 / run_bytes


def on_tensor_cores(task: Task[Any]) -> bool:
    """Whether the target has a matrix instruction for the task's dtype."""
    features = task.target.features
    if task.op.in_eight_bits:
        return features.mma_k16 if task.dtype.is_integer else features.float8
    has_mma = {DType.FLOAT16: True, DType.BFLOAT16: features.bfloat16, DType.TFLOAT32: features.tfloat32}
    return has_mma.get(task.dtype, False)


def peak_tflops(task: Task[Any]) -> float:
    if not on_tensor_cores(task):
        return task.target.float32_tflops
    return task.target.tensor_tflops * 2 / task.dtype.bytes


def floor_us(task: Task[Any]) -> float:
    """The least time that the target's typical card could take, by its data sheet."""
    moving = least_bytes(task) / (task.target.memory_gb_per_s * 1e3)
    return max(2 * task.multiply_adds / (peak_tflops(task) * 1e6), moving)


def occupancy(target: Target, threads: int, shared_bytes: int, registers: int) -> int:
    """How many blocks fit one SM. The driver keeps a kilobyte of shared memory for each."""
    shared = max(shared_bytes + target.features.reserved_shared_bytes, 1)
    by_registers = REGISTERS // (threads * registers)
    return min(target.threads_per_sm // threads, target.shared_bytes_per_sm // shared, by_registers, 16)
