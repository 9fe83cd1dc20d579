import errno
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convgen import SpecError, __version__
from convgen.cli import pictures
from convgen.cli.run_files import read_labels
from convgen.frontends.spec.header import Image as Preparation

SPECS = Path(__file__).parents[2] / "specs"
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
GREY = PIXELS[..., 0]


def write_spec(*layers, input="[1, 3, 12, 16]", more=""):
    Path("net.toml").write_text(f"input = {input}\nlayers = [{', '.join(layers)}]\n{more}")
    return "net.toml"


def test_a_bad_spec_exits_2_with_file_layer_key_and_remedy(cli):
    write_spec('{ name = "stem", op = "conv", out_channels = 4, kernal_size = 3 }')
    done = subprocess.run(
        [sys.executable, "-m", "convgen", "build", "net.toml"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert (
        done.stderr
        == "error: net.toml: layer 'stem': key 'kernal_size': unknown; did you mean 'kernel_size'?\n"
    )
    assert not Path("generated").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check absent.toml", "absent.toml: No such file"),
        ("check x.npy", "give a .toml spec"),
        ("run net.toml --input x.npz", ".npy file of its own"),
        ("check .", "manifest.json"),
        ("check net.toml --arch sm_1", "unknown arch"),
        ("check net.toml --input-shape big", "write sizes as in"),
        ("check net.toml --input-shape mask=1,3", "no input 'mask'"),
        ("check net.toml --batch 100000000000000", "out of host memory"),
        ("build net.toml -o net.toml", "cannot write"),
        ("explain net.toml --html net.toml", "ends in .html"),
        ("run net.toml --input absent.png", "absent.png"),
        ("run net.toml --input net.toml", "as a picture"),
        ("run net.toml --input objects.npy", "objects.npy"),
        ("run net.toml --input x.npy -o x.npy", "is read by this run"),
        ("run net.toml --input x.npy -o y.txt", ".npy or .npz"),
        ("run net.toml --input x.npy -o absent/y.npy", "no folder"),
        ("run net.toml --input x.npy --input x.npy", "once for each"),
        ("run net.toml --input x.npy --labels absent.txt", "class names"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(cli, arguments, message):
    write_spec('{ op = "relu" }')
    np.save("x.npy", np.zeros((1, 3, 12, 16)))
    np.save("objects.npy", np.array([None]))
    outcome = cli(*arguments.split())
    assert outcome.status == 2 and message in outcome.err


def test_run_on_arrays(cli):
    x = np.random.default_rng(0).standard_normal((3, 12, 16)).astype(np.float32)
    np.save("x é.npy", x)
    assert cli("run", write_spec('{ op = "relu" }'), "--input", "x é.npy", "-o", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), np.maximum(x, 0)[None])


def test_run_prints_the_top_classes_by_name(cli):
    Image.new("RGB", (40, 30), (10, 250, 100)).save("green.png")
    Path("colours.txt").write_bytes(b"\xef\xbb\xbfred\r\n[green]\r\nblue\r\n")
    spec = write_spec(
        '{ op = "global_avg_pool" }', '{ op = "flatten" }', more='[image]\nlabels = "colours.txt"'
    )
    (top,) = json.loads(cli("run", spec, "--input", "green.png", "--json").out)["outputs"]["1"]["top"]
    assert [entry["label"] for entry in top] == ["[green]", "blue", "red"]
    assert "0.9804      1  [green]" in cli("run", spec, "--input", "green.png").out


def test_run_adds_a_missing_batch_at_any_size_and_prints_a_small_result(cli):
    np.save("x.npy", np.eye(3)[1].reshape(3, 1, 1))
    layers = '{ op = "global_avg_pool" }', '{ op = "flatten" }', '{ op = "argmax" }'
    assert cli("run", write_spec(*layers), "--input", "x.npy").out == "2: 1 int32\n[1]\n"


def test_run_writes_outputs_of_any_name(cli):
    np.save("x.npy", np.full((1, 3, 12, 16), -1))
    spec = write_spec('{ name = "file", op = "relu" }', more='outputs = ["file", "input"]')
    assert cli("run", spec, "--input", "x.npy", "-o", "y.npz").status == 0
    with np.load("y.npz") as saved:
        assert {name: y.max() for name, y in saved.items()} == {"file": 0, "input": -1}


def test_a_result_that_cannot_be_encoded_leaves_the_earlier_file(cli):
    Image.fromarray(PIXELS).save("in.png")
    Path("y.xbm").write_text("earlier")
    assert cli("run", write_spec('{ op = "relu" }'), "--input", "in.png", "-o", "y.xbm").status == 2
    assert Path("y.xbm").read_text() == "earlier"


@pytest.mark.parametrize("command", ["run net.toml --input x.npy -o y.npy", "explain net.toml --html y.html"])
def test_a_full_disk_leaves_the_earlier_file(cli, monkeypatch, command):
    def fill_the_disk(path, content):
        path.write_text("cut short")
        raise OSError(errno.ENOSPC, "No space left on device")

    write_spec('{ op = "relu" }')
    np.save("x.npy", np.zeros((1, 3, 12, 16)))
    assert cli(*command.split()).status == 0
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    outcome = cli(*command.split())
    assert outcome.status == 2 and "No space left" in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("a.txt", "cat\r\ndog \r\n\r\n \r\n"),
        ("a.json", '["cat", "dog"]'),
        ("a.json", '{"id2label": {"1": "dog", "0": "cat"}}'),
        ("a.json", '{"cat": 0, "dog": 1}'),
        ("a.json", '{"0": ["n01", "cat"], "1": ["n02", "dog"]}'),
    ],
)
def test_labels_as_people_save_them(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    assert read_labels(file, tmp_path, [2]) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.txt", "background\ncat\ndog", "names 3 classes from 0, but the net has 2"),
        ("a.txt", "cat,dog", "names 1 classes"),
        ("a.json", '{"1": "cat", "2": "dog"}', "names 2 classes from 1"),
        ("a.json", "[" * 5000, "cannot read class names"),
    ],
    ids=["background", "commas", "from 1", "deep"],
)
def test_labels_that_would_misname_the_classes_are_refused(tmp_path, file, text, cause):
    (tmp_path / file).write_text(text)
    with pytest.raises(SpecError, match=cause):
        read_labels(file, tmp_path, [2])


