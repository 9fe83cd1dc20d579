"""Cumulative sums, in one pass over memory."""

from collections.abc import Sequence
from math import prod

from convgen.ir.open_extents import typical
from convgen.ir.reductions import Cumsum
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.axes import arranged, outermost_first
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.sizes import WARP, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.ops.summaries import is_exact

THREADS = 256
MOST_WIDTH = 8
# Across lines that are longer and fewer than this, too few threads would each wait through too many loads.
LONG_LINE, FEW_LINES = 256, 4096


class Scan(FixedFamily[Cumsum]):
    name = "scan"
    ops = (Cumsum,)
    purpose = "a team of threads carries a sum along each line"

    def plan(self, task: Task[Cumsum], schedule: Schedule) -> Sequence[Plan]:
        (axis,), seen = task.op.axes, task.with_channel_axis(1)
        source, length = seen.input, task.input.shape[axis]
        lines = prod(source.shape[1:axis] + source.shape[axis + 1 :])
        is_lonely = typical(length) > LONG_LINE and typical(task.batch * lines) < FEW_LINES
        inner = axis if is_lonely or length == 1 == lines else source.innermost_axis
        others = outermost_first(source, set(range(1, len(source.shape))) - {axis})
        seen = arranged(seen, inner, [*others, axis])
        width, across = min(seen.input.width, MOST_WIDTH), inner != axis
        team = 1 if across else min(power_of_two_above(typical(length) // width), THREADS)
        teams = lines // width if across else lines  # in one sample
        threads = team if team > WARP else THREADS
        return [
            Plan(
                "ops/scan",
                task,
                reads={"input": task.input, **task.operands},
                writes={"output": task.output},
                grid=(task.samples * teams).tiles(threads // team),
                threads=threads,
                values={
                    "seen": seen,
                    "exact": is_exact(task),
                    "across": across,
                    "length": length,
                    "width": width,
                    "team": team,
                    "teams": teams,
                    "turns": length if across else ceil_div(length, team * width),
                },
            )
        ]
