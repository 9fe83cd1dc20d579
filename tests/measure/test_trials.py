"""Comparing with `direct` on the GPU: the comparison itself, a first meeting, tuning and the worker."""

import json
import os
import re
import time
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from operator import call

import numpy as np
import pytest
import tomli_w
from typer.testing import CliRunner

import convgen
from benchmarks.first_contact import unvetted
from benchmarks.layers import with_open_axes
from convgen import api
from convgen.cli import app
from convgen.compiler.lowering.choice import candidates
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.tuning import Entry, Tuning, key_of
from convgen.frontends.spec.build import build_spec
from convgen.ir.dtypes import DType
from convgen.measure import bench, tune, vetting
from convgen.measure.agreement import disagreement
from convgen.measure.ceilings import Ceilings
from convgen.measure.rig import Result
from convgen.measure.trial import DIRECT, comparable
from convgen.measure.worker import Worker
from convgen.program.target import PORTABLE
from convgen.runtime.gpu.device import open_gpu
from tests.standin.harness import assert_right, net_of, values
from tests.standin.system import system
from tests.support import conv, layer, spec_of

standin = pytest.mark.standin
GEMM = spec_of((1, 16, 4, 4), conv(16, 1, algorithm="implicit_gemm"), name="tiny")
MEETING = ["trial_implicit_gemm_0", "trial_direct_0", "compare", "compare"]


class SameProcess(Worker):
    """Starting a process takes a second, and only a hang or a fault needs one."""

    calls = 0

    def call(self, seconds, function, *arguments):
        SameProcess.calls += 1
        return function(*arguments)


def unmet_gpu():
    """Verdicts are cached by the card's name, and kernels are not."""
    open_gpu(0).card += f" {time.time_ns()}"


def written(folder, spec):
    (path := folder / "spec.toml").write_text(tomli_w.dumps(spec))
    return path


@standin
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16])
def test_one_wrong_element_or_nan_disagrees_and_rounding_does_not(dtype):
    gpu, memory = open_gpu(0), values(shape=(3, 5, 80), dtype=dtype.numpy)
    memory[:, :, 70:] = np.nan  # a concat's other part, which nothing wrote

    def verdict(*buffers):
        with ExitStack() as owned:
            results = []
            for buffer in buffers:
                results.append(Result(gpu.allocate(buffer.nbytes), (3, 70, 5), (400, 1, 80), dtype))
                owned.callback(gpu.free, results[-1].address)
                gpu.write(results[-1].address, buffer.view(np.uint8))
            return disagreement(gpu, *results)

    assert verdict((memory.view(f"u{dtype.bytes}") + 1).view(dtype.numpy), memory) is None
    for wrong in (memory[-1, -1, 69].astype(np.float32) + 0.05, np.nan, np.inf):
        actual = memory.copy()
        actual[-1, -1, 69] = wrong
        assert re.fullmatch("1 of 1,050 elements differ .* at offset 1,189", verdict(actual, memory))
    assert verdict(actual, actual).startswith("1 of 1,050")
    unwritten = np.full_like(memory, np.nan)
    assert verdict(unwritten, unwritten).startswith("1,050 of 1,050")


def test_a_worker_is_replaced_after_an_error_a_hang_or_a_crash():
    with Worker() as worker:
        first = worker.call(60, os.getpid)
        assert worker.call(60, os.getpid) == first
        with pytest.raises(RuntimeError, match="invalid literal"):
            worker.call(60, int, "x")
        assert worker.call(60, os.getpid) != first
        with pytest.raises(convgen.KernelFault, match="did not end within"):
            worker.call(0.1, time.sleep, 600)
        with pytest.raises(convgen.KernelFault, match="died with status 3"):
            worker.call(60, os._exit, 3)


@standin
def test_a_kernel_meets_a_gpu_once_and_never_inside_a_call_or_for_a_folder(tmp_path):
    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(vetting, "Worker", SameProcess)
        CliRunner().invoke(app, ["build", str(written(tmp_path, GEMM)), "-o", str(tmp_path)])
        api.load(tmp_path / "tiny")
        assert not system.ran
        net = net_of(GEMM)
        assert system.ran == MEETING
        net_of(GEMM), net_of({**GEMM, "name": "twin"})
        assert system.ran == MEETING
        net(values(shape=(1, 16, 5, 3)))
        assert not any(name.startswith("trial") for name in system.ran[len(MEETING) :])


