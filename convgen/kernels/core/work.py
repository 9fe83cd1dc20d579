"""The parts from which families describe their work to the cost model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import inf, prod
from typing import TYPE_CHECKING, Any, TypeVar

from convgen.ir.dtypes import DType
from convgen.ir.expr import HYPERBOLIC, LOGARITHMS, TRIGONOMETRIC, Expr
from convgen.ir.formulas import in_primitives
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.task import Task
from convgen.kernels.core.traffic import bytes_of, memory_of, task_bytes, tensor_bytes
from convgen.program.target import KB

if TYPE_CHECKING:
    from convgen.kernels.core.family import Plan

T = TypeVar("T")

EXPONENTIAL = {"pow", "exp", "expm1", *LOGARITHMS, "erf", "erfc", *TRIGONOMETRIC, *HYPERBOLIC}
# Instructions of one thread.
EXPONENTIAL_INSTRUCTIONS = 19
STORE_INSTRUCTIONS = 3  # for each cell: to convert it, and its share of an address and a store
WHOLE_SUM_INSTRUCTIONS = 2  # to correct an eight-bit product's sum, and make it a float
START_INSTRUCTIONS = 40  # to find its place
# What device/fast_activations.cuh.j2 takes for a 16-bit result: instructions, and special functions.
FAST_FORMS = {"sigmoid": (4, 2), "silu": (5, 2), "hardswish": (3, 0), "gelu": (12, 1), "gelu_tanh": (7, 2)}
BYTES_PER_TRIP = 32 * KB  # that reach an SM in the time of a round trip


def per_task(function: Callable[[Task[Any]], T]) -> Callable[[Task[Any]], T]:
    """Remembers its last answer, since all of a task's schedules ask in a row."""
    last: tuple[Task[Any], T] | None = None

    def remembering(task: Task[Any]) -> T:
        nonlocal last
        known = last
        if known is None or known[0] is not task:
            known = last = (task, function(task))
        return known[1]

    return remembering


def instructions_of(expression: Expr) -> int:
    """For one cell."""
    return _cost_of(expression, DType.FLOAT32)[0]


@lru_cache(64)
def _cost_of(epilogue: Expr, result: DType) -> tuple[int, int]:
    """Its instructions and its special functions, for one cell."""
    fast = FAST_FORMS if result.is_half else {}
    names = [call.function for call in in_primitives(epilogue, tuple(fast)).calls]
    costs = [fast.get(name, (EXPONENTIAL_INSTRUCTIONS if name in EXPONENTIAL else 1, 0)) for name in names]
    return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)


def evaluating(task: Task[Any], cells: float, beside: float) -> Usage:
    """The task's epilogue on so many cells, each of which takes some instructions `beside` it."""
    instructions, special_functions = _cost_of(task.epilogue, task.output.dtype)
    return Usage(
        instructions=cells * (instructions + beside) / WARP, special_functions=cells * special_functions
    )


@dataclass(frozen=True)
class _Ending:
    cell: Usage  # to work one out, and to store it
    whole_bytes: int  # of the output, and of the operands that differ from pixel to pixel
    channel_bytes: int  # of the other operands, which each tile reads for each of its channels


@per_task
def _ending(task: Task[Any]) -> _Ending:
    by_channel = [tensor for tensor in task.operands.values() if not any(tensor.strides[2:])]
    whole = [tensor for tensor in (task.output, *task.operands.values()) if tensor not in by_channel]
    return _Ending(
        evaluating(task, 1, STORE_INSTRUCTIONS + WHOLE_SUM_INSTRUCTIONS * task.op.in_eight_bits),
        sum(map(bytes_of, whole)),
        sum(tensor.dtype.bytes for tensor in by_channel),
    )


memory_bytes = per_task(task_bytes)


def finishing(task: Task[Any], tiles: int, pixels: int, channels: int, run: int = LINE) -> Usage:
    """The epilogue and the stores of a tile of so many pixels and channels, among `tiles`.

    A warp's store holds a `run` of each pixel's channels, and each such run takes a turn of L1.
    """
    ending = _ending(task)
    return Usage(
        instructions=pixels * channels * ending.cell.instructions,
        special_functions=pixels * channels * ending.cell.special_functions,
        shared_bytes=ending.whole_bytes / tiles * max(LINE / (run * task.output.dtype.bytes), 1),
        l2_bytes=ending.whole_bytes / tiles + min(channels, task.output.channels) * ending.channel_bytes,
    )


def carrying(task: Task[Any], tiles: int, pixels: int, channels: int) -> Usage:
    """The same for results that stay in registers."""
    finish = finishing(task, tiles, pixels, channels)
    unwritten = bytes_of(task.output) / tiles
    return finish._replace(shared_bytes=0, l2_bytes=finish.l2_bytes - unwritten)


def ring_trips(steps: float, stages: int, stage_bytes: int) -> float:
    """A stage is refilled while the others are used. That takes a round trip, and the time of its bytes."""
    return steps * (1 + stage_bytes / BYTES_PER_TRIP) / max(stages - 1, 1)


def streaming(
    plan: "Plan",
    rereads: float = 1,
    loads: float = 1,
    round_trips: float = 2,
    run_bytes: float = inf,
    registers: int = 32,
) -> Work:
    """A launch that passes over its tensors with plain loads and stores.

    Its blocks together read the inputs `rereads` times, and take `loads` cells for each of the output.
    """
    task, warps, memory = plan.task, ceil_div(plan.threads, WARP), tensor_bytes(plan)
    tiles = plan.blocks(batch=task.batch, sm_count=2**31)
    # Each block reads for itself what is broadcast.
    tensors = memory_of(plan)
    repeats = sum(min(bytes_of(t) * tiles, prod(t.shape) * t.dtype.bytes) - bytes_of(t) for t in tensors)
    repeats += round((rereads - 1) * sum(map(bytes_of, task.inputs)))
    cells = max(prod(tensor.shape) for tensor in tensors if tensor not in task.inputs or loads == 1)
    reading = 2 + (instructions_of(task.prologue.expr) + len(task.prologue.loads) if task.prologue else 0)
    cell = _ending(task).cell
    instructions = cells * (reading * loads + WARP * cell.instructions) + task.multiply_adds
    usage = Usage(
        float32_flops=2 * task.multiply_adds / tiles,
        instructions=instructions / (WARP * tiles) + warps * START_INSTRUCTIONS,
        l2_bytes=(memory + repeats) / tiles,
        special_functions=cells * cell.special_functions / tiles,
    )
    together = max(occupancy(task.target, plan.threads, plan.shared_bytes, registers), 1)
    return Work(tiles, warps, together, memory, (usage, Usage(round_trips=round_trips)), run_bytes=run_bytes)
