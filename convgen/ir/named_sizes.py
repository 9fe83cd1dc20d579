"""The sizes that a net leaves open, and the rules that a call must keep."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Annotated, Any, Literal, cast

from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from convgen.base import limits
from convgen.errors import SpecError
from convgen.ir.shapes import Shape, extent, round_up
from convgen.ir.size import BATCH, Size

Values = Mapping[str, int]  # one for each named size
Relation = Literal["==", ">=", "<="]

SM_COUNT = Size.named("sm_count", least=1)  # of the GPU that runs the net
CHUNK_START = Size.named("chunk_start")  # the samples of a call that earlier chunks took
_STEPS_TRIED = 1024  # to either side, in the search for a size that works


def _read(stored: object, info: ValidationInfo) -> Size:
    """The context is a function that reads a size's text."""
    size: Size = cast(Any, info.context)(str(stored))
    return size


def _stored(value: Size | int, info: SerializationInfo) -> int | str:
    """The context is a function that writes it."""
    return int(value) if Size.of(value).is_constant else (info.context or str)(value)


# In a manifest, either is a number or its text.
StoredSize = Annotated[Size, PlainValidator(_read), PlainSerializer(_stored)]
StoredExtent = Annotated[
    int, PlainValidator(lambda stored, info: extent(_read(stored, info))), PlainSerializer(_stored)
]


@dataclass(frozen=True)
class NamedSize:
    """Its typical value picks the schedules. The rest are promises."""

    name: str
    typical: int
    least: int = 1
    most: int = limits.LAUNCH_ELEMENTS
    multiple_of: int = 1

    @cached_property
    def size(self) -> Size:
        return Size.named(self.name, self.least, self.most, self.multiple_of, self.typical)

    @property
    def promises(self) -> str:
        """In words."""
        top = "up" if self.most == limits.LAUNCH_ELEMENTS else f"to {self.most}"
        return f"from {self.least} {top}" + f", a multiple of {self.multiple_of}" * (self.multiple_of > 1)

    def broken_promise(self, value: int) -> str | None:
        if not self.least <= value <= self.most:
            return (
                f"it must be at least {self.least}"
                if value < self.least
                else f"it may be at most {self.most:,}"
            )
        return f"it must be a multiple of {self.multiple_of}" if value % self.multiple_of else None

    def around(self, value: int) -> tuple[range, range]:
        """The promised values below this one, and those from it up; the nearest first."""
        step = self.multiple_of
        first = round_up(min(max(value, self.least), self.most + 1), step)
        return range(first - step, self.least - 1, -step), range(first, self.most + 1, step)


@dataclass(frozen=True)
class Rule:
    left: StoredSize
    relation: Relation
    right: StoredSize
    why: str  # may hold a user's text

    def holds(self, values: Values) -> bool:
        gap = self.left(**values) - self.right(**values)
        return gap == 0 if self.relation == "==" else gap >= 0 if self.relation == ">=" else gap <= 0

    @property
    def holds_typically(self) -> bool:
        return replace(self, left=self.left.typical, right=self.right.typical).holds({})

    @property
    def always_holds(self) -> bool:
        least, most = (self.left - self.right).bounds
        return (least >= 0 or self.relation == "<=") and (most <= 0 or self.relation == ">=")

    @property
    def limits_indices(self) -> bool:
        """Reports say all such rules in one sentence."""
        return self.relation == "<=" and self.right == limits.LAUNCH_ELEMENTS and not self.limits_batch

    @property
    def limits_batch(self) -> bool:
        return self.left == BATCH

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


