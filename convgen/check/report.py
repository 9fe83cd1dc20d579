"""What a check found."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from convgen.ir.named_sizes import Values
from convgen.oracle import Comparison
from convgen.program.records import Group

Progress = Callable[[Group], None]


@dataclass(frozen=True)
class GroupReport:
    name: str
    layers: tuple[str, ...]
    family: str
    ok: bool
    error_over_bound: float | None  # the worst of any element; None after a fault or an overflow
    detail: str

    @classmethod
    def compared(cls, group: Group, verdict: Comparison) -> "GroupReport":
        return cls(group.name, group.layers, group.family, verdict.ok, verdict.worst, str(verdict))

    @classmethod
    def failed(cls, group: Group, detail: str) -> "GroupReport":
        return cls(group.name, group.layers, group.family, False, None, detail)


@dataclass(frozen=True)
class Report:
    device: str
    groups: tuple[GroupReport, ...]  # each at the size where it fared worst
    sizes: tuple[dict[str, int], ...] = ()  # the named sizes that were tried; a failure ends the list

    @property
    def first_failure(self) -> GroupReport | None:
        return next((group for group in self.groups if not group.ok), None)

    @property
    def ok(self) -> bool:
        return self.first_failure is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        where = "in the emulator" if self.device == "emulator" else f"on a GPU ({self.device})"
        if failure := self.first_failure:
            return f"FAILED {where}; the first group to go wrong is {failure.name!r}: {failure.detail}"
        tried = f", at {'; '.join(map(_spelt, self.sizes))}" if self.sizes else ""
        return f"passed {where}: every element of every group agrees with the oracle{tried}"

    def at(self, values: Values) -> "Report":
        """As the report of one run at these named sizes."""
        if not values:
            return self
        groups = (replace(group, detail=f"at {_spelt(values)}: {group.detail}") for group in self.groups)
        return Report(self.device, tuple(groups), (dict(values),))

    def followed_by(self, later: "Report") -> "Report":
        """This one has passed."""
        groups = later.groups
        if later.ok:
            pairs = zip(self.groups, later.groups, strict=True)
            groups = tuple(max(pair, key=lambda group: group.error_over_bound or 0) for pair in pairs)
        return Report(self.device, groups, self.sizes + later.sizes)

    def amended(self, failures: Iterable[GroupReport]) -> "Report":
        """A group that had failed already keeps that cause."""
        named = {failure.name: failure for failure in failures}
        return replace(self, groups=tuple(named.get(g.name, g) if g.ok else g for g in self.groups))

    def __str__(self) -> str:
        lines = (f"{'ok' if g.ok else 'FAILED':6} {g.name} ({g.family}): {g.detail}" for g in self.groups)
        return "\n".join([*lines, self.verdict])


def _spelt(values: Values) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
