"""Two 1x1 or linear layers in one kernel. The first one's sums become the second one's operands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import inf

from convgen.ir.conv import Conv
from convgen.ir.shapes import ceil_div, round_up
from convgen.ir.weight import Weight
from convgen.kernels.core import fragments
from convgen.kernels.core.cost import IDLE, Usage, Work
from convgen.kernels.core.family import Family, OtherKind, Plan, Schedule
from convgen.kernels.core.fragments import SIDE, as_fragments, by_chunk_of_outputs, multiplying
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.task import Load, Task
from convgen.kernels.core.tile_grid import PersistentGrid
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import finishing, instructions_of, memory_bytes, ring_trips
from convgen.kernels.core.zero_points import ZeroPoints, cannot_multiply
from convgen.program.records import Packed

RUN = 8  # the adjacent channels that one lane holds
GROUP = 4 * RUN  # and the four lanes of a row
OTHER_REGISTERS = 32
MOST_RESCALING = 72  # registers that ptxas fills ahead of their use
STEP_INSTRUCTIONS = 20  # of a warp, for its addresses and its barrier
STEP_ROUND_TRIPS = 0.1  # the two products and the epilogue between them each wait for the one before


@dataclass(frozen=True)
class PairSchedule(Schedule):
    warps: int
    rows: int  # of one warp
    chunk: int  # hidden channels at a time
    stages: int  # chunks of weights on chip. If that is all of them, they stay.


@dataclass(frozen=True)
class PairTile:
    task: Task[Conv]
    schedule: PairSchedule

    @property
    def second(self) -> Task[Conv]:
        return self.task.later[0]

    @property
    def rows(self) -> int:
        return self.schedule.warps * self.schedule.rows

    @cached_property
    def inputs(self) -> int:
        return round_up(self.task.op.in_channels, GROUP)

    @cached_property
    def outputs(self) -> int:
        return round_up(self.second.op.out_channels, GROUP)

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.task.op.out_channels, self.schedule.chunk)

    @property
    def is_resident(self) -> bool:
        return self.schedule.stages >= self.chunks

    @property
    def reads_words(self) -> bool:
        """Whether it takes its input as it lies. The compiler sees that of 16-bit floats for itself."""
        return self.task.in_eight_bits and not self.task.prologue and self.task.input.alignment >= RUN

    @cached_property
    def ahead(self) -> list[Load]:
        """The first epilogue's operands that are fetched a chunk early. As bytes, they take few registers."""
        loads = (load for load in self.task.loads if self.task.in_eight_bits and not load.per_channel)
        return [load for load in loads if load.tensor.dtype.bytes == 1 and load.tensor.alignment >= RUN]

    @property
    def slab_bytes(self) -> int:
        """Both layers' weights for one chunk."""
        return self.task.dtype.bytes * self.schedule.chunk * (self.inputs + self.outputs)

    @property
    def shared_bytes(self) -> int:
        return self.schedule.stages * self.slab_bytes

    @property
    def registers(self) -> int:
        """Somewhat more than ptxas needs, so that the launch bounds never force a spill."""
        chunk, tall = self.schedule.chunk, self.schedule.rows // SIDE
        held = sum(
            chunk // 4 * (1 if load.per_channel else 2 * tall) if any(load.tensor.strides) else 1
            for load in self.task.loads
            if load not in self.ahead
        )
        held += len(self.ahead) * tall * chunk // 4
        held += chunk // 4 * bool(self.task.op.input_zero_point)
        inputs = self.inputs * self.task.dtype.bytes // 8
        looping = tall * (inputs + chunk // 2) + held
        # In eight bits the last epilogue has a scale, a bias and a correction for each channel.
        ending = min(3 * self.outputs // 4, MOST_RESCALING) * self.task.in_eight_bits
        return round_up(tall * self.outputs // 2 + max(looping, ending) + OTHER_REGISTERS, 8)

    @cached_property
    def blocks_per_sm(self) -> int:
        return fragments.blocks_per_sm(
            self.task.target, self.schedule.warps, self.shared_bytes, self.registers
        )

    def slabs(self) -> Packed:
        hidden = self.chunks * self.schedule.chunk
        first = as_fragments(self.task.op, hidden, self.inputs, RUN, RUN)
        second = as_fragments(self.second.op, self.outputs, hidden, RUN, RUN)
        parts = [by_chunk_of_outputs(first, self.chunks), second.reshape(self.chunks, -1)]
        return Packed(Weight.concatenate(parts, 1), self.task.weight_dtype)


class PointwisePair(Family[Conv, PairSchedule]):
    name = "pointwise_pair"
    ops = (Conv,)
    fuses = "(elementwise )?conv conv"
    purpose = "one product hands its result to the next in registers"
    eight_bits = True

    def declines(self, task: Task[Conv]) -> str | None:
        if not task.later or not all(fragments.is_pointwise(stage.op) for stage in task.stages):
            return OtherKind("it takes two 1x1 or linear layers in a row")
        if objection := fragments.cannot_chain(task):
            return objection
        if objection := cannot_multiply(task) or cannot_multiply(task.later[0]):
            return objection
        if any(count % RUN for stage in task.stages for count in stage.op.weight.shape[:2]):
            return f"its channels come in {RUN}s"
        return None if any(_tiles(task)) else "a warp's inputs and sums do not fit its registers"

    def schedules(self, task: Task[Conv]) -> Sequence[PairSchedule]:
        return [tile.schedule for tile in _tiles(task)]

    def work(self, task: Task[Conv], schedule: PairSchedule) -> Sequence[Work]:
        return [_work(PairTile(task, schedule))]

    def plan(self, task: Task[Conv], schedule: PairSchedule) -> Sequence[Plan]:
        tile, (first, second) = PairTile(task, schedule), map(ZeroPoints, task.stages)
        return [
            Plan(
                "gemm/pointwise_pair",
                task,
                reads={
                    **task.reads,
                    "weights": tile.slabs(),
                    **tile.second.operands,
                    **first.reads,
                    **second.reads,
                },
                writes=task.writes,
                grid=PersistentGrid(tile.blocks_per_sm, tile=task.rows.tiles(tile.rows)),
                threads=schedule.warps * WARP,
                shared_bytes=tile.shared_bytes,
                blocks_per_sm=tile.blocks_per_sm,
                values={
                    "tile": tile,
                    "schedule": schedule,
                    "second": tile.second,
                    "zero_points": (first, second),
                },
            )
        ]


def _tiles(task: Task[Conv]) -> Iterator[PairTile]:
    hidden = task.op.out_channels
    for warps, rows, chunk in product((4, 8, 12, 16), (32, 16), (64, 32)):
        if chunk == GROUP or round_up(hidden, GROUP) % chunk == 0:
            chunks = ceil_div(hidden, chunk)
            for stages in sorted({min(stages, chunks) for stages in (2, 4, chunks)}):
                if (tile := PairTile(task, PairSchedule(warps, rows, chunk, stages))).blocks_per_sm:
                    yield tile


def _work(tile: PairTile) -> Work:
    task, schedule, steps = tile.task, tile.schedule, tile.chunks
    tiles, hidden = ceil_div(task.batch * task.output.pixels, tile.rows), steps * schedule.chunk

    run_bytes = GROUP * task.dtype.bytes
    read = (task.input, *(task.prologue.operands.values() if task.prologue else ()))
    by_row = (
        sum(bytes_of(tensor) for tensor in read if any(tensor.strides[2:]) or tensor is task.input) / tiles
    )
    by_channel = sum(t.channels * t.dtype.bytes for t in read[1:] if not any(t.strides[2:]))
    preparing = instructions_of(task.prologue.expr) if task.prologue else 0
    start = Usage(
        instructions=tile.rows * tile.inputs * (0.25 if tile.reads_words else 2 + preparing) / WARP,
        shared_bytes=by_row * LINE / run_bytes,
        l2_bytes=by_row + by_channel,
        round_trips=1,
    )

    tall, turns = schedule.rows // SIDE, steps * schedule.warps
    products = multiplying(
        turns * schedule.chunk * task.dtype.bytes / 32,
        tall,
        (tile.inputs + tile.outputs) // SIDE,
        loads_rows=False,
    )
    between = finishing(task, tiles, tile.rows, hidden, GROUP)
    if not task.stored:
        unwritten = bytes_of(task.output) / tiles
        between = between._replace(
            instructions=between.instructions - 2 * tile.rows * hidden / WARP,
            shared_bytes=between.shared_bytes - unwritten * LINE / run_bytes,
            l2_bytes=between.l2_bytes - unwritten,
        )
    # An operand that differs from row to row comes from memory, while the first product runs.
    trips = (
        1 if any(not load.per_channel and load not in tile.ahead for load in task.loads) else STEP_ROUND_TRIPS
    )
    waits = Usage(instructions=turns * STEP_INSTRUCTIONS, round_trips=steps * trips)

    size = steps * tile.slab_bytes
    weights = Usage(instructions=3 * size / (16 * WARP), shared_bytes=size, l2_bytes=size)
    if tile.is_resident:
        blocks = min(tile.blocks_per_sm, ceil_div(tiles, task.target.sm_count))
        setup, ring = Usage(round_trips=1).beside(*[weights] * blocks), IDLE
    else:
        setup, ring = IDLE, weights._replace(round_trips=ring_trips(steps, schedule.stages, tile.slab_bytes))

    ending = finishing(tile.second, tiles, tile.rows, tile.outputs, GROUP)
    ending = ending._replace(round_trips=any(not load.per_channel for load in tile.second.loads))
    stretches = (
        start,
        products.beside(between, ring, Usage(round_trips=steps * bool(tile.ahead))),
        waits,
        ending,
    )
    run = inf if task.input.channel_stride == 1 else task.input.dtype.bytes
    return Work(
        tiles, schedule.warps, tile.blocks_per_sm, memory_bytes(task), stretches, setup, run_bytes=run
    )