def test_version_and_short_help(cli):
    assert cli("--version").out == f"convgen {__version__}\n"
    assert "--weights" in cli("run", "-h").out


def test_a_path_that_the_terminal_cannot_show_is_escaped(cli, monkeypatch):
    monkeypatch.setattr(
        sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    )
    assert cli("build", write_spec('{ op = "relu" }'), "-o", "é").status == 0
    assert terminal.buffer.getvalue().startswith(rb"wrote \xe9/net")


def test_run_writes_a_picture_of_labels(cli):
    Image.fromarray(PIXELS).save("in.png")
    assert cli("run", write_spec('{ op = "argmax" }'), "--input", "in.png", "-o", "labels.png").status == 0
    np.testing.assert_array_equal(Image.open("labels.png"), PIXELS.argmax(2))


def test_run_draws_boxes(cli):
    Image.new("RGB", (100, 100)).save("black.png")
    np.savez("w.npz", **{"grid.value": np.reshape([0.5, 0.5, 0.5**0.5, 0.5**0.5, 0.9, 0, 1], (7, 1, 1))})
    layers = [
        '{ name = "grid", op = "constant", shape = [7, 1, 1] }',
        '{ op = "yolo_decode", boxes_per_cell = 1, classes = 2 }',
        '{ name = "boxes", op = "nms", max_boxes = 3 }',
    ]
    outcome = cli("run", write_spec(*layers), "-w", "w.npz", "-i", "black.png", "-o", "boxes.png", "--json")
    ((box,),) = json.loads(outcome.out)["outputs"]["boxes"]["boxes"]
    assert box["class"] == 1 and box["box"] == pytest.approx([0.25, 0.25, 0.75, 0.75])
    drawn = np.asarray(Image.open("boxes.png")).any(2)
    assert drawn[74, 30:70].all() and not drawn[60, 30:70].any()
    Path("names.txt").write_text("a heading\ncat\ndog\n")
    assert (
        "no heading" in cli("run", "net.toml", "-w", "w.npz", "-i", "black.png", "--labels", "names.txt").err
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('["cat", null]', "class 1 is not text"),
        ('[{"name": "cat"}, {"name": "dog"}]', "class 0 is not text"),
        ('{"0": "cat", "1": "dog", "note": ""}', "'note' is no class number"),
    ],
)
def test_labels_that_are_no_names_are_refused(tmp_path, text, cause):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(SpecError, match=cause):
        read_labels("names.json", tmp_path, [2])


