"""benchmarks/gpu.sh from end to end on the stand-in driver, with tiny layers. Its times mean nothing."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import crowded, layers
from benchmarks.gpu.run import NOT_RUN
from convgen.program.target import target_named
from tests.quantized import quantize, quantized
from tests.standin import Card
from tests.support import conv, lowered, spec_of

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.sh"
# PyTorch for the CPU has nothing to race, and takes seconds to import.
NO_PYTORCH = "class cuda:\n    is_available = bool\n\n\nTensor = cuda\n"
# It gives its versions, and then never ends.
SLOW_PYTORCH = """
import sys, time, types
cuda, Tensor = types.SimpleNamespace(is_available=lambda: True), bool
sys.modules["convgen.measure.cudnn"] = types.SimpleNamespace(
    versions=dict, matrix_tflops=lambda *_: 1.0, race_pytorch=lambda *_: time.sleep(3600)
)
"""
# Each way takes a fixed time.
STEADY_PYTORCH = """
import sys, types
cuda, Tensor = types.SimpleNamespace(is_available=lambda: True), bool
times = {"separate": 4.0, "compiled": 3.0, "tensorrt": 1.0}
race = lambda gpu, ours, graph, ways: ({"convgen": 2.0} | {w: times[w] for w in ways if w in times}, {})
sys.modules["convgen.measure.cudnn"] = types.SimpleNamespace(
    versions=dict, matrix_tflops=lambda *_: 1.0, race_pytorch=race
)
"""
KEYS = {"card", "commit", "source_sha256", "arguments", "versions", "left_out_families"}


@pytest.fixture
def script(tmp_path, standin_variables):
    def run(card, names, *options, pytorch=NO_PYTORCH):
        # With a stride, `narrow` declines, whose kernel also has wgmma in its name.
        rows = [f"{name},dense,Tiny,conv,1,16,16,8x8,1x1,2x2,0x0,1x1,1,0x0" for name in names]
        (tmp_path / "layers.csv").write_text("\n".join([layers.SUITE.read_text().splitlines()[0], *rows]))
        (tmp_path / "torch.py").write_text(pytorch)
        variables = {
            "PYTHON": sys.executable,
            "PYTHONPATH": f"{tmp_path}{os.pathsep}{standin_variables['PYTHONPATH']}",
        }
        done = subprocess.run(
            [SCRIPT, *options, "--layers", "layers.csv", "--output", "."],
            cwd=tmp_path,
            env={**os.environ, **standin_variables, **card.variables(), **variables},
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
        (result,) = tmp_path.glob("stand-in-*.json")
        return done, json.loads(result.read_text())

    return run


def test_time_gives_a_checked_row(script):
    done, result = script(Card(), ["case_a"], "time", "--only", "case")
    (row,) = result["layers"]
    assert done.returncode == 0 and row["convgen_us"] > 0 and len(row["checked"]) == 2


@pytest.mark.slow
def test_the_commands_add_to_one_file_and_go_on_where_they_stopped(script):
    card, names = Card(), ["case_a", "case_b"]
    _, proven = script(card, names, "prove", "--only", "direct")
    checks = (f"direct{sizes}{arch}" for sizes in ("", "_named") for arch in ("", " for sm_75"))
    assert proven["first_contact"] == dict.fromkeys(checks, "ok")
    done, stopped = script(card, names, "time", "--only", "case", "--minutes", "0")
    assert done.returncode == 1 and [row["error"] for row in stopped["layers"]] == [NOT_RUN] * 2

    _, begun = script(card, names, "time", "--only", "case_a")
    done, result = script(card, names, "time", "--only", "case")
    assert done.returncode == 0 and "layers case_b [" in done.stdout and "case_a [" not in done.stdout
    assert result["layers"][0] == begun["layers"][0] and result["first_contact"] == proven["first_contact"]
    for row in result["layers"]:
        assert min(row["convgen_us"], row["direct_us"], row["floor_us"]) > 0 and len(row["checked"]) == 2
    assert min(result["ceilings"]["copy_gb_per_s"], result["ceilings"]["l2_gb_per_s"]) > 0
    assert result["named_over_fixed"]["case_a"]["ratio"] > 0 and result["named_sizes"][0]["checked"]
    assert result.keys() >= KEYS and result["runs"].keys() == {"prove", "time"}


@pytest.mark.slow
def test_nets_puts_the_headline_first_and_meets_each_rival_once(script, tmp_path):
    (tmp_path / "nets").mkdir()
    for name in ("other", "resnet50"):
        spec = spec_of((1, 16, 4, 4), conv(32, 1, activation="relu"), conv(16, 1))
        (tmp_path / f"nets/{name}.json").write_text(json.dumps(spec))

    def nets(*options):
        card = Card(writes_nothing="pointwise_pair")
        done, result = script(card, [], "nets", "--nets", "nets", *options, pytorch=STEADY_PYTORCH)
        return re.findall(r"^(\w+ \w+) \[", done.stdout, re.MULTILINE), done.stdout, result

    steps, said, _ = nets("--minutes", "0")
    assert not steps and "left for the next run: resnet50 separate" in said
    steps, said, result = nets()
    assert steps == ["resnet50 separate", "resnet50 compiled", "other separate", "other compiled"]
    assert result["nets_speedup"] == {"resnet50": 1.5, "other": 1.5} and "meets the aim of 1.5" in said
    assert all(list(row["failed_families"]) == ["fused pointwise_pair"] for row in result["nets"])
    (tmp_path / "tensorrt.py").touch()
    steps, said, result = nets()
    assert steps == ["resnet50 tensorrt", "other tensorrt"] and "over convgen's: 0.50, on 2" in said
    assert [(row["cudnn_us"], row["compiled_us"], row["tensorrt_us"]) for row in result["nets"]] == [
        (4, 3, 1)
    ] * 2


@pytest.mark.slow
def test_nets_holds_int8_against_our_own_float16(script, tmp_path):
    (tmp_path / "nets").mkdir()
    layers = {"resnet50": [conv(32, 1)], "resnet50_int8": [quantize("x"), *quantized(conv(32, 1), "x")]}
    for name, own in layers.items():
        (tmp_path / f"nets/{name}.json").write_text(json.dumps(spec_of((1, 32, 4, 4), *own)))
    done, result = script(Card(), [], "nets", "--nets", "nets", pytorch=STEADY_PYTORCH)
    assert done.returncode == 0 and "our time in float16 over int8's" in done.stdout
    assert list(result["nets_speedup"]) == ["resnet50"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defect", "cause"), [("faults", "ILLEGAL_ADDRESS"), ("hangs", "did not end within 20 s")]
)
def test_after_a_fault_or_a_hang_the_next_family_is_timed(script, defect, cause):
    card, options = Card((90,), **{defect: "_wgmma_"}), ("--only", "case", "--row-seconds", "20")
    done, result = script(card, ["case_a", "case_b"], "time", *options)
    assert done.returncode == 1 and result["left_out_families"] == ["wgmma"]
    for row in result["layers"]:
        assert row["families"] == ["implicit_gemm"] and row["convgen_us"] > 0
        assert cause in row["failed_families"]["wgmma"]
    assert "case_a: " in result["layers"][1]["failed_families"]["wgmma"], "it was not tried a second time"

    _, result = script(card, ["case_a"], "tune", *options, "--minutes", "0.3")
    (outcome,) = result["tuning"]
    assert outcome["entry"]["family"] != "wgmma" and not outcome["rejected"] and len(result["layers"]) == 2


@pytest.mark.slow
def test_a_hang_in_prove_or_tune_costs_one_wait(script):
    card = Card((90,), hangs="_wgmma_")
    _, result = script(card, ["case"], "prove", "--only", "wgmma", "gemm_one_step_int", "--row-seconds", "20")
    verdicts = result["first_contact"]
    assert verdicts["gemm_one_step_integers"] == "ok" and "did not end" in verdicts["wgmma_one_tile_integers"]
    assert verdicts["wgmma_split"] == "skipped: wgmma is left out"
    assert result["left_out_families"] == ["wgmma", "wgrad_wgmma"]

    script(card, [], "prove", "--only", "nothing", "--again")
    _, result = script(card, ["case_a", "case_b"], "tune", "--row-seconds", "20", "--minutes", "1")
    assert [len(outcome["rejected"]) for outcome in result["tuning"]] == [1, 0]
    assert all(outcome["entry"] for outcome in result["tuning"]) and result["left_out_families"] == ["wgmma"]


@pytest.mark.slow
def test_a_wrong_kernel_is_reported_and_never_timed(script):
    card = Card((90,), writes_nothing="_wgmma_")
    done, result = script(card, ["case"], "prove", "--only", "wgmma_one_tile_int")
    assert done.returncode == 1 and "elements differ" in result["first_contact"]["wgmma_one_tile_integers"]
    (row,) = script(card, ["case"], "time", "--only", "case")[1]["layers"]
    assert row["families"] == ["implicit_gemm"] and "differ from direct's" in row["failed_families"]["wgmma"]


@pytest.mark.slow
def test_a_rival_that_never_ends_leaves_our_time_and_takes_the_blame(script):
    done, result = script(
        Card(), ["case"], "time", "--only", "case", "--row-seconds", "15", pytorch=SLOW_PYTORCH
    )
    (row,) = result["layers"]
    assert row["convgen_us"] > 0 and row["cudnn_us"] is row["error"] is None
    assert "did not end" in row["pytorch_refused"]["every way"]
    assert done.returncode == 0 and not result["left_out_families"]


def test_crowded_samples_give_each_block_several_tiles_of_each_shape_in_the_suite():
    target, rows = target_named("sm_90"), layers.rows()
    samples = list(crowded.samples(rows, target, 132))
    groups = [group for row in rows for group in lowered(layers.spec_of(row), "sm_90").program.groups]
    picked = {(g.family, *g.schedule.items()) for g in groups if g.launches[0].is_persistent}
    assert {(sample.family, *sample.schedule.items()) for sample in samples} == picked
    for sample in samples:
        launch = sample.launch()
        assert launch.tiles(sample.batch) > 4 * launch.grid(batch=sample.batch, sm_count=132) >= 4 * 132
        assert "residual" in sample.planned()[0].task.operands
    tilings = [sample.schedule for sample in samples if sample.family == "wgmma"]
    assert {tiling["ping_pong"] for tiling in tilings} == {0, 1}
    assert max(tiling["tile_channels"] for tiling in tilings) == 256


# A step takes a fixed time, and one net's layers are wrong.
STEADY_STEPS = """
import sys, types
def check_layers(name, *others):
    from convgen.measure.bench import WrongResult
    if name == "convnext_tiny":
        raise WrongResult("a gradient differs")
race_steps = lambda name, device: {"convgen": 5.0, "cudnn": 6.0}
sys.modules["benchmarks.gpu.steps"] = types.SimpleNamespace(check_layers=check_layers, race_steps=race_steps)
"""


@pytest.mark.slow
def test_train_times_both_gradients_and_the_steps(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STEADY_STEPS)

    def train(*options):
        only = ("--only", "case", "training_steps")
        return script(Card(), ["case"], "train", *only, *options, pytorch=STEADY_PYTORCH)

    done, result = train("--minutes", "0")
    assert done.returncode == 1 and [row["error"] for row in result["weight_gradients"]] == [NOT_RUN]
    done, result = train()
    for table in ("input_gradients", "weight_gradients"):
        (row,) = result[table]
        assert row["checked"] and (row["convgen_us"], row["cudnn_us"]) == (2, 4)
    assert "on 2 of 2 gradients: 2.00, which meets" in done.stdout
    steps = [(row["convgen_us"], row["error"]) for row in result["training_steps"]]
    assert steps == [(5, None), (None, "a gradient differs")] and done.returncode == 1
