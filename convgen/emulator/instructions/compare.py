"""Comparisons and selection."""

from collections.abc import Callable

import numpy as np

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.instructions.bitwise import LOGIC
from convgen.emulator.lanes import Lanes
from convgen.emulator.scalars import BITS, FLOATS, INTEGERS, TYPES, UNSIGNED, Array, flush, join, split

Relation = Callable[[Array, Array], Array]

RELATIONS: dict[str, Relation] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
FLOAT_RELATIONS: dict[str, Relation] = {
    **RELATIONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
COMPARABLE = (*BITS, *INTEGERS, *FLOATS)


def _relation(d: Decoder, name: str) -> Relation:
    """For a pair of halves, the result has a last axis of two."""
    table = FLOAT_RELATIONS if name in FLOATS else RELATIONS
    plain = table[d.need(*table)]
    relation: Relation = (
        (lambda a, b: plain(flush(a), flush(b))) if name in FLOATS and d.take("ftz") else plain
    )
    if name.endswith("x2"):
        half = TYPES[name.removesuffix("x2")]
        return lambda a, b: relation(split(a, half), split(b, half))
    return relation


@handles("setp")
def set_predicate(d: Decoder) -> Run:
    name = d.need(*COMPARABLE)
    relation, combine = _relation(d, name), LOGIC.get(d.take(*LOGIC))
    target, *operands = d.operands(4 if combine else 3)
    targets = d.items(target, 1, 2)
    if len(targets) == 1 and not combine and not name.endswith("x2"):
        return d.compute(relation, "pred", name, name)
    a, b, *other = (d.source(*pair) for pair in zip(operands, (name, name, "pred"), strict=False))
    writers = [d.target(item, "pred") for item in targets]

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        holds = relation(a(registers), b(registers))
        results = [holds[..., 0], holds[..., 1]] if holds.ndim == 3 else [holds, ~holds]
        if combine:
            results = [combine(result, other[0](registers)) for result in results]
        for write, result in zip(writers, results, strict=False):
            write(registers, result)

    return run


@handles("set")
def set_value(d: Decoder) -> Run:
    """True is 1.0 in a float, and all ones in an integer."""
    result, name = d.need(*INTEGERS, *FLOATS), d.need(*COMPARABLE)
    relation, paired = _relation(d, name), name.endswith("x2")
    if result in FLOATS:
        true = np.ones((), TYPES[result.removesuffix("x2")])
    else:
        true = ~np.zeros((), UNSIGNED[2] if paired else TYPES[result])

    def function(a: Array, b: Array) -> Array:
        values = np.where(relation(a, b), true, np.zeros_like(true))
        return join([values[..., 0], values[..., 1]]).view(np.uint32)[..., 0] if paired else values

    return d.compute(function, result, name, name)


def _select(a: Array, b: Array, condition: Array) -> Array:
    count = np.count_nonzero(condition)  # an undivided choice keeps a uniform value small
    return b if count == 0 else a if count == condition.size else np.where(condition, a, b)


@handles("selp")
def select(d: Decoder) -> Run:
    name = d.need(*BITS, *INTEGERS, "f32", "f64")
    return d.compute(_select, name, name, name, "pred")


@handles("slct")
def select_by_sign(d: Decoder) -> Run:
    name = d.need(*BITS, *INTEGERS, "f32", "f64")
    return d.compute(lambda a, b, c: _select(a, b, c >= 0), name, name, name, d.need("s32", "f32"))