@standin(writes_nothing="implicit_gemm")
def test_a_kernel_that_disagrees_gives_way_to_the_next_family():
    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vetting, "Worker", SameProcess)
        for _ in range(2):
            with pytest.warns(UserWarning, match=r"the implicit_gemm kernel failed on Stand-in.*256 of 256"):
                net = net_of({**GEMM, "dtype": "float32"})  # which `narrow` does not take
    assert system.ran == MEETING, "the verdict is cached"
    (group,) = net.program.groups
    assert group.family == "direct" and "not implicit_gemm: it failed on this GPU" in group.reason
    assert_right(net, x := values(shape=GEMM["input"]), net(x))


@standin(faults="implicit_gemm")
def test_a_kernel_that_faults_at_its_first_meeting_leaves_this_process_unharmed():
    unmet_gpu()
    with pytest.warns(UserWarning, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        net = net_of(GEMM)
    assert net.check()


@standin
def test_a_convolution_inside_a_net_is_tried_alone_with_its_residual_and_its_concat():
    inner = {"algorithm": "implicit_gemm", "activation": "relu"}
    spec = spec_of(
        (2, 16, 3, 3),
        conv(16, 1, name="a", **inner),
        conv(16, 1, name="b", algorithm="implicit_gemm"),
        layer("add", "b", "input", name="sum"),
        layer("concat", "a", "sum"),
    )
    measured = bench.measure(subject := bench.prepare(unvetted(spec)), Ceilings(1.0), call)
    assert len(subject.pairs) == len(measured.checked) == 2
    assert measured.convgen_us > 0 and measured.direct_us is measured.cudnn_us is None
    assert [(kernel.family, kernel.us > 0) for kernel in measured.kernels] == [("implicit_gemm", True)] * 2


@standin(writes_nothing="implicit_gemm")
def test_a_wrong_result_is_never_timed():
    with pytest.raises(bench.FamilyFailure, match=r"implicit_gemm kernel failed.*differ from direct's"):
        bench.measure(bench.prepare(unvetted(GEMM)), Ceilings(1.0), call)
    assert not system.calls["cuEventElapsedTime"]


def test_the_summary_names_losses_and_failures():
    rows = [
        bench.Measurement("won", 1, 4, bare_us=2, failed_families={"wgmma": "wrong"}),
        bench.Measurement("lost", 4, 1),
        bench.Measurement("bad", error="hung"),
    ]
    assert bench.summary(rows) == [
        "geometric mean of cuDNN's time over convgen's: 1.00, on 2 of 3 rows; "
        "with no bias or activation on cuDNN's side: 2.00, on 1",
        "slower than cuDNN on 1: lost (0.25x)",
        "FAILED won on wgmma: wrong",
        "FAILED bad: hung",
    ]


@standin(writes_nothing="implicit_gemm")
def test_the_tuner_rejects_a_wrong_candidate_however_fast():
    (piece,) = comparable(pieces_of(build_spec(GEMM).graph, PORTABLE))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune, "ranked", lambda task, distrusted, ranked=tune.ranked: [ranked(task)[0], DIRECT])
        (outcome,) = tune.tune([piece], open_gpu(0), 0, SameProcess())
    assert (outcome.entry.family, outcome.entry.untuned_us, len(outcome.rejected)) == ("direct", None, 1)


@standin
def test_tune_saves_the_fastest_and_compile_uses_it(tmp_path):
    path = written(tmp_path, GEMM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("convgen.measure.tuning_run.Worker", SameProcess)
        patch.setattr(vetting, "Worker", SameProcess)
        # The model's choice is made the slower one: the stand-in's clock counts instructions.
        patch.setattr(
            tune, "ranked", lambda task, distrusted, ranked=tune.ranked: [ranked(task)[n] for n in (-1, 0)]
        )
        patch.setattr("convgen.runtime.gpu.timing.ROUNDS", 1)
        done = CliRunner().invoke(app, ["tune", str(path), "--json"], catch_exceptions=False)
        (group,) = convgen.compile(path).program.groups
    (outcome,) = json.loads(done.stdout)["layers"]
    assert outcome["timed"] == 2 and outcome["entry"]["us"] < outcome["entry"]["untuned_us"]
    assert group.schedule == outcome["entry"]["schedule"] and "tuning file" in group.reason


@standin
def test_bench_and_doctor_report_as_text_and_as_json(tmp_path):
    path = str(written(tmp_path, GEMM))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("convgen.cli.bench.Worker", SameProcess)
        patch.setattr(vetting, "Worker", SameProcess)
        patch.setattr("convgen.runtime.gpu.timing.ROUNDS", 1)
        text, data = (
            CliRunner().invoke(app, ["bench", path, "--no-cudnn", *more]) for more in ([], ["--json"])
        )
    (row,) = json.loads(data.stdout)["layers"]
    assert min(row["convgen_us"], row["direct_us"], row["floor_us"]) > 0 and row["error"] is None
    assert f"{row['convgen_us']:.1f}" in text.stdout and "implicit_gemm" in text.stdout
    findings = json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)["findings"]
    assert [f["status"] for f in findings if f["subject"].startswith("cuda:")] == ["ok", "ok"]


