"""Fused groups against their layers apart: at a first meeting, in the tuner and in a benchmark."""

import json
import re
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

import convgen
from benchmarks.families import EVERY_SAMPLE
from convgen.cli import app
from convgen.compiler.lowering.lower import lower
from convgen.measure import tune, vetting
from convgen.measure.agreement import compare, first_disagreement
from convgen.measure.rig import Rig
from convgen.measure.trial import choice_in, reference_of, trial_of
from convgen.runtime.gpu.device import open_gpu
from tests.measure.test_trials import SameProcess, unmet_gpu, written
from tests.quantized import quantize, quantized
from tests.standin.harness import net_of
from tests.standin.system import system
from tests.support import conv, layer, lowered, spec_of

standin = pytest.mark.standin
# Too wide in the middle for `narrow`, so that one family fuses it.
PAIR = spec_of((1, 16, 4, 4), conv(128, 1, name="a", activation="relu"), conv(16, 1, name="b"), name="tiny")


def trials_of(compilation):
    """Each fused group, and its plain form."""
    for piece, group in zip(compilation.pieces, compilation.program.groups, strict=True):
        if piece.task.is_fused:
            yield trial_of(piece, choice_in(group, piece), open_gpu(0)), reference_of(piece, open_gpu(0))


def in_this_process(patch):
    for user in ("measure.tuning_run", "cli.bench", "measure.vetting"):
        patch.setattr(f"convgen.{user}.Worker", SameProcess)
    patch.setattr("convgen.runtime.gpu.timing.ROUNDS", 1)


def tuned(path):
    done = CliRunner().invoke(app, ["tune", str(path), "--seconds=0", "--json"], catch_exceptions=False)
    return json.loads(done.stdout)["layers"]


@standin
def test_a_fused_group_meets_a_gpu_once_beside_its_layers_on_direct():
    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        in_this_process(patch)
        assert [len(net_of(PAIR).program.groups) for _ in range(2)] == [1, 1]
    assert system.ran == ["trial_pointwise_pair_0", "trial_direct_0", "trial_direct_1", "compare", "compare"]


@standin(writes_nothing="pointwise_pair")
@pytest.mark.parametrize("algorithm", ["auto", "pointwise_pair"])
def test_a_fused_group_that_disagrees_is_taken_apart(algorithm):
    unmet_gpu()
    spec = {**PAIR, "layers": [{**each, "algorithm": algorithm} for each in PAIR["layers"]]}
    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch)
        for _ in range(2):
            with pytest.warns(
                UserWarning, match="fused pointwise_pair kernel failed.*taken apart.*256 of 256"
            ):
                net = net_of(spec)
    assert system.ran.count("trial_pointwise_pair_0") == 1, "the verdict is cached"
    assert [group.layers for group in net.program.groups] == [("a",), ("b",)] and net.check()


@pytest.mark.slow
@standin(hangs="pointwise_pair")
def test_a_fused_group_that_hangs_is_taken_apart():
    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="taken apart.*did not end"):
        patch.setattr(vetting, "SECONDS", 20)
        assert len(net_of(PAIR).program.groups) == 2


@standin
def test_a_family_whose_fused_kernel_fails_keeps_its_others():
    spec = spec_of((1, 16, 5, 5), conv(16, 3, groups=16, algorithm="depthwise"), layer("global_avg_pool"))

    def fails_if_fused(ordinal, trial, reference, batch):
        return "planted" if len(reference.program.groups) > 1 else None

    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="fused depthwise kernel"):
        in_this_process(patch)
        patch.setattr(vetting, "compare", fails_if_fused)
        patch.setattr("convgen.compiler.driver.lower", partial(lower, fusing="most"))
        net = net_of(spec)
    assert [group.family for group in net.program.groups] == ["depthwise", "reduce"]


