"""What every kernel that sums over the batch ends with.

Blocks divide the sum into a fixed number of splits, and each stores its *part* in float32. A second launch
adds the parts in order, and applies the epilogue. A batch's later chunks add to the earlier ones' parts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd, inf, prod
from typing import Any

from convgen.ir.dtypes import DType
from convgen.ir.named_sizes import CHUNK_START
from convgen.ir.shapes import Order, Shape, ceil_div, strides_of
from convgen.ir.size import Size
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import Parameter, Plan
from convgen.kernels.core.sizes import WARP, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import START_INSTRUCTIONS, evaluating, memory_bytes

THREADS = 256
LOADS_AT_ONCE = 8  # of one thread
CACHED_BYTES = 2**24  # of the parts, that are taken to be still in L2 for the second launch
MOST_BYTES = 2**27  # of the parts, if there are several
FEWEST_STEPS = 2  # for one split
# The orders in which a part may hold a filter's [output, input, tap].
INPUTS_INNERMOST: Order = (0, 2, 1)
OUTPUTS_INNERMOST: Order = (2, 1, 0)

TileCounts = Mapping[str, int]  # the axes of one split's grid, innermost first


@dataclass(frozen=True)
class Parts:
    task: Task[Any]
    tiles: TileCounts
    splits: int
    order: Order = INPUTS_INNERMOST

    @property
    def shape(self) -> Shape:
        output = self.task.output
        return output.shape[0], output.channels, output.pixels

    @property
    def cells(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        return strides_of(self.shape, self.order)

    @property
    def bytes(self) -> int:
        return self.splits * self.cells * 4

    @property
    def blocks(self) -> int:
        """Of the kernel that fills them."""
        return prod(self.tiles.values()) * self.splits

    def plans(
        self,
        template: str,
        reads: Mapping[str, Parameter],
        threads: int,
        shared_bytes: int = 0,
        blocks_per_sm: int = 1,
        **values: object,
    ) -> list[Plan]:
        """Both launches. The first one's template sees `parts` beside the `values`."""
        task, grid = self.task, TileGrid(**self.tiles, split=self.splits)
        chunk_start = Size.of(0) if task.samples.is_constant else CHUNK_START
        writes: dict[str, Parameter] = {"parts": self._scratch, "chunk_start": chunk_start}
        values["parts"] = self
        filling = Plan(template, task, reads, writes, grid, threads, shared_bytes, blocks_per_sm, values)
        return [filling, self._adding_plan]

    def work(self, warps: int, together: int, loop: Usage, run_bytes: int = 0) -> list[Work]:
        """Of both launches, from one block's main loop."""
        blocks = self.blocks
        ending = Usage(
            instructions=3 * self.bytes / 4 / WARP / blocks, l2_bytes=self.bytes / blocks, round_trips=2
        )
        moved = memory_bytes(self.task) - bytes_of(self.task.output) + self._evicted_bytes
        return [
            Work(blocks, warps, together, moved, (loop, ending), run_bytes=run_bytes or inf),
            self._adding_work,
        ]

    @property
    def _adding_plan(self) -> Plan:
        return Plan(
            "gradients/add_parts",
            self.task,
            reads={"parts": self._scratch, **self.task.operands},
            writes={"output": self.task.output},
            grid=Size.of(self._adding_blocks),
            threads=THREADS,
            values={"parts": self, "order": self._walk, "width": self._width, "shares": self._shares},
        )

    @property
    def _evicted_bytes(self) -> int:
        return max(self.bytes - CACHED_BYTES, 0)

    @property
    def _adding_work(self) -> Work:
        loads, output = ceil_div(self.splits, self._shares), bytes_of(self.task.output)
        usage = Usage(
            instructions=THREADS / WARP * (START_INSTRUCTIONS + loads * (self._width + 1)),
            l2_bytes=(self.bytes + output) / self._adding_blocks,
            round_trips=ceil_div(loads, LOADS_AT_ONCE) / 2,
        ).beside(evaluating(self.task, self.cells / self._adding_blocks, 3))
        return Work(
            self._adding_blocks,
            THREADS // WARP,
            occupancy(self.task.target, THREADS, 0, 48),
            output + self._evicted_bytes,
            (usage,),
        )

    @property
    def _scratch(self) -> Scratch:
        return Scratch("parts", DType.FLOAT32, self.splits * self.cells, carried=True)

    @property
    def _walk(self) -> Order:
        """The order in which threads take cells: that of the parts, or of the output if that is as much."""
        taps_innermost = self.task.output.channel_stride != 1
        return (0, 1, 2) if taps_innermost and self.splits <= 2 else self.order

    @property
    def _width(self) -> int:
        return gcd(4, self.shape[1]) if self._walk == self.order == INPUTS_INNERMOST else 1

    @property
    def _shares(self) -> int:
        """The threads that divide one cell's parts, where a thread for each cell would leave the GPU idle."""
        spare = self.task.target.sm_count * 4 * THREADS * self._width // self.cells
        return power_of_two_above(max(min(spare, self.splits // 4, WARP), 1))

    @property
    def _adding_blocks(self) -> int:
        return ceil_div(self.cells // self._width, THREADS // self._shares)


def useful_splits(task: Task[Any], tiles: TileCounts, blocks_per_sm: int, steps: int) -> list[int]:
    """Those that fill the GPU once. Where that may leave much of it idle, also those for more waves."""
    most = min(steps // FEWEST_STEPS, MOST_BYTES // (4 * prod(task.output.shape)))
    is_coarse = prod(tiles.values()) * 8 > task.target.sm_count * blocks_per_sm
    counts = [1, blocks_per_sm, *(waves * blocks_per_sm for waves in (2, 3, 4) if is_coarse)]
    return sorted({filling_splits(task, tiles, count, most) for count in counts})


def filling_splits(task: Task[Any], tiles: TileCounts, blocks_per_sm: int, most: int) -> int:
    """So many that the GPU holds all the tiles' blocks at once."""
    return max(min(task.target.sm_count * blocks_per_sm // prod(tiles.values()), most), 1)
