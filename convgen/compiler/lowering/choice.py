"""Which family, and which of its schedules, a task gets."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from functools import lru_cache
from typing import Any

from convgen.compiler.lowering.ranking import bids_for, ranked
from convgen.errors import SpecError
from convgen.kernels.core.family import Family, OtherKind, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.registry import FAMILIES


@dataclass(frozen=True)
class Choice:
    family: Family[Any, Any]
    schedule: Schedule
    reason: str
    timed: bool = False  # on a GPU, rather than estimated
    saved_us: float = 0  # by a fused task that was timed, over its layers apart


Chooser = Callable[[Task[Any]], Choice]


def choose(task: Task[Any], distrusted: Collection[str] = ()) -> Choice:
    """The family and schedule with the lowest estimate. The reason says what it beat."""
    if is_distrusted(_algorithm(task), task, distrusted):
        task = for_any_family(task)
    by_name = _algorithm(task) != "auto"
    families = [family for family in _eligible(task) if by_name or not family.only_by_name]
    trusted = tuple(family for family in families if not is_distrusted(family.name, task, distrusted))
    bids, objections = bids_for(task, trusted)
    if by_name and not bids and objections:
        ((name, objection),) = objections
        if fused_kernels(name) in distrusted:  # the spec asked for a fusion, which has been taken apart
            return choose(for_any_family(task), distrusted)
        raise SpecError(f"key 'algorithm': {name} cannot take this layer: {objection}; use 'auto'")
    failed = ((family.name, "it failed on this GPU") for family in families if family not in trusted)
    passed_over = [
        f"not {name}: {why}" for name, why in (*failed, *objections) if not isinstance(why, OtherKind)
    ]
    if not bids:
        raise SpecError(f"no kernel takes this layer ({'; '.join(passed_over)})")
    best, *beaten = bids
    if by_name:
        return Choice(best.family, best.schedule, "the spec asks for it")
    rivals = ", ".join(f"{bid.us:.1f} for {bid.family.name}" for bid in beaten)
    margin = [f"estimated at {best.us:.1f} us, against {rivals}"] if beaten else []
    return Choice(best.family, best.schedule, "; ".join([best.family.purpose, *margin, *passed_over]))


def has_fast_kernel(task: Task[Any]) -> bool:
    """For a product in eight bits. `direct` counts only where the spec asks for it."""
    unwanted = ("direct", *(family.name for family in FAMILIES if family.only_by_name))
    by_name = _algorithm(task) != "auto"
    return any(not f.objection(task) for f in _eligible(task) if by_name or f.name not in unwanted)


def fused_kernels(family: str) -> str:
    """What a family's fused kernels are called. They can be distrusted while its others are not."""
    return f"fused {family}"


def kernels_for(family: str, task: Task[Any]) -> str:
    """What is distrusted if the family fails at this task."""
    return fused_kernels(family) if task.is_fused else family


def is_distrusted(family: str, task: Task[Any], distrusted: Collection[str]) -> bool:
    return family in distrusted or kernels_for(family, task) in distrusted


def candidates(task: Task[Any]) -> Iterator[Choice]:
    """Every family and schedule that the task could run on. Each family's come best first."""
    for family in _eligible(task):
        if not family.objection(task):
            yield from (Choice(family, bid.schedule, family.purpose) for bid in ranked(task, family))


def offered(task: Task[Any], family: str, schedule: Mapping[str, int]) -> Choice | None:
    """The candidate that a family's name and a schedule's fields stand for, if there is one."""
    named = next((each for each in _eligible(task) if each.name == family and not each.objection(task)), None)
    for each in named.schedules(task) if named else ():
        if named and vars(each) == {**_defaults(each), **schedule}:
            return Choice(named, each, named.purpose)
    return None


def why_not_offered(task: Task[Any], family: str, schedule: Mapping[str, int]) -> str:
    """For a family and a schedule that `offered` does not find."""
    named = next((f for f in FAMILIES if f.name == family and isinstance(task.op, f.ops)), None)
    if named is None:
        return f"there is no family {family!r:.80} for this op"
    if task.is_fused and named not in families_fusing(task.kinds):
        return f"{family} does not fuse such layers"
    if task.in_eight_bits and not named.eight_bits:
        return f"{family} does not multiply in eight bits"
    if named not in _eligible(task):
        return f"the spec asks for {_algorithm(task)}"
    if objection := named.objection(task):
        return f"{family} cannot take this layer: {objection}"
    known = {name for each in named.schedules(task) for name in asdict(each)}
    if unknown := [name for name in schedule if name not in known]:
        return f"{family}'s schedules have no field {unknown[0]!r:.80}"
    return f"{family} does not offer this schedule for the layer"


@lru_cache(1024)
def families_fusing(kinds: str) -> tuple[Family[Any, Any], ...]:
    return tuple(family for family in FAMILIES if re.fullmatch(family.fuses, kinds))


def for_any_family(task: Task[Any]) -> Task[Any]:
    """Whatever algorithm its spec asks for."""
    return task if _algorithm(task) == "auto" else replace(task, op=replace(task.op, algorithm="auto"))


def _defaults(schedule: Schedule) -> dict[str, Any]:
    return {field.name: field.default for field in fields(schedule) if field.default is not MISSING}


def _eligible(task: Task[Any]) -> list[Family[Any, Any]]:
    return [family for family in _allowed(task) if family.eight_bits or not task.in_eight_bits]


def _allowed(task: Task[Any]) -> list[Family[Any, Any]]:
    families = [family for family in FAMILIES if isinstance(task.op, family.ops)]
    if task.is_fused:
        fusing = (each for each in families_fusing(task.kinds) if each in families)
        return [each for each in fusing if _algorithm(task) in ("auto", each.name)]
    algorithm = _algorithm(task)
    if named := [family for family in families if algorithm in ("auto", family.name)]:
        return named
    names = ", ".join(["auto", *(family.name for family in families)])
    raise SpecError(f"key 'algorithm': {algorithm!r:.80} is unknown for this op; choose from {names}")


def _algorithm(task: Task[Any]) -> str:
    return str(getattr(task.op, "algorithm", "auto"))