@standin
def test_every_result_that_a_group_stores_is_compared():
    layers = conv(16, 3, groups=16, name="a"), layer("global_avg_pool"), layer("mul", "a", "1")
    ((trial, reference),) = trials_of(lowered(spec_of((1, 16, 5, 5), *layers), fusing="most"))
    with Rig(gpu := open_gpu(0), trial) as rig, Rig(gpu, reference) as plain:
        actual, expected = rig.results(), plain.results()
        assert first_disagreement(gpu, actual, expected, reference.tolerance) is None
        for number in (2, 1):
            spoilt = actual[number - 1]
            gpu.write(spoilt.address, spoilt.dtype.store([9]).view(np.uint8))
            cause = first_disagreement(gpu, actual, expected, reference.tolerance)
            assert cause.startswith(f"in result {number} of 2, 1 of")


@standin
def test_a_group_that_random_data_fills_with_nans_is_compared_where_it_is_finite():
    layers = layer("sqrt"), conv(4, 1, groups=4, algorithm="direct")
    ((trial, reference),) = trials_of(lowered(spec_of((1, 4, 6, 6), *layers), fusing="most"))
    assert compare(0, trial, reference) is None
    assert "differ" in compare(0, replace(trial, weights=np.zeros_like(trial.weights)), reference)


@pytest.mark.slow
@standin(capabilities=(90,))
@pytest.mark.parametrize("sample", [s for s in EVERY_SAMPLE if len(s.layers) > 1], ids=lambda s: s.name)
def test_no_right_sample_is_taken_apart(sample):
    for trial, reference in trials_of(sample.lowered("sm_90")):
        assert compare(0, trial, reference, 1) is None


@standin
@pytest.mark.parametrize(("apart_us", "groups"), [(0.5, [("a",), ("b",)]), (2, [("a", "b")])])
def test_tune_times_a_fusion_against_its_tuned_layers_and_compile_obeys(tmp_path, apart_us, groups):
    path, raced = written(tmp_path, PAIR), []

    def final(ordinal, trials):
        raced.append([[(group.family, group.schedule) for group in t.program.groups] for t in trials])
        return [apart_us if len(trial.program.groups) > 1 else 1 for trial in trials]

    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch)
        patch.setattr(tune, "final", final)
        # So that a tuned layer is not on the cost model's choice.
        patch.setattr(tune, "ranked", lambda task, distrusted, ranked=tune.ranked: ranked(task)[-1:])
        a, b, both = (outcome["entry"] for outcome in tuned(path))
        net = convgen.compile(path)
    assert raced[-1][-1] == [(each["family"], each["schedule"]) for each in (a, b)]
    assert (both["family"], both["apart_us"]) == ("apart" if apart_us < 1 else "pointwise_pair", apart_us)
    assert [group.layers for group in net.program.groups] == groups
    assert all("tuning file" in group.reason for group in net.program.groups)


@standin(writes_nothing="pointwise_pair")
def test_tune_records_apart_where_every_fused_candidate_is_wrong(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch)
        *_, both = tuned(written(tmp_path, PAIR))
    assert both["entry"]["family"] == "apart" and len(both["rejected"]) == both["offered"] > 0


@standin
def test_bench_checks_a_fused_group_and_gives_it_one_line(tmp_path):
    path = written(tmp_path, {**PAIR, "layers": [*PAIR["layers"], layer("softmax", name="c")]})
    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch)
        done = CliRunner().invoke(app, ["bench", str(path), "--no-cudnn", "--groups"], catch_exceptions=False)
    assert re.search(r"^b +pointwise_pair +1 +[\d.]+ +a, b *$", done.stdout, re.MULTILINE), done.stdout


@pytest.mark.slow
@standin
def test_a_quantized_net_meets_a_gpu_and_is_tuned(tmp_path):
    unmet_gpu()
    layers = [
        quantize("x"),
        *quantized(conv(32, 3), "x", "a"),
        *quantized(conv(32, 1), "a", "b", result=None),
    ]
    spec = spec_of((1, 3, 6, 6), *layers, name="tiny")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        in_this_process(patch)
        net_of(spec)
        assert "compare" in system.ran
        outcomes = tuned(path := written(tmp_path, spec))
        assert outcomes and not any(outcome["rejected"] for outcome in outcomes)
        assert '"zero_points": ["input"]' in (tmp_path / "tiny.tuning.json").read_text()
        assert any("tuning file" in group.reason for group in convgen.compile(path).program.groups)
