"""Named sizes on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convgen
from convgen.cli.options import input_shapes, named_sizes
from convgen.cli.pictures import prepare
from convgen.frontends.spec.header import Image as Preparation
from convgen.ir.named_sizes import NamedSize

NAMED = ("--input-shape", "1,3,height,width", "--size", "height=8", "--size", "width=4:8:64")


@pytest.fixture
def folder(cli):
    """It swaps the colours, and drops the last row."""
    keys = 'name = "c", out_channels = 3, kernel_size = [2, 1], bias = false, algorithm = "direct"'
    Path("swap.toml").write_text(f"input = [1, 3, 8, 8]\nlayers = [{{ op = 'conv', {keys} }}]\n")
    weight = np.zeros((3, 3, 2, 1), np.float32)
    weight[:, :, 0, 0] = np.eye(3)[::-1]
    np.savez("swap.npz", **{"c.weight": weight})
    done = cli("build", "swap.toml", "-w", "swap.npz", "-o", "out", *NAMED)
    assert done.status == 0 and "batch 1, height 8, width 8" in done.out, done.err
    return Path("out/swap")


@pytest.mark.parametrize("text", ["1,3,h,x", "[1, 3, 'h', \"x\"]", "1 x 3 x h x x", "(1, 3, h, x,)"])
def test_a_shape_as_people_type_it(text):
    assert input_shapes([text]) == [1, 3, "h", "x"]


def test_a_size_and_its_promises():
    assert named_sizes(["H = 5", "w=2:4:8:2", "d=:3:9"]) == {
        "h": {"typical": 5},
        "w": {"min": 2, "typical": 4, "max": 8, "multiple_of": 2},
        "d": {"typical": 3, "max": 9},
    }


def test_one_folder_runs_pictures_and_arrays_of_any_size(cli, folder):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 13, 3), np.uint8)
    Image.fromarray(pixels).save("in.png")
    assert cli("run", folder, "-i", "in.png", "-o", "out.png").status == 0
    np.testing.assert_array_equal(Image.open("out.png"), pixels[:-1, :, ::-1])
    np.save("in.npy", x := pixels.T.astype(np.float32))
    assert cli("run", folder, "-i", "in.npy", "-o", "out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), x[None, ::-1, :-1])

    Image.new("RGB", (65, 5)).save("wide.png")
    done = cli("run", folder, "-i", "wide.png")
    assert done.status == 2 and "width is 65, but it may be at most 64" in done.err


def test_a_named_side_beside_a_fixed_one_keeps_the_proportions(tmp_path):
    Image.new("RGB", (90, 30)).save(tmp_path / "line.png")
    picture = prepare(tmp_path / "line.png", Preparation(), (1, 1, 10, NamedSize("width", 8).size))
    assert picture.tensor.shape == (1, 1, 10, 30)


def test_a_folder_is_checked_renamed_and_built_again(cli, folder):
    done = cli("check", folder)
    assert done.status == 0 and "height 2, width 4" in done.out
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert cli("build", folder, "-o", "again").status == 0
    assert {path.name: path.read_bytes() for path in Path("again/swap").iterdir()} == before

    done = cli("build", folder, "--name", "other", "--size", "width=1:16:99", "--arch", "sm_90", "--json")
    assert json.loads(done.out)["sizes"]["width"] == {"typical": 16, "min": 1, "max": 99, "multiple_of": 1}
    x = np.arange(3 * 2 * 99, dtype=np.float32).reshape(1, 3, 2, 99)
    np.testing.assert_array_equal(convgen.load("generated/other")(x), x[:, ::-1, :-1])


def test_explain_names_the_shapes_and_counts_at_the_typical_size(cli, folder):
    named, fixed = (json.loads(cli("explain", source, "--json").out) for source in (folder, "swap.toml"))
    assert named["layers"][-1]["named_shape"] == [1, 3, "height - 1", "width"]
    assert named["sizes"]["width"]["max"] == 64 and named["rules"][0]["rule"] == "height - 1 >= 1"
    for layer in (*named["layers"], *fixed["layers"]):
        del layer["named_shape"]
    assert named["layers"] == fixed["layers"] and named["tensor_bytes"] == fixed["tensor_bytes"]
    assert cli("explain", folder, "--html", "page.html").status == 0
    for text in (cli("explain", folder).out, Path("page.html").read_text()):
        assert "1 x 3 x (height - 1) x width" in text and "from 4 to 64" in text
        assert "at batch 1, height 8, width 8" in text


def test_an_edit_keeps_the_size_parameters(cli, folder):
    source = folder / "swap.cu"
    source.write_text(source.read_text().replace("const Divisor OUTPUT_HEIGHT", "const int OUTPUT_HEIGHT"))
    assert "launch geometry no longer matches" in cli("check", folder).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "height"], "write NAME=TYPICAL"),
        (["--size", "height=4:8"], "write NAME=TYPICAL"),
        (["--size", "height=8,width=8"], "a --size for each name"),
        (["--size", "height=8", "--size", "height=9"], "given twice"),
        (["--size", "hieght=8"], "no input has a size called 'hieght'"),
        (["--size", "width=9:8:64"], "it must be at least 9"),
        (["--input-shape", "1x3xheightxwidth"], "as in 1,3,height,width"),
        (["--input-shape", "1,3,height,length", "--size", "length=0"], "sizes.length"),
    ],
)
def test_bad_sizes(cli, folder, options, message):
    done = cli("build", folder, *options)
    assert done.status == 2 and message in done.err
