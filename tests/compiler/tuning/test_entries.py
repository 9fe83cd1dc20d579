"""Which entry a layer gets, and what `explain` says of the others."""

import json
from dataclasses import asdict, make_dataclass
from pathlib import Path

import pytest

from convgen.compiler.tuning import Tuning, write_tuning
from convgen.kernels.conv.direct import Direct
from convgen.kernels.core.family import Schedule
from tests.compiler.tuning.support import entries_for, outcome, reword_comments, saved
from tests.support import conv, layer, spec_of

FILE = Path("tiny.tuning.json")
SHAPE = [2, 16, 6, 6]


def dense(input=SHAPE, dtype="float16", layout="channels_last", **keys):
    tested = {**conv(24, 3, name="dense", padding=1, activation="relu"), **keys}
    return spec_of(input, tested, dtype=dtype, layout=layout)


@pytest.fixture
def entry():
    (entry,) = entries_for(saved(dense()))
    write_tuning(FILE, Tuning([entry]))
    return entry


def test_an_entry_is_used_however_the_comments_are_worded(entry, monkeypatch):
    reword_comments(monkeypatch)
    tuned, unused = outcome("tiny.toml")
    assert (tuned["dense"].family, tuned["dense"].schedule, unused) == (entry.family, entry.schedule, [])


def test_an_entry_outlives_its_layers_name(entry):
    assert list(outcome(saved(dense(name="renamed")))[0]) == ["renamed"]


@pytest.mark.parametrize(
    ("spec", "arch", "reason"),
    [
        (dense(), "sm_90", "it was tuned for sm_80, not sm_90"),
        (dense([3, 16, 6, 6]), "sm_80", "it was tuned at batch 2, not 3"),
        (dense([3, 16, 6, 6]), "sm_86", "it was tuned for sm_80, not sm_86; it was tuned at batch 2, not 3"),
        (dense([2, 16, 6, 7]), "sm_80", "its input shape is [16, 6, 6], and 'dense' has [16, 6, 7]"),
        (dense(dtype="bfloat16"), "sm_80", """its input dtype is "float16", and 'dense' has "bfloat16\""""),
        (dense(stride=2, name="other"), "sm_80", "its stride is [1, 1], and 'other' has [2, 2]"),
        (dense(bias=False), "sm_80", """its epilogue is ["bias", "relu"], and 'dense' has ["relu"]"""),
        (dense(algorithm="direct"), "sm_80", """its algorithm is "auto", and 'dense' has "direct\""""),
        (dense(kernel_size=1, name="other"), "sm_80", "it matches no layer that can be tuned"),
        (spec_of(SHAPE, layer("relu", name="dense")), "sm_80", "it matches no layer that can be tuned"),
    ],
)
def test_another_task_misses_and_says_why(entry, spec, arch, reason):
    assert outcome(saved(spec), arch) == ({}, [reason])


@pytest.mark.parametrize(
    ("family", "schedule", "reason"),
    [
        ("gone", {}, "there is no family 'gone' for this op"),
        ("depthwise", {}, "depthwise cannot take this layer: it is not depthwise"),
        ("implicit_gemm", {"lost": 1}, "implicit_gemm's schedules have no field 'lost'"),
        ("implicit_gemm", {"tile_rows": 7}, "implicit_gemm does not offer this schedule for the layer"),
    ],
)
def test_a_stale_choice_misses_and_says_why(entry, family, schedule, reason):
    stale = entry.model_copy(update={"family": family, "schedule": entry.schedule | schedule})
    write_tuning(FILE, Tuning([stale]))
    tuned, (said,) = outcome("tiny.toml")
    assert not tuned and said.startswith(reason)


def test_the_last_entry_for_a_task_counts(entry):
    write_tuning(FILE, Tuning([entry, *entries_for("tiny.toml", family="direct")]))
    tuned, unused = outcome("tiny.toml")
    assert (tuned["dense"].family, unused) == ("direct", ["a newer entry is for the same task"])


def test_a_field_that_a_schedule_gains_takes_its_default(monkeypatch):
    write_tuning(FILE, Tuning(entries_for(saved(dense()), family="direct")))
    grown = make_dataclass("Grown", [("unroll", int, 1)], bases=(Schedule,), frozen=True)
    monkeypatch.setattr(Direct, "schedules", lambda family, task: [grown(4), grown(1)])
    assert outcome("tiny.toml")[0]["dense"].schedule == asdict(grown(1))

    monkeypatch.setattr(Direct, "schedules", lambda family, task: [grown(4)])
    assert outcome("tiny.toml") == ({}, ["direct does not offer this schedule for the layer"])


@pytest.mark.parametrize(
    ("start", "shape", "field"),
    [(1, [24, 1, 1], "input alignment"), (8, [24, 6, 6], "epilogue step 2 tensor strides")],
)
def test_the_key_holds_what_the_comment_leaves_out(start, shape, field):
    def spec(start, shape):
        layers = [
            layer("slice", start=start, stop=start + 8),
            conv(24, 1, name="dense"),
            layer("constant", name="gain", shape=shape),
            layer("mul", "dense", "gain"),
        ]
        return saved(spec_of(SHAPE, *layers))

    write_tuning(FILE, Tuning(entries_for(spec(0, [24, 1, 1]))))
    assert outcome(spec(8, [24, 1, 1]))[1] == []
    tuned, (reason,) = outcome(spec(start, shape))
    assert not tuned and reason.startswith(f"its {field} is ")


def test_explain_lists_unused_entries_as_text_json_and_html(cli, entry):
    write_tuning(FILE, Tuning([entry, entry.model_copy(update={"arch": "sm_90", "layer": "<b>[b]"})]))
    reason = "it was tuned for sm_90, not sm_80"

    text = cli("explain", "tiny.toml").out
    assert "tuning file entries used: 1 of 2" in text and f"1  <b>[b]  {reason}" in text
    assert json.loads(cli("explain", "tiny.toml", "--json").out)["tuning"] == {
        "entries": 2,
        "unused": [{"index": 1, "layer": "<b>[b]", "reason": reason}],
        "ignored": None,
    }
    cli("explain", "tiny.toml", "--html", "page.html")
    assert f"<td>&lt;b&gt;[b]<td>{reason}" in Path("page.html").read_text()

    FILE.unlink()
    assert json.loads(cli("explain", "tiny.toml", "--json").out)["tuning"] is None
