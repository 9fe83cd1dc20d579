"""What an imported graph demands of its named sizes, as promises and as a spec's keys."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import gcd
from typing import Any

from convgen.errors import SpecError
from convgen.ir.named_sizes import NamedSize, NamedSizes, Rule

_STEPS = 2048  # values that are tried, in each search
_NEIGHBOURS = 8  # allowed ones to either side, which show a common factor


def tightened(sizes: NamedSizes, rules: Iterable[Rule]) -> NamedSizes:
    """With the least value and the factor that the rules show. Under those, equal extents look alike."""
    distinct = NamedSizes().with_rules(rules).rules
    own = ([r for r in distinct if (r.left.names | r.right.names).keys() == {each.name}] for each in sizes)
    return NamedSizes(tuple(map(_tightened, sizes, own)))


def size_keys(sizes: NamedSizes, rules: Iterable[Rule]) -> dict[str, Any]:
    """The layers count on the promises, and `sizes=` can replace those. So `require` has them too."""
    tables: dict[str, Any] = {}
    required = []
    for each in sizes:
        name, usual = each.name, NamedSize(each.name, each.typical)
        promises = (
            ("min", each.least, usual.least, f"{name} >= {each.least}"),
            ("max", each.most, usual.most, f"{name} <= {each.most}"),
            ("multiple_of", each.multiple_of, usual.multiple_of, f"{name} % {each.multiple_of} == 0"),
        )
        made = [(key, value, text) for key, value, default, text in promises if value != default]
        tables[name] = {"typical": each.typical} | {key: value for key, value, _ in made}
        required += [text for *_, text in made]
    required += [str(rule).replace(" / ", " // ") for rule in sizes.with_rules(rules).all_rules]
    return {key: value for key, value in {"sizes": tables, "require": required}.items() if value}


def _tightened(size: NamedSize, rules: Sequence[Rule]) -> NamedSize:
    if not rules:
        return size
    if not (others := _neighbours(size, rules)):
        rule = next(r for n, r in enumerate(rules, 1) if not _neighbours(size, rules[:n]))
        raise SpecError(
            f"it fixes {size.name} at {size.typical}: {rule.why}, so that {rule}; give that axis as a number"
        )
    size = replace(size, multiple_of=gcd(size.typical, *others))
    least = next(_allowed(size, rules, size.around(1)[1]), size.least)
    return replace(size, least=least if least > size.multiple_of else size.least)


def _neighbours(size: NamedSize, rules: Sequence[Rule]) -> list[int]:
    below, above = size.around(size.typical)
    far = [value for value in (size.typical // 2, size.typical * 2) if not size.broken_promise(value)]
    return [n for side in (below, above[1:], far) for n in islice(_allowed(size, rules, side), _NEIGHBOURS)]


def _allowed(size: NamedSize, rules: Sequence[Rule], values: Iterable[int]) -> Iterator[int]:
    for value in islice(values, _STEPS):
        try:
            if all(rule.holds({size.name: value}) for rule in rules):
                yield value
        except ZeroDivisionError:
            continue