def test_the_edge_filter_turns_a_picture_into_its_edges(cli):
    step = np.zeros((10, 14), np.uint8)
    step[:, 7:] = 100
    Image.fromarray(step).save("step.png")
    arguments = ("--weights", SPECS / "edges.npz", "--input", "step.png", "-o", "edges.png")
    assert cli("run", SPECS / "edges.toml", *arguments).status == 0
    np.testing.assert_array_equal(Image.open("edges.png"), np.tile([0] * 6 + [200] * 2 + [0] * 6, (10, 1)))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("save", "clean"),
    [
        (Image.fromarray(GREY).save, GREY),
        (Image.fromarray(GREY).convert("LA").save, GREY),
        (Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY),
        (Image.fromarray(PIXELS).convert("RGBA").save, PIXELS),
        (Image.fromarray(PIXELS).quantize(256).save, PIXELS),
        (Image.new("RGBA", (16, 12), (9, 9, 9, 0)).save, np.full_like(PIXELS, 255)),
        (rotated, PIXELS),
    ],
    ids=["grey", "grey and alpha", "16-bit", "RGBA", "paletted", "transparent", "rotated"],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_pictures_as_people_save_them(tmp_path, save, clean, channels):
    save(tmp_path / "été 1.PNG")
    Image.fromarray(clean).convert("RGB").save(tmp_path / "clean.png")
    how = Preparation(resize=9, crop=8, mean=0.5, std=0.25)
    saved, wanted = (
        pictures.prepare(tmp_path / f, how, (1, channels, 8, 8)) for f in ("été 1.PNG", "clean.png")
    )
    np.testing.assert_array_equal(saved.tensor, wanted.tensor)


def test_a_truncated_picture_is_refused(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    with pytest.raises(SpecError, match=r"cut\.png"):
        pictures.prepare(tmp_path / "cut.png", Preparation(), (1, 3, 8, 8))


def test_explain_reports_each_layer_and_its_kernel(cli):
    conv = '{ name = "c", op = "conv", out_channels = 4, kernel_size = 3, stride = 2, algorithm = "direct" }'
    report = json.loads(cli("explain", write_spec(conv, '{ op = "relu" }'), "--json").out)
    _, layer, relu = report["layers"]
    assert layer["shape"] == [1, 4, 5, 7]
    assert (layer["parameters"], layer["multiply_adds"]) == (4 * 27 + 4, 4 * 35 * 27)
    assert layer["least_bytes"] == 4 * (3 * 12 * 16 + 4 * 35 + 4 * 27 + 4)
    assert layer["receptive_field"] == {"size": [3, 3], "jump": [2, 2], "offset": [1, 1]}
    group = report["groups"][relu["group"]]
    assert (group["layers"], group["family"]) == (["c", "1"], "direct") and group["kernels"][0][
        "registers"
    ] > 0
    assert "size 3, jump 2, offset 1" in cli("explain", "net.toml").out


def test_the_page_stands_alone_and_names_stay_text(cli):
    name = "<script>alert(1)</script>"
    spec = write_spec(
        f'{{ name = "{name}", op = "conv", out_channels = 4, kernel_size = 3, algorithm = "direct" }}'
    )
    assert cli("explain", spec, "--html", "net.html").status == 0
    tags, links, texts = set(), [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for key, value in attributes if key in ("href", "src"))

        def handle_data(self, text):
            texts.append(text.strip())

    Reader().feed(Path("net.html").read_text(encoding="utf-8"))
    assert "script" not in tags and {"svg", "polyline", "pre"} <= tags
    assert all(link.startswith("#") for link in links)
    assert name in texts and any("__global__" in text for text in texts)
