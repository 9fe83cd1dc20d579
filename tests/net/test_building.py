"""`layout=`, `explain` and `build` on a net, beside the commands that do the same."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen import SpecError
from convgen.net.net import Net
from tests.export.test_folder import SPEC, WEIGHTS, X, contents, edit

TUNING = '{"version": 1, "layers": []}'
RELEASED = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture
def net(cli):
    Path("tiny.toml").write_text(SPEC)
    np.savez("w.npz", **WEIGHTS)
    return convgen.compile("tiny.toml", WEIGHTS, device="emulator")


@pytest.fixture
def edited(net):
    folder = net.build("first")
    edit(folder / "tiny.cu", "Floats<1> sum = {0.0f};", "Floats<1> sum = {1000.0f};")
    return folder


def load(folder):
    return convgen.load(folder, device="emulator")


def test_layout_overrides_the_source_at_every_size(net):
    first = convgen.compile("tiny.toml", WEIGHTS, layout="channels_first", device="emulator")
    for x in (X, X[:, :, :5]):
        assert first(x).flags.c_contiguous and not net(x).flags.c_contiguous
        np.testing.assert_array_equal(first(x), net(x))
    with pytest.raises(SpecError, match=r"layout.*channels_last"):
        convgen.compile("tiny.toml", layout="nhwc", device="emulator")


def test_the_commands_and_the_methods_give_the_same(cli, net):
    first = convgen.compile("tiny.toml", WEIGHTS, layout="channels_first", device="emulator")
    assert first.explain() == json.loads(
        cli("explain", "tiny.toml", "--layout", "channels_first", "--json").out
    )
    cli("build", "tiny.toml", "-w", "w.npz", "--layout", "channels_first", "--name", "other")
    assert first.build("mine", "other") == Path("mine/other")
    assert contents(Path("mine/other")) == contents(Path("generated/other"))
    assert load("mine/other").program.layout == "channels_first"
    assert "built in" in cli("check", "mine/other", "--layout", "channels_last").err


@pytest.mark.parametrize("name", ["size", "direct", "a_kernels"])
def test_a_renamed_folder_is_what_a_spec_of_that_name_gives(cli, name):
    Path("names.txt").write_text("cat\ndog\n")
    Path(f"{name}.toml").write_text(SPEC + 'image.labels = "names.txt"')
    Path(f"{name}.tuning.json").write_text(TUNING)
    net = convgen.compile(f"{name}.toml", device="emulator")
    Path(f"{name}.tuning.json").unlink()
    folder = net.build("out", "other")
    assert {"other.labels.txt", "other.tuning.json"} < set(contents(folder))
    assert cli("build", folder, "-o", "again").status == 0
    assert contents(Path("again/other")) == contents(folder)


@pytest.mark.parametrize("name", ["", "../up", "my net", "class", 7])
def test_a_bad_name_writes_nothing(cli, net, name):
    with pytest.raises(SpecError, match="name"):
        net.build("out", name)
    assert cli("build", "tiny.toml", "-o", "out", "--name", str(name)).status == 2
    assert not Path("out").exists()


def test_a_module_reaches_a_folder_with_the_weights_that_it_has_now(cli):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Conv2d(2, 3, 3).eval(), torch.randn(2, 2, 5, 5)
    net = convgen.compile(module, input=x.shape, layout=torch.channels_last, device="emulator")
    with torch.no_grad():
        module.bias += 1
        y = load(net.build("out", "mine"))(x)
        torch.testing.assert_close(y, module(x))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert "mine_run(" in Path("out/mine/mine.h").read_text()


@pytest.mark.parametrize("name", [None, "other"])
def test_an_edit_goes_along_and_stays_guarded(net, edited, name):
    copy = pickle.loads(pickle.dumps(load(edited))).build("second", name)
    assert load(copy)(X).min() > 900
    with pytest.raises(SpecError, match="was edited"):
        net.build("second", name)
    assert load(net.build("second", name, force=True))(X).min() < 0


def test_the_command_keeps_an_edit_or_stops(cli, edited):
    source = edited / "tiny.cu"
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    assert "keeps your edit" in cli("build", edited, "-o", "second", "--arch", "sm_80").out
    assert load("second/tiny")(X).min() > 900
    assert "was edited" in cli("build", edited, "-o", "first").err
    assert "was edited" in cli("build", edited, "-o", "third", "--arch", "sm_75").err
    assert cli("build", edited, "-o", "first", "--force").status == 0
    assert load(edited)(X).min() < 0


def test_explain_describes_an_edited_kernel(cli, edited):
    edit(edited / "tiny.cu", "Floats<1> sum", "__shared__ volatile int mine[8];\nmine[0] = 1;\nFloats<1> sum")
    report = json.loads(cli("explain", edited, "--json").out)
    assert report == load(edited).explain()
    assert report["groups"][0]["kernels"][0]["shared_bytes"] == 32


def test_explain_counts_nothing_for_a_group_that_this_version_does_not_make(net):
    (group,) = net.explain()["groups"]
    (foreign,) = Net(replace(net.compilation, pieces=()), "emulator", None).explain()["groups"]
    assert foreign == group | dict.fromkeys(
        ["multiply_adds", "least_bytes", "floor_us", "tensor_bytes", "l2_bytes", "estimated_us"]
    )


def test_a_released_folder_is_explained_and_renamed_with_its_own_kernels(cli):
    old = load(RELEASED / "sm_80/vocoder")
    assert [k["name"] for g in old.explain()["groups"] for k in g["kernels"]] == [k.name for k in old.kernels]
    inputs = [np.random.default_rng(0).standard_normal(node.shape) for node in old.spec.graph.inputs]
    np.testing.assert_equal(load(old.build("out", "voice"))(*inputs), old(*inputs))