@standin(version=12080)
def test_doctor_gives_the_remedy_for_an_old_driver():
    done = CliRunner().invoke(app, ["doctor"])
    assert done.exit_code == 1 and "install a driver for CUDA 13.0" in done.stdout


@standin(capabilities=())
def test_with_no_gpu_doctor_passes_and_nothing_is_timed(tmp_path):
    assert CliRunner().invoke(app, ["doctor"]).exit_code == 0
    for command in ("bench", "tune"):
        error = CliRunner().invoke(app, [command, str(written(tmp_path, GEMM))]).exception
        assert isinstance(error, convgen.DeviceError) and "needs a GPU" in str(error)


@pytest.mark.slow
@standin
def test_attention_is_tuned_against_its_plain_kernel_and_compile_uses_the_entry(tmp_path):
    inputs = {"q": [1, 9, 16], "k": [1, 40, 16], "v": [1, 40, 16]}
    spec = {"name": "tiny", "inputs": inputs, "dtype": "bfloat16", "layers": [layer("attention", *inputs)]}
    path = written(tmp_path, spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("convgen.measure.tuning_run.Worker", SameProcess)
        patch.setattr(vetting, "Worker", SameProcess)
        patch.setattr("convgen.runtime.gpu.timing.ROUNDS", 1)
        done = CliRunner().invoke(
            app, ["tune", str(path), "--seconds", "0", "--json"], catch_exceptions=False
        )
        (group,) = convgen.compile(path).program.groups
    (outcome,) = json.loads(done.stdout)["layers"]
    assert outcome["offered"] > 1 and not outcome["rejected"]
    assert group.family == "attention" and "tuning file" in group.reason


@standin
def test_a_net_with_named_sizes_meets_a_gpu_and_is_tuned_at_the_typical_ones(tmp_path):
    path = written(tmp_path, with_open_axes(GEMM))
    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr("convgen.measure.tuning_run.Worker", SameProcess)
        patch.setattr(vetting, "Worker", SameProcess)
        patch.setattr("convgen.runtime.gpu.timing.ROUNDS", 1)
        convgen.compile(path)
        assert system.ran == MEETING
        done = CliRunner().invoke(app, ["tune", str(path), "--seconds=0", "--json"], catch_exceptions=False)
        (group,) = convgen.compile(path).program.groups
    entry = json.loads(done.stdout)["layers"][0]["entry"]
    assert entry["task"]["input"]["shape"] == [16, 4, 4] and entry["named_sizes"]
    assert "tuning file" in group.reason


def test_a_schedule_that_was_tuned_for_fixed_sizes_serves_named_ones_only_if_they_offer_it():
    spec = spec_of((1, 32, 64), conv(32, 3, padding=1, groups=32), layout="channels_first")
    fixed, named = (pieces_of(build_spec(s).graph, PORTABLE)[0].task for s in (spec, with_open_axes(spec)))
    on_offer = [(choice.family, choice.schedule) for choice in candidates(named)]
    found = {(choice.family, choice.schedule) in on_offer: choice for choice in candidates(fixed)}
    for is_offered in (True, False):
        choice, notes = found[is_offered], {"layer": "0", "card": "", "us": 1, "untuned_us": 1}
        entry = Entry(
            **key_of(fixed)._asdict(), family=choice.family.name, schedule=asdict(choice.schedule), **notes
        )
        assert "tuning file" in Tuning([entry]).choose(fixed).reason
        assert ("tuning file" in Tuning([entry]).choose(named).reason) == is_offered
