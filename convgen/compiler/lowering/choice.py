"""Which family, and which of its schedules, a task gets."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any

from convgen.errors import SpecError
from convgen.kernels.core.family import Family, OtherKind, Schedule
from convgen.kernels.core.task import Task
from convgen.kernels.registry import FAMILIES


@dataclass(frozen=True)
class Choice:
    family: Family[Any, Any]
    schedule: Schedule
    reason: str


Chooser = Callable[[Task[Any]], Choice]


def choose(task: Task[Any], distrusted: Collection[str] = ()) -> Choice:
    """The first family that wants the task, with the schedule that its cost model likes best."""
    if _algorithm(task) in distrusted:
        task = for_any_family(task)
    passed_over: list[str] = []
    for family in _eligible(task):
        objection = "it failed on this GPU" if family.name in distrusted else family.declines(task)
        if _algorithm(task) != "auto":
            if objection:
                raise SpecError(
                    f"key 'algorithm': {family.name} cannot take this layer: {objection}; use 'auto'"
                )
            return Choice(family, family.schedules(task)[0], "the spec asks for it")
        objection = objection or family.defers(task)
        if not objection:
            return Choice(family, family.schedules(task)[0], "; ".join([family.purpose, *passed_over]))
        if not isinstance(objection, OtherKind):
            passed_over.append(f"not {family.name}: {objection}")
    raise SpecError(f"no kernel takes this layer ({'; '.join(passed_over)})")


def candidates(task: Task[Any]) -> Iterator[Choice]:
    """Every family and schedule that the task could run on."""
    for family in _eligible(task):
        if not family.declines(task):
            yield from (Choice(family, schedule, family.purpose) for schedule in family.schedules(task))


def offered(task: Task[Any], family: str, schedule: Mapping[str, int]) -> Choice | None:
    """The candidate that a family's name and a schedule's fields stand for, if there is one."""
    named = (choice for choice in candidates(task) if choice.family.name == family)
    return next((c for c in named if asdict(c.schedule) == {**_defaults(c.schedule), **schedule}), None)


def why_not_offered(task: Task[Any], family: str, schedule: Mapping[str, int]) -> str:
    """For a family and a schedule that `offered` does not find."""
    named = next((f for f in FAMILIES if f.name == family and isinstance(task.op, f.ops)), None)
    if named is None:
        return f"there is no family {family!r:.80} for this op"
    if named not in _eligible(task):
        return f"the spec asks for {_algorithm(task)}"
    if objection := named.declines(task):
        return f"{family} cannot take this layer: {objection}"
    known = {name for each in named.schedules(task) for name in asdict(each)}
    if unknown := [name for name in schedule if name not in known]:
        return f"{family}'s schedules have no field {unknown[0]!r:.80}"
    return f"{family} does not offer this schedule for the layer"


def for_any_family(task: Task[Any]) -> Task[Any]:
    """A convolution's task, whatever algorithm its spec asks for."""
    return replace(task, op=replace(task.op, algorithm="auto"))


def _defaults(schedule: Schedule) -> dict[str, Any]:
    return {field.name: field.default for field in fields(schedule) if field.default is not MISSING}


def _eligible(task: Task[Any]) -> list[Family[Any, Any]]:
    families = [family for family in FAMILIES if isinstance(task.op, family.ops)]
    algorithm = _algorithm(task)
    if named := [family for family in families if algorithm in ("auto", family.name)]:
        return named
    names = ", ".join(["auto", *(family.name for family in families)])
    raise SpecError(f"key 'algorithm': {algorithm!r:.80} is unknown for this op; choose from {names}")


def _algorithm(task: Task[Any]) -> str:
    return str(getattr(task.op, "algorithm", "auto"))
