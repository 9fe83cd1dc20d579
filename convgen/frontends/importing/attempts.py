"""A graph is written with a free batch if it allows that, and else with a fixed one."""

import logging
from collections.abc import Callable

from convgen.errors import SpecError
from convgen.frontends.importing.batch import FreeBatch, NeedsFixedBatch
from convgen.frontends.importing.finish import Written
from convgen.frontends.importing.refusals import TooLarge
from convgen.ir.shapes import UNBOUNDED, Range

# Writes a graph with a free batch or, given none, with a fixed one.
Write = Callable[[FreeBatch | None], Written]


def with_free_batch(write: Write, typical: int) -> Written | None:
    """None if it fails. Where the graph itself is at fault, a fixed batch gives the error."""
    batch = FreeBatch(typical)
    try:
        return _bounded(write(batch), batch.bounds)
    except TooLarge:
        raise
    except (NeedsFixedBatch, SpecError):
        return None


def with_fixed_batch(write: Write, batch: int) -> Written:
    return _bounded(write(None), Range(batch, batch))


def warn_of_bounds(written: Written, origin: str) -> None:
    if "sizes" not in written.tables:
        return
    bounds = written.tables["sizes"]["batch"]
    batches = Range(bounds["min"], bounds.get("max"))
    if written.tables.get("fixed_batch"):
        outcome = f"mixes its samples or counts them, so its batch is fixed at {batches.least}"
    else:
        outcome = f"depends on the size of its batch, so its layers hold for {batches.of('batch')}"
    logging.getLogger("convgen").warning("convgen: %s %s", origin, outcome)


def _bounded(written: Written, batches: Range) -> Written:
    if batches == UNBOUNDED:
        return written
    bounds = {"min": batches.least} | ({"max": batches.most} if batches.most else {})
    return Written(written.tables | {"sizes": {"batch": bounds}}, written.weights)
