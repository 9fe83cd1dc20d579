"""A net's rules, without those that another implies. Each layer adds some, and a call checks them all."""

from dataclasses import replace

from convgen.ir.named_sizes import NamedSizes, Rule
from convgen.ir.size import Size
from convgen.ir.size_parts import divides_by_a_size, never_passes


def without_implied_rules(sizes: NamedSizes) -> NamedSizes:
    if any(divides_by_a_size(side) for rule in sizes.rules for side in (rule.left, rule.right)):
        return sizes  # the rules before it keep that divisor from being 0
    orders = [rule for rule in sizes.rules if rule.relation != "=="]
    kept: list[Rule] = []
    for rule in sorted(orders, key=lambda rule: _margin(rule)(**sizes.typical)):
        if not any(_implies(tighter, rule) for tighter in kept):
            kept.append(rule)
    return replace(sizes, rules=tuple(rule for rule in sizes.rules if rule.relation == "==" or rule in kept))


def _implies(tighter: Rule, rule: Rule) -> bool:
    if tighter.relation != rule.relation:
        return False
    if rule.relation == "<=" and tighter.right == rule.right:
        return never_passes(rule.left, tighter.left)
    return never_passes(_margin(tighter), _margin(rule))


def _margin(rule: Rule) -> Size:
    """The rule holds where this is not negative."""
    return rule.left - rule.right if rule.relation == ">=" else rule.right - rule.left
