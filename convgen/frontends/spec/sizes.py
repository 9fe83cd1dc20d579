"""A spec's `[sizes]`: the bounds of its batch, and the sizes that its inputs name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.tables import BadKey, Positive, Table, lower_keys, parse, suggestion
from convgen.ir.named_sizes import NamedSize, NamedSizes, Relation, Rule
from convgen.ir.shapes import Range
from convgen.ir.size import BATCH, Size
from convgen.ir.size_parsing import parse_size

_LARGEST_IN_A_RULE = 2**61  # the C launcher counts to twice that


class _Bounds(Table):
    min: Positive = 1
    max: Positive | None = None


class _Promises(_Bounds):
    typical: Positive
    multiple_of: Positive = 1


def batches_of(table: Mapping[str, Any]) -> Range:
    bounds = _parsed(_Bounds, "batch", lower_keys(table).get("batch", {}))
    return Range(bounds.min, bounds.max)


def named_sizes_of(table: Mapping[str, Any], shapes: Iterable[Iterable[int | str]]) -> NamedSizes:
    names = list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))
    written = lower_keys(table)
    if unknown := [name for name in written if name not in ("batch", *names)]:
        remedy = (
            suggestion(unknown[0], names) if names else 'name it, as in input = [1, 3, "height", "width"]'
        )
        raise BadKey("sizes", f"no input has a size called {unknown[0]!r:.80}; {remedy}")
    return NamedSizes(tuple(_named_size(name, written.get(name)) for name in names))


def size_from(key: str, text: str, sizes: Mapping[str, int]) -> Size:
    """A layer's length."""
    size = _read(key, text, sizes)
    if abs(int(size.typical)) > 2 * limits.LAUNCH_ELEMENTS:
        raise BadKey(key, f"{text!r:.80} passes the limit of {limits.LAUNCH_ELEMENTS:,}")
    return size


def _read(key: str, text: str, sizes: Mapping[str, int]) -> Size:
    try:
        size = parse_size(text[: limits.EXPRESSION_LENGTH].lower(), sizes, limits.EXPRESSION_LENGTH)
    except ValueError:
        size = None
    if size is None or len(text) > limits.EXPRESSION_LENGTH:
        remedy = f"or short arithmetic on {', '.join(sizes)} with + - * // %, min, max and ceil_div"
        raise BadKey(key, f"{text!r:.80} will not do; use an integer{', ' + remedy if sizes else ''}")
    return size


def rules_of(written: Iterable[str], sizes: Mapping[str, int], batch: int, is_fixed: bool) -> Iterator[Rule]:
    """Those under `require`. They must hold for this batch, at the typical sizes."""
    for text in written:
        if len(parts := re.split("(==|>=|<=)", text)) != 3:
            raise BadKey("require", f"{text!r:.80} will not do; compare two sizes with ==, >= or <=")
        limits_batch = (parts[0].strip().lower(), parts[1]) == (str(BATCH), "<=")
        left = Size.of(batch) if limits_batch else _read("require", parts[0], sizes)
        right = _read("require", parts[2], sizes)
        if max(abs(int(side.typical)) for side in (left, right)) > _LARGEST_IN_A_RULE:
            raise BadKey("require", f"{text!r:.80} passes the limit of 2**61")
        rule = Rule(left, cast(Relation, parts[1]), right, f"the spec requires {text!r:.200}")
        if not rule.holds_typically:
            raise BadKey("require", f"{text!r:.80} does not hold at the typical sizes")
        yield from (Rule(each, ">=", Size.of(1), rule.why) for each in left.divisors + right.divisors)
        yield replace(rule, left=BATCH) if limits_batch and not is_fixed else rule


def within_limits(batches: Range, rules: Iterable[Rule]) -> Range:
    """A limit of the batch that needs no named size is one of its bounds."""
    tops = [int(rule.right) for rule in rules if rule.limits_batch and rule.right.is_constant]
    return Range(batches.least, min(batches.most or limits.LAUNCH_ELEMENTS, *tops)) if tops else batches


def _named_size(name: str, written: object) -> NamedSize:
    if written is None:
        raise BadKey(f"sizes.{name}", f"missing; give its typical value, as in sizes = {{ {name} = 512 }}")
    said = _parsed(_Promises, name, written if isinstance(written, Mapping) else {"typical": written})
    size = NamedSize(name, said.typical, said.min, said.max or limits.LAUNCH_ELEMENTS, said.multiple_of)
    if broken := size.broken_promise(size.typical):
        raise BadKey(f"sizes.{name}", f"its typical value is {size.typical}, but {broken}")
    return size


def _parsed(model: type[Table], name: str, written: object) -> Any:
    try:
        return parse(model, written)
    except SpecError as error:
        raise SpecError(f"sizes.{name}: {error}") from None
