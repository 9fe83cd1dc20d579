"""What products of computed matrices share: how a tile of one reaches shared memory, and what multiplies it.

See templates/device/panels.cuh.j2. Their kernels count through the result's stack as `matrix`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from convgen.emit.indices import Index, digits
from convgen.ir.dtypes import DType
from convgen.ir.open_extents import typical
from convgen.ir.shapes import Shape, ceil_div, common_factor, round_up
from convgen.ir.size import Size
from convgen.kernels.core.cost import Usage
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.task import OpT, Task
from convgen.kernels.core.tensor import Tensor

FRAGMENT = 16  # rows, and columns
REGISTER_SHARES = (128, 168, 256)  # of a thread, with four, three or two warps on each scheduler
MMA_FLOPS = 4096  # of one instruction
COPY_BYTES = 128  # of one line, that neighbouring threads take


@dataclass(frozen=True)
class Multiplier:
    dtype: DType
    on_tensor_cores: bool

    @property
    def rounds(self) -> bool:
        """Whether it reads pairs of floats, and rounds them."""
        return self.on_tensor_cores and self.dtype is DType.TFLOAT32

    def __str__(self) -> str:
        if not self.on_tensor_cores:
            return "FmaMultiplier"
        return "Tfloat32Multiplier" if self.rounds else f"HalfMultiplier<{self.dtype.cuda}>"

    def usage(self, tile: Shape, depth: int, reads_left: bool = True) -> Usage:
        """Of one warp's product into a tile of rows and columns."""
        multiply_adds = prod(tile) * depth
        if not self.on_tensor_cores:
            reads = sum(tile) * depth / 16  # of 16 bytes, which many lanes share
            instructions = multiply_adds / WARP + reads
            return Usage(float32_flops=2 * multiply_adds, instructions=instructions, shared_bytes=256 * reads)
        flops, read = (
            multiply_adds * self.dtype.bytes,
            (tile[0] * reads_left + tile[1]) * depth * self.dtype.bytes,
        )
        instructions = flops / MMA_FLOPS + read / (20 if self.rounds else 512)  # bytes for each instruction
        return Usage(mma_flops=flops, instructions=instructions, shared_bytes=read)


@dataclass(frozen=True)
class Panel:
    task: Task[Any]
    tensor: Tensor  # its last two axes are the rows, and the depth that the product sums over
    rows: int
    depth: int
    in_pairs: bool = False  # lanes read two floats at a time

    @cached_property
    def turned(self) -> bool:
        """Whether its rows lie closer together than its depths."""
        (rows, depth), (down, along) = self.tensor.shape[-2:], typical(self.tensor.strides[-2:])
        return rows != 1 and (depth == 1 or abs(down) < abs(along))

    @cached_property
    def piece(self) -> int:
        """The elements that one copy moves."""
        tensor, inner = self.tensor, len(self.tensor.shape) - 1 - self.turned
        if tensor.strides[inner] != 1 or not self.task.target.features.cp_async:
            return 1
        others = (
            s
            for axis, s in enumerate(tensor.strides)
            if axis != inner and (not axis or tensor.shape[axis] != 1)
        )
        return common_factor(tensor.dtype.lanes, tensor.offset, *others)

    @property
    def asynchronous(self) -> bool:
        return self.task.copies_async(self.piece)

    @property
    def pitch(self) -> int:
        """An odd multiple of what one access reads from each line, so that adjacent lines cover the banks."""
        return self._line_bytes + (32 if self.in_pairs and not self.turned else 16)

    @property
    def bytes(self) -> int:
        return self._lines * self.pitch

    @property
    def strides(self) -> list[Size]:
        """From row to row, and from depth to depth."""
        return [self.tensor.stride(stride) for stride in self.tensor.strides[-2:]]

    def offset(self, row: Index, depth: Index) -> Size:
        """In the block's matrix. Where its stack is the shorter, adjacent results share one."""
        stack = self.task.output.shape[:-2]
        coordinates = (
            coordinate if own == whole else 0 if own == 1 else coordinate // (whole // own)
            for coordinate, own, whole in zip(
                digits("matrix", stack[::-1])[::-1], self.tensor.shape, stack, strict=False
            )
        )
        return self.tensor.index(*coordinates, row, depth)

    @property
    def filling(self) -> Usage:
        piece_bytes, (rows, depth) = self.piece * self.tensor.dtype.bytes, typical(self.tensor.shape[-2:])
        passes = self._lines * ceil_div(self._line_bytes, COPY_BYTES) * COPY_BYTES / piece_bytes / WARP
        share = rows / round_up(rows, self.rows) * depth / round_up(depth, self.depth)  # the rest is zeros
        return Usage(
            instructions=passes * (4 if piece_bytes >= 8 else 10),
            shared_bytes=self._lines * self._line_bytes,
            l2_bytes=self._lines * self._line_bytes * share,
        )

    @property
    def _lines(self) -> int:
        return self.depth if self.turned else self.rows

    @property
    def _line_bytes(self) -> int:
        return (self.rows if self.turned else self.depth) * self.tensor.dtype.bytes


def transposed(tensor: Tensor) -> Tensor:
    *stack, rows, columns = range(len(tensor.shape))
    return tensor.transposed([*stack, columns, rows])


def matrices(task: Task[OpT]) -> Size:
    """In the result, at the call's batch."""
    return task.samples * prod(task.output.shape[1:-2])


def with_columns_as_channels(task: Task[OpT], axis: int = -1) -> Task[OpT]:
    """For the epilogue and the stores, whose rows then count over the stack. Inputs stay as they are."""
    return replace(task.with_channel_axis(axis % len(task.output.shape)), inputs=task.inputs)


def times(count: float, *usages: Usage) -> Usage:
    return Usage(*(count * each for each in Usage.beside(*usages)))
