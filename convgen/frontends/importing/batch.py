"""Keeping the batch free wherever a graph allows it."""

import logging
from collections.abc import Callable
from contextlib import suppress

from convgen.errors import SpecError
from convgen.frontends.importing.finish import Written
from convgen.frontends.importing.writer import MixesBatch


def write_with_free_batch(write: Callable[[int, bool], Written], batch: int, origin: str) -> Written:
    """`write` takes the batch, and whether it is fixed.

    A graph can read its batch as a number, or reshape it away unseen when it is 1. So the batch is free
    only if another batch gives the same layers and the same weights.
    """
    with suppress(MixesBatch):
        written = write(batch, False)
        with suppress(SpecError):
            if written.same_but_for_inputs(write(batch + 1, False)):
                return written
    written = write(batch, True)
    logging.getLogger("convgen").warning(
        "convgen: %s mixes its first axis with the others, so its batch is fixed at %d", origin, batch
    )
    return written
