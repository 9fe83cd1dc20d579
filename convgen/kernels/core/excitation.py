"""One launch that finishes a global mean, and takes it through small products, as in squeeze-and-excite."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from convgen.ir.conv import Conv
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, round_up
from convgen.ir.window import Window
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import OtherKind, Parameter, Plan
from convgen.kernels.core.sizes import WARP, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.traffic import tensor_bytes
from convgen.kernels.core.work import START_INSTRUCTIONS, instructions_of
from convgen.program.records import Packed

# Follows a mean in a family's `fuses`.
PRODUCTS = "( conv){0,2}"

MOST_CHANNELS = 4096  # of a product's input, which lies in shared memory
MOST_THREADS = 1024
LOADS = 8  # that a thread has in flight


def cannot_excite(task: Task[Any]) -> str | None:
    """For a task that starts with the mean."""
    for stage in task.later:
        op = stage.op
        is_plain = isinstance(op, Conv) and op.groups == 1 and op.window == Window.pointwise(op.window.rank)
        if not is_plain or stage.input.pixels != 1 or stage.prologue or op.algorithm != "auto":
            return OtherKind("no plain product follows the mean")
        if stage.input.channels > MOST_CHANNELS:
            return f"a product has over {MOST_CHANNELS} input channels"
    return None


class Step(NamedTuple):
    """A stage, as one block computes it. A team of adjacent lanes has each of its outputs."""

    stage: Task[Any]
    outputs: int  # with the zeros that fill up the next stage's last load
    loads: int  # for one output
    team: int


@dataclass(frozen=True)
class Excitation:
    """A block has one sample. It computes all of each stage but the last, and a slice of that."""

    task: Task[Any]  # the mean, with the products as its later stages
    partials: Scratch
    parts: int  # sums of each channel of a sample
    parts_are_adjacent: bool = False  # or else channels are
    strip: int = 0  # as in Statistics
    phases: int = 1

    @cached_property
    def slice(self) -> int:
        """So narrow that the blocks fill the GPU."""
        channels, task = self.task.later[-1].output.channels, self.task
        return min(round_up(ceil_div(channels, max(task.target.sm_count // task.batch, 1)), 8), channels)

    @cached_property
    def threads(self) -> int:
        wanted = max(outputs * ceil_div(loads, LOADS // 2) for outputs, loads in self._shapes)
        return min(max(power_of_two_above(wanted), 2 * WARP), MOST_THREADS)

    @cached_property
    def steps(self) -> list[Step]:
        def team(outputs: int, loads: int) -> int:
            spare = max(self.threads // power_of_two_above(outputs), ceil_div(loads, 4 * LOADS))
            return min(power_of_two_above(spare), power_of_two_above(loads), WARP)

        pairs = zip(self.task.stages, self._shapes, strict=True)
        return [Step(stage, *shape, team(*shape)) for stage, shape in pairs]

    @property
    def plan(self) -> Plan:
        task = self.task
        reads: dict[str, Parameter] = {"partials": self.partials, **task.operands}
        for stage in task.later:
            matrix = stage.op.weight.reshape(stage.output.channels, -1).pad_to_multiple(1, stage.dtype.lanes)
            reads |= {f"{stage.prefix}weights": Packed(matrix, stage.dtype), **stage.operands}
        return Plan(
            "ops/statistics/excite",
            task,
            reads=reads,
            writes=task.writes,
            grid=TileGrid(slice=ceil_div(task.later[-1].output.channels, self.slice), sample=task.samples),
            threads=self.threads,
            values={"excitation": self},
        )

    @property
    def work(self) -> Work:
        plan, warps = self.plan, self.threads // WARP
        stretches = [Usage(instructions=warps * START_INSTRUCTIONS)]
        for index, (stage, outputs, loads, team) in enumerate(self.steps):
            laps, turns = ceil_div(outputs * team, self.threads), ceil_div(loads, team)
            load_bytes, instructions = (16, 3 * stage.dtype.lanes + 3) if index else (4, 3)
            each = turns * instructions + 2 * team.bit_length() + instructions_of(stage.epilogue) + 15
            usage = Usage(
                instructions=laps * warps * each,
                shared_bytes=2 * outputs * loads * load_bytes,
                l2_bytes=outputs * (loads * load_bytes + 4 * len(stage.operands)),
                round_trips=laps * ceil_div(turns, LOADS),
            )
            stretches.append(usage)
        together = occupancy(self.task.target, self.threads, 0, 64)
        blocks = plan.blocks(batch=self.task.batch)
        return Work(blocks, warps, together, tensor_bytes(plan), tuple(stretches), last_trips=1)

    @cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        """Each step's outputs and loads."""
        products = self.task.later
        inputs = [round_up(stage.input.channels, stage.dtype.lanes) for stage in products]
        loads = [channels // stage.dtype.lanes for channels, stage in zip(inputs, products, strict=True)]
        return list(zip([*inputs, self.slice], [typical(self.parts), *loads], strict=True))
