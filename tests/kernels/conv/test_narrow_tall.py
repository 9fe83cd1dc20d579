"""The narrow family's tiles that span samples, and those that blocks share."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import layers, waves
from benchmarks.layers import with_open_axes
from convgen.emulator import launching
from convgen.explain.report import group_figures
from convgen.kernels.conv.narrow.patching import Patching
from tests.kernels.conv.test_narrow import ROWS, narrow, offered
from tests.kernels.gemm.test_wgmma_division import five_sms, runner  # noqa: F401
from tests.kernels.support import seeds
from tests.support import in_a_concat, layer, lowered, spec_of, verify

TALL = Patching(7, 1, 2, 16, 16, tall=1)


def test_tall_tiles_pass_the_ends_of_lines_and_of_samples_without_conflicts():
    spec = in_a_concat([1, 24, 5, 13], narrow(24, [3, 2], padding=[[3, 1], [1, 0]], dilation=[2, 1]))
    result = verify(spec, "sm_90", schedule=replace(TALL, strip_rows=2), batch=9, sm_count=3)
    assert not result.counters[result.families.index("narrow")].bank_conflicts


def test_a_nan_stays_in_its_sample():
    x = np.random.default_rng(0).standard_normal((3, 16, 4, 7), np.float32)
    x[1, 15, 0, 6] = x[1, 0, 3, 0] = np.nan
    result = verify(spec_of(x.shape, narrow(16, 3, padding=1)), "sm_90", schedule=TALL, inputs={"input": x})
    (y,) = result.outputs().values()
    assert np.isnan(y[1]).sum() == np.isnan(y).sum() == 16 * 8


def test_tall_and_shared_tiles_with_named_sizes():
    spec = with_open_axes(spec_of([4, 32, 7, 7], narrow(16, 3, padding=1, activation="relu")))
    sizes = [{"height": 1, "width": 2}, {"height": 9, "width": 16}]
    result = verify(spec, "sm_90", schedule=replace(TALL, splits=2), sizes=sizes, sm_count=4)
    assert any(counted.count("atom") for counted in result.counters)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "sm_count"), [(1, 7), (3, 5)])
def test_shared_tiles_of_a_volume_between_a_prologue_and_statistics(batch, sm_count):
    steps = layer("sigmoid"), narrow(24, [2, 1, 2]), layer("group_norm", num_groups=2)
    schedule = Patching(8, 1, 2, 16, 16, splits=3)
    spec = spec_of([1, 24, 3, 5, 6], *steps)
    result = verify(spec, "sm_90", schedule=schedule, fusing="most", batch=batch, sm_count=sm_count)
    assert result.lowered.tasks[0].kinds == "elementwise conv moments" and result.counters[0].count("atom")


@pytest.mark.slow
@pytest.mark.usefixtures("five_sms")
def test_shared_sums_do_not_depend_on_the_order_of_blocks(monkeypatch):
    """One block runs at a time, so none can wait for another."""
    monkeypatch.setattr(launching, "COHORT_LANES", 1)
    _, run = runner(spec_of([5, 64, 7, 7], narrow(16, 3, padding=1)), replace(TALL, splits=3))
    (forwards, _), (backwards, _) = run([0, 1, 2, 3, 4]), run([4, 3, 2, 1, 0])
    assert np.isfinite(forwards["0"]).all()
    np.testing.assert_equal(forwards, backwards)


@seeds(0, 16)
def test_random_layers_on_random_tall_schedules(seed):
    draw = random.Random(seed)
    kernel, dilation = ([draw.randint(low, 3) for low in lows] for lows in ((2, 1), (1, 1)))
    above = draw.randint(0, reach := (kernel[0] - 1) * dilation[0])
    padding = [[above, reach - above], [draw.randint(0, 3), draw.randint(0, 3)]]
    tested = narrow(draw.randint(1, 40), kernel, dilation=dilation, padding=padding, activation="relu")
    input = [2, 8 * draw.randint(1, 9), draw.randint(1, 15), draw.randint(7, 35)]
    spec = spec_of(input, tested, dtype=draw.choice(["float16", "bfloat16"]))
    schedule = draw.choice([each for each in offered(spec, "sm_90") if each.tall])
    schedule = replace(schedule, splits=draw.randint(1, 3))
    verify(spec, "sm_90", schedule=schedule, batch=draw.randint(1, 7), sm_count=draw.randint(1, 5))


@pytest.mark.parametrize(
    "steps",
    [
        [narrow(16, 3)],
        [layer("slice", axis=2, start=0, stop=7), narrow(16, 3, padding=1)],
    ],
)
def test_samples_that_do_not_stack_are_not_tall(steps):
    assert not any(each.tall for each in offered(spec_of([4, 16, 9, 9], *steps), "sm_90"))


@pytest.mark.parametrize("name", ["resnet50_s3_3x3", "resnet50_s4_3x3", "deeplabv3_layer4_d4"])
def test_small_and_odd_pictures_ask_little_of_l2_and_fill_the_last_wave(name):
    result = lowered(layers.spec_of(ROWS[name]), "sm_90")
    (task,), (group,) = result.tasks, result.program.groups
    assert 2 * task.multiply_adds >= 130 * group_figures(task, group)[1]
    assert waves.shares(task, waves.bids_of(task)[0])[0] >= 0.95
