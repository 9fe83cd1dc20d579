"""1D depthwise layers, in whichever layout the input has. No shared memory: a thread holds its window."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from convgen.ir.conv import Conv
from convgen.ir.shapes import ceil_div, is_open, round_up
from convgen.kernels.core.cost import Usage, Work, occupancy
from convgen.kernels.core.family import NOT_DEPTHWISE, Family, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import WARP, power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.traffic import cells_under
from convgen.kernels.core.work import START_INSTRUCTIONS, finishing, memory_bytes
from convgen.kernels.core.zero_points import depthwise_filters, filter_dtype, zero_points_of
from convgen.program.records import Packed

THREADS = 128
MOST_TAPS = 64
LONGEST_STRIDE = 8
MOST_REGISTERS = 168  # for a thread's inputs and weights
OTHER_REGISTERS = 24


@dataclass(frozen=True)
class LineSchedule(Schedule):
    width: int  # of one access: channels where those are adjacent, and otherwise positions
    repeats: int  # how many such pieces of the output one thread makes


class Depthwise1d(Family[Conv, LineSchedule]):
    name = "depthwise_1d"
    ops = (Conv,)
    purpose = "a short 1D depthwise filter reads its input once, in the layout that it has"
    eight_bits = True

    def declines(self, task: Task[Conv]) -> str | None:
        window = task.op.window
        if not task.op.depthwise:
            return NOT_DEPTHWISE
        if window.rank != 1:
            return OtherKind("it is not 1D")
        if window.taps > MOST_TAPS:
            return f"its filter has more than {MOST_TAPS} taps"
        if window.stride[0] > LONGEST_STRIDE:
            return f"its stride is above {LONGEST_STRIDE}"
        return None

    def schedules(self, task: Task[Conv]) -> Sequence[LineSchedule]:
        along = _along_positions(task)
        widest = task.with_channel_axis(2).output.width if along else task.input.width
        repeats = (4, 2, 1) if along else (16, 8, 4, 2, 1)
        schedules = [LineSchedule(w, r) for w in (8, 4, 2, 1) if w <= widest for r in repeats]
        return [schedule for schedule in schedules if _registers(task, schedule) <= MOST_REGISTERS]

    def work(self, task: Task[Conv], schedule: LineSchedule) -> Sequence[Work]:
        window, cells = task.op.window, schedule.width * schedule.repeats
        tiles = ceil_div(task.batch * task.output.channels * task.output.pixels, THREADS * cells)
        if _along_positions(task):
            windows = Windows.of(task, schedule.width)
            loads = schedule.repeats * (windows.count * windows.pieces + 1)
            positions = min(THREADS * cells, task.output.pixels)
        else:
            loads = (schedule.repeats - 1) * window.stride[0] + 2 * window.taps
            lanes = _lanes(task.input.channels // schedule.width)
            positions = min(ceil_div(THREADS, lanes) * schedule.repeats, task.output.pixels)
        channels, warps = THREADS * cells // positions, THREADS // WARP
        read = cells_under(window, task.input.sizes, task.output.sizes, (positions * window.dilation[0],))
        usage = Usage(
            float32_flops=2 * THREADS * cells * window.taps,
            instructions=warps * (cells * window.taps + loads * (3 + schedule.width) + START_INSTRUCTIONS),
            shared_bytes=THREADS * (loads + schedule.repeats) * max(schedule.width * task.dtype.bytes, 4),
            l2_bytes=task.batch * task.input.channels * read / tiles * task.dtype.bytes
            + min(channels, task.input.channels) * window.taps * filter_dtype(task).bytes,
        )
        stretches = (usage.beside(finishing(task, tiles, positions, channels)), Usage(round_trips=2))
        together = occupancy(task.target, THREADS, 0, _registers(task, schedule) + OTHER_REGISTERS)
        return [Work(tiles, warps, together, memory_bytes(task), stretches)]

    def plan(self, task: Task[Conv], schedule: LineSchedule) -> Sequence[Plan]:
        return [(_plan_along if _along_positions(task) else _plan_across)(task, schedule)]


def _along_positions(task: Task[Conv]) -> bool:
    return task.input.innermost_axis == 2


def _registers(task: Task[Conv], schedule: LineSchedule) -> int:
    return (_registers_along if _along_positions(task) else _registers_across)(task, schedule)


def _words(task: Task[Conv], elements: int) -> int:
    return ceil_div(elements * task.dtype.bytes, 4)


# Channels-last: lanes run across the channels, and a thread makes `repeats` successive positions.


def _registers_across(task: Task[Conv], schedule: LineSchedule) -> int:
    window = task.op.window
    span = (schedule.repeats - 1) * window.stride[0] + window.taps
    return span * _words(task, schedule.width) + window.taps * schedule.width


def _lanes(pieces: int) -> int:
    """A warp's worth, so that a block is long in positions and reads few of them twice."""
    return gcd(pieces, WARP) if pieces % 8 == 0 else pieces


