"""A depthwise weight's gradient in 1D, where each channel's cells lie together. A block takes one channel."""

from collections.abc import Sequence
from dataclasses import dataclass

from convgen.ir.gradients import ConvWeightGrad
from convgen.ir.shapes import ceil_div, common_factor, is_open
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.family import NOT_DEPTHWISE, FixedFamily, OtherKind, Plan, Schedule
from convgen.kernels.core.sizes import LINE, WARP
from convgen.kernels.core.tensor import Tensor
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.gradients.parts import OUTPUTS_INNERMOST, Parts, filling_splits
from convgen.kernels.gradients.problem import GradientTask, Problem

THREADS = 128
MOST_TAPS = 32  # of one block
RUNS_AT_ONCE = 4  # of one thread


@dataclass(frozen=True)
class Runs(Problem):
    """A thread takes a *run* of dy at a time, with one load, and the cells under it in aligned pieces."""

    @property
    def run(self) -> int:
        return _along(self.dy)

    @property
    def x_piece(self) -> int:
        (before,), (stride,) = self.window.before, self.window.stride
        if is_open(before) or self.task.op.padding_mode != "zeros":
            return 1
        return common_factor(_along(self.x), self.run * stride)

    @property
    def taps(self) -> int:
        """Of one block."""
        return min(self.window.taps, MOST_TAPS)

    @property
    def shared_taps(self) -> int:
        """That meet one stretch of cells."""
        return self.taps if self.window.dilation == (1,) else 1

    @property
    def tiles(self) -> dict[str, int]:
        return {"tap_tile": ceil_div(self.window.taps, self.taps), "channel": self.groups}

    @property
    def together(self) -> int:
        return self.blocks_per_sm(THREADS // WARP, 0, 48 + 3 * self.taps)

    @property
    def parts(self) -> Parts:
        most = self.rows // (_along(self.task.typical.inputs[1]) * THREADS * RUNS_AT_ONCE)
        splits = filling_splits(self.task, self.tiles, self.together, most)
        return Parts(self.task, self.tiles, splits, OUTPUTS_INNERMOST)


class Depthwise1dWeightGrad(FixedFamily[ConvWeightGrad]):
    name = "wgrad_depthwise_1d"
    ops = (ConvWeightGrad,)
    purpose = "walks along each channel, as it lies"

    def declines(self, task: GradientTask) -> str | None:
        if not Problem(task).is_depthwise:
            return NOT_DEPTHWISE
        if any(tensor.strides[2:] != (1,) for tensor in task.inputs):
            return OtherKind("it is not 1D and channels-first")
        return None

    def plan(self, task: GradientTask, schedule: Schedule) -> Sequence[Plan]:
        runs = Runs(task)
        return runs.parts.plans("gradients/wgrad_depthwise_1d", runs.reads, THREADS, problem=runs)

    def work(self, task: GradientTask, schedule: Schedule) -> Sequence[Work]:
        runs = Runs(task)
        parts, products = runs.parts, runs.run * runs.taps
        passes = runs.rows / runs.run / parts.splits / WARP
        cells = runs.taps // runs.shared_taps * (runs.run + runs.shared_taps - 1)
        loop = Usage(
            float32_flops=passes * 2 * WARP * products,
            instructions=passes * (10 + products + cells * (1 + 3 / runs.x_piece)),
            shared_bytes=passes * cells * LINE,
            l2_bytes=sum(map(bytes_of, task.inputs)) * runs.tiles["tap_tile"] / parts.blocks,
            round_trips=passes * WARP / THREADS / RUNS_AT_ONCE,
        )
        return parts.work(THREADS // WARP, runs.together, loop)


def _along(tensor: Tensor) -> int:
    """The most cells of a channel that one aligned load can take."""
    return common_factor(tensor.dtype.lanes, tensor.offset, *tensor.sizes, *tensor.strides[:2])
