"""What the families' tests on random layers share."""

import pytest

from convgen.compiler.lowering.choice import candidates
from tests.support import lowered, verify


def seeds(quick, total):
    """Gives a test each `seed` below `total`. Only the first few run by default."""
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def verify_a_drawn_schedule(draw, spec, arch, family, batch, among=None, fusing="cheapest"):
    """The spec runs on `family` alone, rightly and with no spill. `among` keeps to the best few schedules."""
    schedule = draw.choice(list(candidates(lowered(spec, arch, fusing=fusing).tasks[0]))[:among]).schedule
    run = verify(spec, arch, schedule=schedule, batch=batch, fusing=fusing)
    assert run.families == [family]
    assert not run.binary.usage(next(run.lowered.program.launches).kernel).spill_bytes