def _plan_across(task: Task[Conv], schedule: LineSchedule) -> Plan:
    op, pieces = task.op, task.input.channels // schedule.width
    lanes = _lanes(pieces)
    dilation = op.window.dilation[0]
    runs = ceil_div(task.output.pixels, schedule.repeats * dilation) * dilation
    filters, dtype = depthwise_filters(task)
    weights = Packed(filters.transpose(1, 0), dtype)
    return Plan(
        "conv/depthwise_1d_last",
        task,
        reads={"input": task.input, "weights": weights, **zero_points_of(task, "input"), **task.operands},
        writes={"output": task.output},
        grid=(task.samples * (runs * pieces)).tiles(THREADS),
        threads=THREADS,
        values={"schedule": schedule, "lanes": lanes, "runs": runs},
    )


# Channels-first: lanes run along the positions, and a thread makes `repeats` runs of `width` of them.


@dataclass(frozen=True)
class Windows:
    """The aligned pieces of input that one run reads: one window for all taps, or one for each."""

    piece: int
    count: int
    pieces: int  # in each window

    @classmethod
    def of(cls, task: Task[Conv], run: int) -> "Windows":
        window = task.op.window
        (stride,), (dilation,), (before,) = window.stride, window.dilation, window.before
        aligned = task.with_channel_axis(2).input.width if task.op.padding_mode == "zeros" else 1
        if is_open(before):
            aligned, before = 1, 0
        piece, cells = gcd(aligned, run * stride), (run - 1) * stride + 1
        if dilation <= cells:
            return cls(piece, 1, ceil_div(-before % piece + cells + window.reach[0] - 1, piece))
        slack = max((tap * dilation - before) % piece for tap in range(window.taps))
        return cls(piece, window.taps, ceil_div(slack + cells, piece))


def _registers_along(task: Task[Conv], schedule: LineSchedule) -> int:
    windows = Windows.of(task, schedule.width)
    inputs = windows.count * windows.pieces * _words(task, windows.piece)
    return schedule.repeats * (inputs + task.op.window.taps)


def _plan_along(task: Task[Conv], schedule: LineSchedule) -> Plan:
    op, seen = task.op, task.with_channel_axis(2)
    filters, dtype = depthwise_filters(task)
    at_once = min(power_of_two_above(op.window.taps), dtype.lanes)
    weights = Packed(filters.pad_to_multiple(1, at_once), dtype)
    return Plan(
        "conv/depthwise_1d_first",
        task,
        reads={"input": task.input, "weights": weights, **zero_points_of(task, "input"), **task.operands},
        writes={"output": task.output},
        grid=(seen.rows * (task.output.pixels // schedule.width)).tiles(THREADS * schedule.repeats),
        threads=THREADS,
        values={
            "schedule": schedule,
            "seen": seen,
            "windows": Windows.of(task, schedule.width),
            "padded_taps": round_up(op.window.taps, at_once),
        },
    )
