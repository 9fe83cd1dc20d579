"""The bias's gradient: one pass over memory, in either layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from convgen.ir.gradients import ConvBiasGrad
from convgen.ir.shapes import ceil_div, common_factor, strides_of
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.sizes import WARP, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.work import START_INSTRUCTIONS, memory_bytes
from convgen.kernels.gradients.parts import LOADS_AT_ONCE, Parts, filling_splits

THREADS = 256


@dataclass(frozen=True)
class Columns:
    """A block's threads are `lanes` across the channels, and the rest down the rows."""

    task: Task[ConvBiasGrad]

    @property
    def width(self) -> int:
        """The channels of one load."""
        return self.task.input.width

    @property
    def run(self) -> int:
        """The rows of one load, where a channel's pixels lie together."""
        dy = self.task.input
        if not dy.sizes or dy.strides[2:] != strides_of(dy.sizes, tuple(range(len(dy.sizes)))):
            return 1
        return common_factor(dy.dtype.lanes, dy.pixels, dy.offset, *dy.strides[:2])

    @property
    def lanes(self) -> int:
        dy = self.task.input
        return min(power_of_two_above(dy.channels // self.width), WARP) if dy.innermost_axis == 1 else 1

    @property
    def tiles(self) -> dict[str, int]:
        return {"tile": ceil_div(self.task.input.channels, self.lanes * self.width)}

    @property
    def loads(self) -> int:
        """Of a thread, if the sum were not split."""
        return ceil_div(self.task.batch * self.task.typical.input.pixels * self.lanes, self.run * THREADS)

    @property
    def parts(self) -> Parts:
        splits = filling_splits(self.task, self.tiles, 4, self.loads // LOADS_AT_ONCE)
        return Parts(self.task, self.tiles, splits)


class BiasGrad(FixedFamily[ConvBiasGrad]):
    name = "bias_grad"
    ops = (ConvBiasGrad,)
    purpose = "sums each channel over the batch"

    def plan(self, task: Task[ConvBiasGrad], schedule: Schedule) -> Sequence[Plan]:
        columns = Columns(task)
        return columns.parts.plans("gradients/bias_grad", {"dy": task.input}, THREADS, columns=columns)

    def work(self, task: Task[ConvBiasGrad], schedule: Schedule) -> Sequence[Work]:
        columns, warps = Columns(task), THREADS // WARP
        parts = columns.parts
        loads = columns.loads / parts.splits
        usage = Usage(
            instructions=warps * (START_INSTRUCTIONS + loads * (6 + 2 * columns.width * columns.run)),
            l2_bytes=memory_bytes(task) / parts.blocks,
            round_trips=1 + loads / LOADS_AT_ONCE,
        )
        return parts.work(warps, occupancy(task.target, THREADS, 0, 64), usage)
