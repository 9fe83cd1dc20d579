"""What chains of products share. Their weights lie on chip as fragments: 16 by 16, in the lanes' order."""

from convgen.ir.conv import Conv
from convgen.ir.op import Op
from convgen.ir.weight import Weight
from convgen.ir.window import Window
from convgen.kernels.core.cost import Usage, occupancy, on_tensor_cores
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import Task
from convgen.program.target import REGISTERS, SCHEDULERS, Target

SIDE = 16
FRAGMENT_BYTES = SIDE * SIDE * 2
MOST_REGISTERS = 256


def is_pointwise(op: Op) -> bool:
    return isinstance(op, Conv) and op.groups == 1 and op.window == Window.pointwise(op.window.rank)


def cannot_chain(task: Task[Conv]) -> str | None:
    """For stages that are all convolutions."""
    if not task.is_chain:
        return "a layer reads more of the others than the one before it"
    for earlier, later in zip(task.stages, task.later, strict=False):
        if later.input.shape != earlier.output.shape or (later.dtype, later.weight_dtype) != (
            task.dtype,
            task.weight_dtype,
        ):
            return "the shape or the type changes between its layers"
    if task.dtype.bytes > 2 or not on_tensor_cores(task):
        return "it needs float16, or bfloat16 on sm_80 and later"
    return None


def as_fragments(op: Conv, outputs: int, inputs: int, output_run: int = 4, input_run: int = 2) -> Weight:
    """A 1x1's weights, padded to so many channels, as [32 bytes][16 outputs][lane][its operands of two mma].

    A run is the adjacent channels that a lane holds of a row. That is 2, unless the weights are permuted.
    """
    matrix = op.weight.reshape(op.out_channels, op.in_channels)
    matrix = matrix.pad(0, 0, outputs - op.out_channels).pad(1, 0, inputs - op.in_channels)
    word = 4 if op.in_eight_bits else 2
    steps = inputs // (8 * word)
    matrix = matrix.reshape(outputs, -1, 4, input_run // word, word).transpose(0, 1, 3, 2, 4)
    split = matrix.reshape(-1, 4, output_run // 4, 2, 2, steps, 2, 4, word)
    return split.transpose(5, 0, 2, 1, 4, 7, 3, 6, 8).reshape(steps, outputs // SIDE, -1)


def by_chunk_of_outputs(fragments: Weight, chunks: int) -> Weight:
    return fragments.reshape(fragments.shape[0], chunks, -1).transpose(1, 0, 2).reshape(chunks, -1)


def multiplying(steps: float, tall: int, wide: int, loads_rows: bool) -> Usage:
    """Steps in each of which a warp adds to `tall` by `wide` fragments of sums."""
    loads = wide + tall * loads_rows
    return Usage(
        mma_flops=steps * tall * wide * 2 * SIDE**3,
        instructions=steps * (2 * tall * wide + loads),
        shared_bytes=steps * loads * FRAGMENT_BYTES,
    )


def blocks_per_sm(target: Target, warps: int, shared_bytes: int, registers: int) -> int:
    """0 if a block does not fit. Each scheduler has a register file of its own, for whole warps."""
    if shared_bytes > target.shared_bytes or registers > MOST_REGISTERS:
        return 0
    most_warps = REGISTERS // (SCHEDULERS * WARP * registers) * SCHEDULERS
    return min(occupancy(target, warps * WARP, shared_bytes, 1), most_warps // warps)
