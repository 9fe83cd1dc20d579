"""Families and schedules in the order of their estimates. Tasks of one shape are ranked once."""

from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from convgen.ir.expr import Call
from convgen.ir.shapes import is_open
from convgen.ir.weight import Weight
from convgen.kernels.core.cost import estimate_us
from convgen.kernels.core.family import Family, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor
from convgen.program.target import Target

AnyFamily = Family[Any, Any]


class Bid(NamedTuple):
    us: float  # estimated
    family: AnyFamily
    schedule: Schedule


Bids = tuple[tuple[Bid, ...], tuple[tuple[str, str], ...]]


def bid_of(task: Task[Any], family: AnyFamily, schedule: Schedule) -> Bid:
    return Bid(estimate_us(task.target, family.work(task.typical, schedule)), family, schedule)


def ranked(task: Task[Any], family: AnyFamily) -> list[Bid]:
    """Each of a family's schedules, best first."""
    return sorted((bid_of(task, family, each) for each in family.schedules(task)), key=lambda bid: bid.us)


def bids_for(task: Task[Any], families: tuple[AnyFamily, ...]) -> Bids:
    """The best bid of each family that takes the task, best first; and each other's name and objection."""
    outline = _outline((task, task.typical) if task.open_sizes else task, {})
    return _bids_for(_Alike(outline, task), families)


@dataclass(frozen=True)
class _Alike:
    outline: object
    task: Task[Any] = field(compare=False)


@lru_cache(512)
def _bids_for(alike: _Alike, families: tuple[AnyFamily, ...]) -> Bids:
    objections = {family: family.objection(alike.task) for family in families}
    bids = [ranked(alike.task, family)[0] for family in families if not objections[family]]
    declined = tuple((family.name, why) for family, why in objections.items() if why)
    return tuple(sorted(bids, key=lambda bid: (bid.family.stands_in, bid.us))), declined


def _outline(part: Any, seen: dict[object, int]) -> object:
    """All that a family can tell of a task, or of a part of one: no names, and of weights only the shape."""
    match part:
        case Weight():
            return part.shape
        case Tensor():
            place = seen.setdefault((part.storage, part.offset), len(seen))
            offset = part.offset if is_open(part.offset) else part.offset % part.dtype.lanes
            return place, part.shape, part.dtype, part.strides, offset, part.is_large
        case Call():
            # As a list, since a tree could be exponentially larger.
            places = {call: place for place, call in enumerate(part.calls)}
            return tuple(
                (
                    call.function,
                    *(places[a] if isinstance(a, Call) else _outline(a, seen) for a in call.arguments),
                )
                for call in places
            )
        case tuple():
            return tuple(_outline(each, seen) for each in part)
    if is_dataclass(part) and not isinstance(part, Target):
        return type(part), *(_outline(getattr(part, each.name), seen) for each in fields(part))
    return part
