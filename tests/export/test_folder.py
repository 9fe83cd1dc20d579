import json
import random
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen import SpecError
from convgen.api import read_model
from convgen.checkpoint import load_checkpoint, pack_weights
from convgen.compiler.driver import lower_model
from convgen.export.folder import weights_packed_in
from convgen.program.target import target_named

SPEC = """input = [2, 8, 9, 9]
dtype = "float16"
layout = "channels_last"
layers = [{ name = "conv", op = "conv", out_channels = 8, kernel_size = 3, algorithm = "direct" }]
"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {"conv.weight": RANDOM.standard_normal((8, 8, 3, 3)), "conv.bias": RANDOM.standard_normal(8)}
X = RANDOM.standard_normal((3, 8, 9, 9))
FIRST_STATEMENT = "    const int index ="


@pytest.fixture
def folder(cli):
    Path("tiny.toml").write_text(SPEC)
    np.savez("w.npz", **WEIGHTS)
    assert cli("build", "tiny.toml").status == 0
    return Path("generated/tiny")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_folder_is_imported_and_runs_like_the_spec(folder):
    assert set(contents(folder)) == {"tiny.cu", "tiny.h", "__init__.py", "manifest.json"}
    np.save("x.npy", X)
    script = (
        "import numpy as np; from generated import tiny\n"
        "for _ in range(2): np.save('y.npy', tiny.load(weights='w.npz')(np.load('x.npy')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    net = convgen.compile("tiny.toml", WEIGHTS)
    np.testing.assert_array_equal(np.load("y.npy"), net(X))
    assert done.stderr.count("emulator") == (net.device == "emulator")


def test_packed_weights_travel_with_the_folder(cli, folder):
    assert cli("build", "tiny.toml", "--weights", "w.npz").status == 0
    assert cli("build", "tiny.toml").status == 0
    load = runpy.run_path(str(folder / "__init__.py"))["load"]
    np.testing.assert_array_equal(load(device="emulator")(X), load(WEIGHTS, device="emulator")(X))
    assert "pass --weights" in cli("build", "tiny.toml", "--dtype", "float32").err
    (folder / "tiny.weights").write_bytes(b"short")
    with pytest.raises(SpecError, match="not the weights"):
        load()


def test_the_same_spec_gives_the_same_bytes_anywhere(cli, folder):
    elsewhere = Path("dossier à part")
    elsewhere.mkdir()
    shutil.copy("tiny.toml", elsewhere)
    command = [sys.executable, "-m", "convgen", "build", "tiny.toml", "-o", "out"]
    subprocess.run(command, cwd=elsewhere, check=True, capture_output=True)
    assert cli("build", folder, "-o", "again").status == 0
    assert contents(elsewhere / "out/tiny") == contents(folder) == contents(Path("again/tiny"))


def test_a_tuning_file_travels_with_the_folder_while_the_spec_has_one(cli, folder):
    Path("tiny.tuning.json").write_text('{"version": 1, "layers": []}')
    assert cli("build", "tiny.toml").status == 0
    assert (folder / "tiny.tuning.json").read_text() == Path("tiny.tuning.json").read_text()
    Path("tiny.tuning.json").unlink()
    assert cli("build", "tiny.toml").status == 0
    assert not (folder / "tiny.tuning.json").exists()


def test_labels_travel_with_the_folder(cli):
    Path("names.txt").write_text("cat\ndog\n")
    Path("pets.toml").write_text('input = [1, 2]\nlayers = [{ op = "relu" }]\nimage.labels = "names.txt"')
    np.save("x.npy", [[0, 1]])
    assert cli("build", "pets.toml").status == 0
    Path("names.txt").unlink()
    assert "1.0000      1  dog" in cli("run", "generated/pets", "--input", "x.npy").out
    assert cli("build", "generated/pets", "-o", "again").status == 0
    assert contents(Path("again/pets")) == contents(Path("generated/pets"))


def test_an_output_folder_that_links_to_itself_is_refused(cli, folder):
    Path("loop").symlink_to("loop")
    assert "cannot write loop/tiny" in cli("build", "tiny.toml", "-o", "loop").err


def test_check_passes_until_the_kernel_is_edited_to_skip_a_block(cli, folder):
    assert cli("check", folder).status == 0
    edit(folder / "tiny.cu", FIRST_STATEMENT, "    if (blockIdx.x == 1) return;\n" + FIRST_STATEMENT)
    outcome = cli("check", folder, "--json", "--device", "emulator")
    assert outcome.status == 1
    assert "in the emulator; the first group to go wrong is 'conv'" in json.loads(outcome.out)["verdict"]


def test_an_edited_body_is_what_runs(folder):
    edit(folder / "tiny.cu", "Floats<1> sum = {0.0f};", "Floats<1> sum = {1000.0f};  // mine")
    (folder / "tiny.cu").write_bytes(
        b"\xef\xbb\xbf" + (folder / "tiny.cu").read_bytes().replace(b"\n", b"\r\n")
    )
    assert convgen.load(folder, WEIGHTS, device="emulator")(X).min() > 900


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("THREADS = 256", "THREADS = 128"),
        ("    int batch)", "    int extra, int batch)"),
        ("\ntiny_direct_0(", "\nrenamed("),
        ("#ifndef __CUDACC_RTC__", "#ifndef __CUDACC_RTC__\n#define cudaSuccess 1"),
    ],
)
def test_changed_launch_geometry_is_refused(cli, folder, old, new):
    edit(folder / "tiny.cu", old, new)
    outcome = cli("check", folder)
    assert outcome.status == 2 and "no longer matches the manifest" in outcome.err


def test_build_overwrites_no_edit_and_keeps_the_users_files(cli, folder):
    (folder / "notes.txt").write_text("mine")
    edit(folder / "tiny.cu", FIRST_STATEMENT, "    // mine\n" + FIRST_STATEMENT)
    before = contents(folder)
    outcome = cli("build", "tiny.toml")
    assert outcome.status == 2 and "tiny.cu was edited" in outcome.err
    assert contents(folder) == before
    assert cli("build", "tiny.toml", "--force").status == 0
    assert "// mine" not in (folder / "tiny.cu").read_text() and (folder / "notes.txt").read_text() == "mine"


def test_build_overwrites_no_file_that_it_did_not_write(cli, folder):
    Path("src/tiny").mkdir(parents=True)
    Path("src/tiny/__init__.py").write_text("mine = 1")
    assert cli("build", "tiny.toml", "-o", "src").status == 2
    assert contents(Path("src/tiny")) == {"__init__.py": b"mine = 1"}


def test_build_leaves_the_folder_and_the_users_files_in_place(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with open("build.json", "w") as log:
        print(cli("build", "../../tiny.toml", "-o", "..", "--json").out, file=log)
    assert json.loads(Path("build.json").read_text())["arch"] == "sm_80"
    assert Path.cwd().name == "tiny" and len(contents(Path())) == 5


def test_build_never_takes_a_users_labels_for_its_own_copy(cli):
    Path("pets").mkdir()
    Path("pets/pets.labels.txt").write_text("cat\ndog\n")
    for labels in ('image.labels = "pets.labels.txt"', ""):
        Path("pets/pets.toml").write_text('input = [1, 2]\nlayers = [{ op = "relu" }]\n' + labels)
        assert cli("build", "pets/pets.toml", "-o", ".").status == 0
    assert Path("pets/pets.labels.txt").read_text() == "cat\ndog\n"


def test_a_folder_that_is_built_again_keeps_its_weights_and_its_arch(cli, folder):
    assert "not written" in cli("build", folder, "-o", "bare").out
    assert cli("build", "tiny.toml", "--arch", "sm_90", "--weights", "w.npz").status == 0
    before = contents(folder)
    assert cli("build", folder).status == 0
    report = json.loads(cli("build", folder, "-o", "other", "--json").out)
    assert contents(Path("other/tiny")) == contents(folder) == before
    assert Path(report["weights_file"]).stat().st_size == report["weights_bytes"]
    assert json.loads(cli("explain", folder, "--json").out)["arch"] == "sm_90"

    wider = ("build", folder, "-o", "wide", "--dtype", "float32")
    assert "packed for other kernels; pass --weights" in cli(*wider).err
    assert json.loads(cli(*wider, "--force", "--json").out)["weights_file"] is None


@pytest.mark.parametrize(
    ("built", "arch"),
    [("sm_80/classifier", "sm_90"), ("sm_90/classifier", "sm_75"), ("sm_80/vocoder", "sm_90")],
)
def test_released_weights_are_laid_out_again_as_the_checkpoint_would_be(built, arch):
    released = Path(__file__).parents[1] / "released/0.1.0"
    compilation = lower_model(read_model(released / built), None, target_named(arch))
    spec, program = compilation.spec, compilation.program
    checkpoint = load_checkpoint(released / f"specs/{program.name}.npz", spec.graph.stored_weights)
    assert (
        weights_packed_in(released / built, program).tobytes() == pack_weights(program, checkpoint).tobytes()
    )


def test_build_does_not_vouch_for_damaged_weights(cli, folder):
    assert cli("build", "tiny.toml", "--weights", "w.npz").status == 0
    (folder / "tiny.weights").write_bytes(b"damaged")
    assert "not the weights" in cli("build", "tiny.toml").err


def test_a_manifest_from_a_newer_release_says_so(folder):
    edit(folder / "manifest.json", '"version": 3', '"version": 4')
    with pytest.raises(SpecError, match="newer convgen"):
        convgen.load(folder)


def test_a_mangled_manifest_fails_only_with_a_spec_error(folder):
    text, dice = (folder / "manifest.json").read_text(), random.Random(0)
    tokens = list(re.finditer(r'\d+|"[^"]*"|[{}\[\],]', text))
    for _ in range(300):
        token = dice.choice(tokens)
        other = dice.choice(["77", "null", '"x"', "[]", "{}", "", "[" * 2000, "\0"])
        (folder / "manifest.json").write_text(text[: token.start()] + other + text[token.end() :])
        with pytest.raises(SpecError, match=r"manifest\.json"):
            convgen.load(folder)