@dataclass(frozen=True)
class NamedSizes:
    """Empty for a net of fixed sizes."""

    names: tuple[NamedSize, ...] = ()  # in the order in which the inputs first name them
    rules: tuple[Rule, ...] = ()  # each may count on the promises, and on the rules before it
    batch_limits: tuple[Rule, ...] = ()  # each says `batch <= ...`, and may count on all the rules

    def __bool__(self) -> bool:
        return bool(self.names)

    def __iter__(self) -> Iterator[NamedSize]:
        return iter(self.names)

    @property
    def typical(self) -> dict[str, int]:
        return {each.name: each.typical for each in self}

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        return self.rules + self.batch_limits

    def as_table(self) -> dict[str, dict[str, int]]:
        """As a spec's [sizes]."""
        return {
            each.name: {
                "typical": each.typical,
                "min": each.least,
                "max": each.most,
                "multiple_of": each.multiple_of,
            }
            for each in self
        }

    def with_rules(self, rules: Iterable[Rule]) -> "NamedSizes":
        """Each once, and none that goes without saying."""
        distinct: dict[object, Rule] = {}
        for rule in (*self.all_rules, *rules):
            distinct.setdefault((rule.left - rule.right, rule.relation), rule)
        kept = [rule for rule in distinct.values() if not rule.always_holds]
        return replace(
            self,
            rules=tuple(rule for rule in kept if not rule.limits_batch),
            batch_limits=tuple(rule for rule in kept if rule.limits_batch),
        )

    def values_in(self, wanted: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> dict[str, int]:
        """What a call's inputs give the names in the `wanted` shapes. A SpecError if that is refused."""
        found: dict[str, tuple[int, str]] = {}
        for input, shape in wanted.items():
            if len(shapes[input]) != len(shape):
                raise SpecError(f"the input {input!r} has the shape {shapes[input]}; give {len(shape)} axes")
            for size, value in zip(shape, shapes[input], strict=True):
                if isinstance(size, Size):
                    earlier, source = found.setdefault(str(size), (int(value), input))
                    if earlier != value:
                        raise SpecError(
                            f"{size} is {earlier} in the input {source!r}, but {value} in {input!r}"
                        )
        values = {each.name: found[each.name][0] for each in self}
        self.require(values)
        call = {str(BATCH): shapes[next(iter(wanted))][0], **values} if self.batch_limits else {}
        for rule in self.batch_limits:
            if not rule.holds(call):
                given = " and ".join(f"{name} is {value}" for name, value in call.items())
                raise SpecError(f"{given}, but {rule.why}; give at most {rule.right(**values)} samples")
        return values

    def allow(self, values: Values) -> bool:
        kept = not any(each.broken_promise(values[each.name]) for each in self)
        return kept and all(rule.holds(values) for rule in self.rules)

    def require(self, values: Values) -> None:
        for each in self:
            if broken := each.broken_promise(values[each.name]):
                raise SpecError(f"{each.name} is {values[each.name]}, but {broken}")
        for rule in self.rules:
            if not rule.holds(values):
                named = [name for name in values if name in rule.left.names or name in rule.right.names]
                given = " and ".join(f"{name} is {values[name]}" for name in named)
                raise SpecError(f"{given}, but {rule.why}, so that {rule}{self._remedy(named, values)}")

    def nearest(self, wanted: Values) -> dict[str, int]:
        """Values that are allowed, near those that are wanted. Names that must move together stay typical."""
        values = self.typical
        for each in self:
            sides = zip_longest(*self._allowed_around(each, wanted[each.name], values))
            found = [value for value in next(sides, ()) if value is not None]
            values[each.name] = min(found, key=lambda n: abs(n - wanted[each.name]), default=each.typical)
        return values

    def _allowed_around(self, each: NamedSize, value: int, others: Values) -> list[Iterator[int]]:
        rules = [rule for rule in self.rules if each.name in rule.left.names | rule.right.names]
        return [
            (n for n in islice(side, _STEPS_TRIED) if all(r.holds({**others, each.name: n}) for r in rules))
            for side in each.around(value)
        ]

    def _remedy(self, named: list[str], values: Values) -> str:
        if len(named) > 1:
            return ""
        (each,) = (each for each in self if each.name in named)
        sides = self._allowed_around(each, values[each.name], self.typical)
        found = list(chain(*(islice(side, 1) for side in sides)))
        return f"; {' or '.join(map(str, found))} would do" if found else ""


NO_NAMES = NamedSizes()
