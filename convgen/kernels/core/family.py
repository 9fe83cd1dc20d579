"""The questions that a kernel family answers, and the plan that is its last answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from convgen.ir.op import Op
from convgen.ir.size import Size
from convgen.kernels.core.cost import Work
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.kernels.core.tile_grid import TileGrid
from convgen.kernels.core.work import streaming
from convgen.program.records import Packed, TensorMap

Memory = Tensor | Packed | Scratch
Parameter = Memory | Size | TensorMap[Memory]


@dataclass(frozen=True)
class Schedule:
    """How a task is divided. A family adds its own fields, all ints, so that a tuning file can hold them.

    A field that is added later needs a default that keeps the earlier kernel, which stored entries then get.
    """

    def __str__(self) -> str:
        return schedule_text(vars(self))


def schedule_text(fields: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in fields.items())


@dataclass(frozen=True)
class Plan:
    """One kernel and its launch.

    The template extends kernel.cu.j2, and sees `task`, `plan`, `target` and everything in `values`.
    The kernel's parameters are `reads`, `writes`, the open sizes that its text names, and `int batch`.
    """

    template: str  # under templates/kernels/, without ".cu.j2"
    task: Task[Any]
    reads: Mapping[str, Parameter]  # add **task.operands if the kernel applies the epilogue
    writes: Mapping[str, Parameter]
    grid: TileGrid | Size  # a plain count, where threads find their own work
    threads: int
    shared_bytes: int = 0  # dynamic
    blocks_per_sm: int = 1  # the second launch bound
    values: Mapping[str, object] = field(default_factory=dict)

    @property
    def blocks(self) -> Size:
        return self.grid.blocks if isinstance(self.grid, TileGrid) else self.grid

    @property
    def strides(self) -> list[tuple[str, dict[str, int]]]:
        """For each tensor among its parameters: its offsets' type, and the constants that they may name."""
        tensors = (each for each in (*self.reads.values(), *self.writes.values()) if isinstance(each, Tensor))
        return [
            (t.offset_type, {name: value for value, name in t.stride_names + t.count_names}) for t in tensors
        ]


class OtherKind(str):
    """An objection that goes without saying, as that a dense layer is not depthwise. `explain` omits it."""


NOT_DEPTHWISE = OtherKind("it is not depthwise (groups = in_channels = out_channels)")


OpT = TypeVar("OpT", bound=Op)
ScheduleT = TypeVar("ScheduleT", bound=Schedule)


class Family(ABC, Generic[OpT, ScheduleT]):
    name: ClassVar[str]  # what `algorithm` says in a spec
    ops: ClassVar[tuple[type[Op], ...]]
    purpose: ClassVar[str]  # why it is chosen, for `explain`
    only_by_name: ClassVar[bool] = False  # `auto` leaves it out
    stands_in: ClassVar[bool] = False  # it is chosen only where no other family bids
    eight_bits: ClassVar[bool] = False  # it also meets tasks that are `in_eight_bits`
    takes_large: ClassVar[bool] = False  # its kernels keep each offset in its tensor's `offset_type`
    # The fused tasks that it may take: a regular expression over `Task.kinds`. `declines` has the last word.
    fuses: ClassVar[str] = ""

    def objection(self, task: Task[OpT]) -> str | None:
        """What `declines` says, or else what holds for every family."""
        is_too_large = task.is_large and not self.takes_large
        return self.declines(task) or ("it takes at most 2^30 elements in a sample" if is_too_large else None)

    def declines(self, task: Task[OpT]) -> str | None:
        """Why it cannot take the task, or None if it can."""
        return None

    @abstractmethod
    def schedules(self, task: Task[OpT]) -> Sequence[ScheduleT]:
        """Every schedule that is right for the task and fits the target. The cost model ranks them."""

    @abstractmethod
    def plan(self, task: Task[OpT], schedule: ScheduleT) -> Sequence[Plan]:
        """The kernels to launch, in order."""

    def work(self, task: Task[OpT], schedule: ScheduleT) -> Sequence[Work]:
        """What each of them asks of the machine. The task is in plain ints, at its typical sizes.

        The default suits kernels that pass over memory once.
        """
        return [streaming(plan) for plan in self.plan(task, schedule)]


class FixedFamily(Family[OpT, Schedule]):
    """A family with nothing to tune."""

    def schedules(self, task: Task[OpT]) -> Sequence[Schedule]:
        return [Schedule()]
