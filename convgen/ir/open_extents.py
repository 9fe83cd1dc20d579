"""Replacing the open extents in a shape, an op, a node or a task."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from convgen.ir.expr import Call
from convgen.ir.shapes import extent
from convgen.ir.size import Size
from convgen.ir.weight import Weight

T = TypeVar("T")


def typical(value: T) -> T:
    """In plain ints, at the typical sizes."""
    return with_extents(value, lambda size: extent(size.typical))


def with_extents(value: T, change: Callable[[Size], Any]) -> T:
    """However deep they lie in tuples, dataclasses and expressions. A part that has none is not copied."""

    def changed(part: Any) -> Any:
        if isinstance(part, Size):
            return change(part) if part.is_open else part
        if isinstance(part, Call):
            return part.substitute({leaf: changed(leaf) for leaf in part.uses if not isinstance(leaf, Call)})
        if type(part) is tuple:
            items = tuple(map(changed, part))
            return part if all(a is b for a, b in zip(items, part, strict=True)) else items
        if not is_dataclass(part) or isinstance(part, Weight | type):
            return part
        old = {field.name: getattr(part, field.name) for field in fields(part)}
        new = {name: now for name, was in old.items() if (now := changed(was)) is not was}
        return replace(part, **new) if new else part

    result: T = changed(value)
    return result


def open_extents(value: object) -> list[Size]:
    """Each once, in the order in which they lie."""
    found: dict[Size, Size] = {}
    with_extents(value, lambda size: found.setdefault(size, size))
    return list(found)
