from dataclasses import replace

import pytest

from benchmarks import calibrate, layers
from convgen.compiler.lowering.choice import choose
from convgen.compiler.lowering.ranking import bid_of
from convgen.program.target import TARGETS
from tests.support import lowered

H100 = TARGETS["sm_90"]


def test_a_recorded_run_gives_back_the_machine_that_it_ran_on():
    slower = replace(H100.calibration, launch_us=3, matrix_share=0.7, memory_share=0.6, overlap=4)
    rows = []
    for row in layers.rows()[::3]:
        result = lowered(layers.spec_of(row), "sm_90")
        (group,), (task,) = result.program.groups, result.tasks
        rows.append({"name": row["name"], "families": [group.family], "schedule": group.schedule})
        choice = choose(task)
        rows[-1]["convgen_us"] = bid_of(task, choice.family, choice.schedule).us
    failed = {"name": "vgg16_conv3_2", "convgen_us": None, "schedule": None}
    timings = list(calibrate.of_run({"layers": [*rows, failed]}, H100))
    assert [timing.ratio(H100) for timing in timings] == pytest.approx([1] * len(rows))

    timings = [replace(each, us=each.us * each.ratio(replace(H100, calibration=slower))) for each in timings]
    fitted = calibrate.fit(timings, H100, "a test").calibration
    assert (fitted.matrix_share, fitted.memory_share) == pytest.approx((0.7, 0.6), rel=0.03)
