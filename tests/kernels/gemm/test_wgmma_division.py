"""How the wgmma family deals its steps out to blocks: stream-K, and steps that read only padding."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import layers, waves
from convgen.check import seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.choice import offered
from convgen.emulator import launching
from convgen.kernels.gemm.wgmma.product import problem_of
from convgen.kernels.gemm.wgmma.tiling import WgmmaSchedule, division_of
from convgen.nvrtc import compile_cuda
from convgen.program.target import TARGETS
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor
from tests.kernels.gemm.test_wgmma import ROWS, assert_clean_build, shape_of, transposed, wgmma
from tests.kernels.gemm.test_wgmma import offered as schedules_of
from tests.support import in_a_concat, layer, lowered, spec_of, verify

TURNS, HALVES = WgmmaSchedule(64, 32, 32, 3, 1, 2), WgmmaSchedule(128, 64, 32, 3, 0, 2)
DILATED = wgmma(32, [3, 2], padding=[7, 0], dilation=[7, 1])
PHASED = transposed(32, 3, stride=2, padding=1, output_padding=1)


@pytest.fixture
def five_sms(monkeypatch):
    monkeypatch.setitem(TARGETS, "sm_90", replace(TARGETS["sm_90"], sm_count=5))


def runner(spec, tiling):
    """The compilation, and a function that runs some of its five blocks."""
    result = lowered(spec, "sm_90", tiling)
    graph, binary = result.spec.graph, compile_cuda(result.device_code, "sm_90")
    weights = pack_weights(result.program, seeded_checkpoint(graph.stored_weights, graph.dtype))

    def run(blocks):
        device = EmulatedDevice(5, lambda _: blocks)
        return Executor(result.program, binary, weights, device).run_host(seeded_inputs(graph, None)), device

    return result, run


@pytest.mark.parametrize(
    ("tested", "tiling", "batch", "sm_count"),
    [
        (wgmma(72, 3, padding=1), HALVES, 5, 3),
        (wgmma(72, 3, padding=1), replace(TURNS, splits=5), 1, 13),
        (PHASED, TURNS, 2, 5),
    ],
)
def test_shared_tiles_with_a_residual(tested, tiling, batch, sm_count):
    result = verify(
        in_a_concat([1, 64, 9, 10], tested), "sm_90", schedule=tiling, batch=batch, sm_count=sm_count
    )
    assert any(counted.count("atom") for counted in result.counters)


@pytest.mark.parametrize(("batch", "sm_count"), [(1, 9), (3, 2), (4, 7)])
def test_a_workspace_for_fewer_blocks_than_there_are(five_sms, batch, sm_count):
    spec = spec_of([5, 32, 9, 10], wgmma(32, 3, padding=1))
    verify(spec, "sm_90", schedule=replace(TURNS, splits=4), batch=batch, sm_count=sm_count)


@pytest.mark.parametrize(("shape", "tested"), [([2, 64, 19, 28], DILATED), ([2, 64, 12, 10], PHASED)])
@pytest.mark.parametrize(("batch", "sm_count"), [(2, 5), (2, 4), (3, 5)])
def test_cuts_that_were_fitted_to_one_call_serve_any(five_sms, shape, tested, batch, sm_count):
    result = verify(spec_of(shape, tested), "sm_90", schedule=TURNS, batch=batch, sm_count=sm_count)
    assert "CUTS" in result.lowered.device_code


@pytest.mark.parametrize("rows", [14, 50])
def test_sums_do_not_depend_on_the_order_of_blocks(five_sms, monkeypatch, rows):
    """One block runs at a time, so none can wait for another."""
    monkeypatch.setattr(launching, "COHORT_LANES", 1)
    _, run = runner(
        spec_of([1, 32, rows, 9], wgmma(32, [3, 1], padding=[1, 0]), dtype="tfloat32"),
        replace(TURNS, splits=3),
    )
    (forwards, _), (backwards, _) = run([0, 1, 2, 3, 4]), run([4, 3, 2, 1, 0])
    assert np.isfinite(forwards["0"]).all()
    np.testing.assert_equal(forwards, backwards)


@pytest.mark.parametrize(
    ("shape", "tested", "tiling"),
    [
        ([2, 32, 19, 26], DILATED, TURNS),
        pytest.param([2, 32, 19, 26], DILATED, replace(TURNS, splits=1), marks=pytest.mark.slow),
        pytest.param([2, 64, 19, 28], DILATED, TURNS, marks=pytest.mark.slow),
        pytest.param([2, 64, 9, 10], PHASED, TURNS, marks=pytest.mark.slow),
    ],
)
def test_counted_steps_are_those_that_blocks_take(five_sms, shape, tested, tiling):
    result, run = runner(spec_of(shape, tested), tiling)
    taken = [run([block])[1].counters[0].count("wgmma.commit_group") / 4 for block in range(5)]
    assert taken == division_of(problem_of(result.tasks[0]), tiling).steps_by_block.tolist()


@pytest.mark.parametrize(
    ("shape", "tested", "tiling"),
    [
        ([2, 16, 400], wgmma(16, 3, padding=400, dilation=90, stride=2), replace(TURNS, splits=1)),
        ([2, 16, 3, 12, 11], wgmma(16, [3, 1, 2], padding=[1, 0, 1]), TURNS),
    ],
)
def test_steps_of_padding_are_skipped(shape, tested, tiling):
    """Some tiles of the first meet no input at all."""
    assert (
        "taps_inside" in verify(spec_of(shape, tested), "sm_90", schedule=tiling, batch=3).lowered.device_code
    )


def test_skipping_and_sharing_with_named_sizes():
    spec = spec_of([2, 64, "height", "width"], DILATED, sizes={"height": 19, "width": 26})
    sizes = [{"height": 1, "width": 2}, {"height": 23, "width": 12}]
    assert "taps_inside" in verify(spec, "sm_90", schedule=TURNS, sizes=sizes).lowered.device_code


def test_a_stored_split_whose_stages_leave_no_room_for_results():
    spec, tiling = spec_of([1, 128, 9, 9], wgmma(128, 3, padding=1)), WgmmaSchedule(128, 128, 64, 7, 1, 4)
    assert offered(lowered(spec, "sm_90").tasks[0], "wgmma", vars(tiling))
    verify(spec, "sm_90", schedule=tiling, sm_count=3)


@pytest.mark.parametrize("name", ["deeplabv3_layer4_d4", "deeplabv3_aspp_d24"])
def test_a_last_wave_that_is_nearly_empty_is_shared(name):
    task = waves.task_of(ROWS[name])
    assert waves.shares(task, waves.ranked(task, waves.Wgmma())[0])[0] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deeplabv3_aspp_d24", "cyclegan_up_256_128"])
def test_no_shared_tile_shape_spills(name):
    spec = layers.spec_of(ROWS[name] | {"batch": "3"}, algorithm="wgmma")
    spec["layers"].append(layer("gelu"))
    for tiling in {shape_of(each): each for each in schedules_of(spec) if each.splits > 1}.values():
        if tiling.tile_channels in (128, 160, 256):
            assert_clean_build(spec, tiling)
