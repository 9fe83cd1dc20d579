"""The order of the cells along an axis: blocks sort runs of them, and a second kernel merges the runs."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.ir.dtypes import DType
from convgen.ir.indexing import Argsort
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, most, smaller
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.sizes import power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch

THREADS = 256
LONGEST_RUN = 2048


class Sorting(FixedFamily[Argsort]):
    name = "sort"
    ops = (Argsort,)
    purpose = "sorts runs of cells in shared memory, and keeps only the first of each"

    def plan(self, task: Task[Argsort], schedule: Schedule) -> Sequence[Plan]:
        seen = task.with_channel_axis(task.op.axis)
        length, lines = seen.input.channels, seen.input.pixels
        run = min(power_of_two_above(max(typical(length), 2)), LONGEST_RUN)
        runs = 1 if most(length) <= run else ceil_div(length, run)
        kept, slots = smaller(task.op.count, run), max(run, 2 * THREADS)
        is_wide = task.input.dtype in (DType.INT64, DType.UINT32)
        values = {
            "seen": seen,
            "key": "long long" if is_wide else "int",
            "run": run,
            "runs": runs,
            "kept": kept,
            "slots": slots,
        }
        sort = Plan(
            "ops/sorting/sort_runs",
            task,
            reads={"input": task.input},
            writes={"output": task.output},
            grid=(task.samples * lines * runs).tiles(slots // run),
            threads=THREADS,
            values=values,
        )
        if runs == 1:
            return [sort]
        heads = {"heads": Scratch("heads", DType.FLOAT32, lines * runs * kept * (4 if is_wide else 2))}
        grid = (task.samples * lines * runs * kept).tiles(THREADS)
        return [
            replace(sort, writes=heads),
            replace(sort, template="ops/sorting/merge_runs", reads=heads, grid=grid),
        ]
