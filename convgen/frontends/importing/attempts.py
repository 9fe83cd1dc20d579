"""A graph is written with a free batch if it allows that, and else with a fixed one."""

import logging
from collections.abc import Callable
from itertools import chain

from convgen.errors import SpecError
from convgen.frontends.importing.finish import Written
from convgen.frontends.importing.promises import tightened
from convgen.frontends.importing.refusals import TooLarge
from convgen.frontends.importing.symbols import NeedsFixedBatch, Symbols
from convgen.ir.named_sizes import NamedSizes
from convgen.ir.shapes import UNBOUNDED, Range

Write = Callable[[Symbols], Written]


def with_free_batch(write: Write, typical: int, sizes: NamedSizes) -> Written | None:
    """None if it fails. Where the graph itself is at fault, a fixed batch gives the error."""
    try:
        written, symbols = _under_promises(write, Symbols(typical, sizes))
    except TooLarge:
        raise
    except (NeedsFixedBatch, SpecError):
        return None
    return bounded(written, symbols.batches)


def with_fixed_batch(write: Write, batch: int, sizes: NamedSizes) -> Written:
    return bounded(_under_promises(write, Symbols(None, sizes))[0], Range(batch, batch))


def warn_of_bounds(written: Written, origin: str) -> None:
    if (batches := written.batches) == UNBOUNDED:
        return
    if written.tables.get("fixed_batch"):
        outcome = f"mixes its samples or counts them, so its batch is fixed at {batches.least}"
    else:
        outcome = f"depends on the size of its batch, so its layers hold for {batches.of('batch')}"
    logging.getLogger("convgen").warning("convgen: %s %s", origin, outcome)


def bounded(written: Written, batches: Range) -> Written:
    """For those of its batches that lie within these bounds."""
    if batches == UNBOUNDED:
        return written
    own = written.batches
    most = min(filter(None, (own.most, batches.most)), default=None)
    bounds = {"min": max(own.least, batches.least)} | ({"max": most} if most else {})
    sizes = written.tables.get("sizes", {}) | {"batch": bounds}
    return Written(written.tables | {"sizes": sizes}, written.weights)


def _under_promises(write: Write, symbols: Symbols) -> tuple[Written, Symbols]:
    """It is written again for as long as its rules teach more about its sizes."""
    while True:
        outcome: Written | SpecError | NeedsFixedBatch
        try:
            outcome = write(symbols)
        except TooLarge:
            raise
        except (SpecError, NeedsFixedBatch) as error:
            outcome = error
        found = chain(*symbols.layer_rules.values(), symbols.rules)
        rules = (rule for rule in found if not rule.limits_batch and rule.holds_typically)
        if (sizes := tightened(symbols.sizes, rules)) != symbols.sizes:
            symbols = Symbols(symbols.batch, sizes)
        elif isinstance(outcome, Written):
            return outcome, symbols
        else:
            raise outcome
