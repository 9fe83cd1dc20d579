"""A stem whose tile of results passes through shared memory, for a pool or a statistic to read it there."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.open_extents import open_extents
from convgen.ir.pooling import Pool
from convgen.ir.shapes import ceil_div, larger, round_up
from convgen.kernels.core.family import OtherKind
from convgen.kernels.core.sizes import in_3d
from convgen.kernels.core.statistics import cannot_summarise, producer_of
from convgen.kernels.core.task import Task

MOST_POOL_TAPS = 32  # they are unrolled


@dataclass(frozen=True)
class PoolAxis:
    """How tiles of the convolution's output lie along one axis. They overlap as the pool's windows do."""

    outputs: int  # of the convolution
    pooled: int
    kernel: int = 1
    stride: int = 1
    before: int = 0
    period: int = 1  # tiles span a multiple of this, and start a multiple of it apart

    def span(self, windows: int) -> int:
        return round_up((round_up(windows, self._fewest) - 1) * self.stride + self.kernel, self.period)

    def windows(self, span: int) -> int:
        return ((span - self.kernel) // self.stride + 1) // self._fewest * self._fewest

    def step(self, span: int) -> int:
        """From one tile to the next."""
        return self.windows(span) * self.stride

    def tiles(self, span: int, stored: bool) -> int:
        """An output that is stored may end in cells that no window reads."""
        tiles = ceil_div(self.pooled, self.windows(span))
        return larger(tiles, ceil_div(self.outputs, self.step(span))) if stored else tiles

    @property
    def _fewest(self) -> int:
        return self.period // gcd(self.period, self.stride)


@dataclass(frozen=True)
class Staging:
    task: Task[Conv]
    strip: int  # the columns over which one strip of pixels is spread

    @cached_property
    def pool(self) -> Task[Any] | None:
        return next(iter(producer_of(self.task).later), None)

    @cached_property
    def axes(self) -> tuple[PoolAxis, ...]:
        """z, y and x. With no pool, each cell is a window."""
        outputs = in_3d(self.task.output.sizes)
        if not self.pool:
            return tuple(map(PoolAxis, outputs, outputs))
        window, pooled = self.pool.op.window, in_3d(self.pool.output.sizes)
        kernel, stride, before = in_3d(window.kernel), in_3d(window.stride), in_3d(window.before, 0)
        periods = (1, 1, 1)
        if self.task.stored and kernel != stride:
            # A halo must equal what its own tile stores, to the last bit. So it takes the same row of an mma.
            periods = (1, 2, self.strip) if window.rank > 1 else (1, 1, 2 * self.strip)
        return tuple(map(PoolAxis, outputs, pooled, kernel, stride, before, periods))

    def bytes(self, rows: int, columns: int, channels: int) -> int:
        return rows * columns * channels * self.task.dtype.bytes if self.task.later else 0

    @property
    def objection(self) -> str | None:
        task = self.task
        if not task.later:
            return None
        saturates = task.output.dtype.saturates and not task.in_eight_bits
        if saturates or task.output.dtype.bytes != task.dtype.bytes:
            return "its results wait in shared memory in the operands' type"
        if task.op.out_channels % 2:
            return "its results wait in shared memory in pairs of channels"
        return self._pool_objection(self.pool) if self.pool else cannot_summarise(task)

    def _pool_objection(self, pool: Task[Any]) -> str | None:
        task = self.task
        if not isinstance(pool.op, Pool):
            return OtherKind("the mean is not over all the pixels")
        if task.later != (pool,) or not task.is_chain or pool.input.shape != task.output.shape:
            return OtherKind("the pool is not of its output")
        window, (depth, *axes) = pool.op.window, self.axes
        if window.reach != window.kernel or window.taps > MOST_POOL_TAPS or open_extents(window):
            return "the pool's window is dilated, large, or not of a fixed size"
        if (depth.kernel, depth.stride) != (1, 1) or (window.rank == 3 and any(window.padding[0])):
            return "a tile is one plane, and the pool spans several"
        if task.stored and any(axis.before > axis.kernel - axis.stride for axis in axes):
            return "the pool's windows leave out results that are stored"
        return None
