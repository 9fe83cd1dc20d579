"""Reading each version of a tuning file, and adding to it with no loss."""

import json
import re
import shutil
from pathlib import Path

import pytest

from convgen import SpecError
from convgen.base import limits
from convgen.compiler.tuning import Tuning, add_entry, read_tuning, write_tuning
from tests.compiler.tuning.support import entries_for, outcome, reword_comments, saved
from tests.support import conv, spec_of

FILE, PHRASES = Path("tiny.tuning.json"), Path("phrases.tuning.json")
SPEC = spec_of([2, 16, 6, 6], conv(24, 3, name="dense"))


@pytest.fixture
def phrases():
    """The entries of a version 1 file, which is copied here with its spec."""
    shutil.copytree(Path(__file__).with_name("version_1"), ".", dirs_exist_ok=True)
    return json.loads(PHRASES.read_text())["layers"]


def test_every_phrase_of_version_1_finds_its_layer_and_survives_writing(phrases, monkeypatch):
    reword_comments(monkeypatch)
    for version in (1, 3):
        assert json.loads(PHRASES.read_text())["version"] == version
        tuned, unused = outcome("phrases.toml")
        assert unused == [] and set(tuned) == {entry["layer"] for entry in phrases}
        write_tuning(PHRASES, read_tuning(Path(), "phrases"))


def test_the_keys_that_version_2_first_wrote_still_find_their_layers(phrases):
    shutil.copy(Path(__file__).with_name("version_2") / PHRASES, PHRASES)
    tuned, unused = outcome("phrases.toml")
    assert unused == [] and set(tuned) == {
        entry["layer"] for entry in json.loads(PHRASES.read_text())["layers"]
    }


def test_a_new_timing_takes_the_place_of_the_migrated_one(phrases):
    new = next(entry for entry in entries_for("phrases.toml", family="direct") if entry.layer == "biased")
    add_entry(PHRASES, new)
    add_entry(PHRASES, new := new.model_copy(update={"us": 2.0}))
    entries = read_tuning(Path(), "phrases").entries
    assert [entry.layer for entry in entries] == [entry["layer"] for entry in phrases]
    assert new in entries and outcome("phrases.toml")[1] == []


@pytest.mark.parametrize("task", [[], ["max_pool 2x2", "in:  8 int32", "out: 8 int32"], ["conv 1", "", ""]])
def test_what_a_user_typed_into_version_1_is_kept(phrases, task):
    phrases[0] |= {"task": task, "note": "mine"}
    PHRASES.write_text(json.dumps({"version": 1, "layers": phrases}))
    add_entry(PHRASES, entries_for("phrases.toml", family="direct")[1])
    kept = json.loads(PHRASES.read_text())["layers"][0]
    assert (kept["unread_task"], kept["note"]) == (task, "mine")
    assert outcome("phrases.toml")[1] == ["its task is not one that `convgen tune` wrote"]


def test_adding_keeps_other_variants():
    entries = [*entries_for(saved(SPEC), "sm_80"), *entries_for("tiny.toml", "sm_86")]
    for entry in entries:
        add_entry(FILE, entry)
    assert list(read_tuning(Path(), "tiny").entries) == entries


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    write_tuning(FILE, Tuning(entries_for(saved(SPEC))))
    FILE.write_text(FILE.read_text(), encoding, newline="\r\n")
    assert list(outcome("tiny.toml")[0]) == ["dense"]


def test_a_newer_file_is_ignored_and_never_written_over(cli):
    (entry,) = entries_for(saved(SPEC))
    FILE.write_text(newer := '{"version": 99, "timings": []}')
    with pytest.warns(UserWarning, match="is ignored: it is of version 99"):
        assert "the tuning file is ignored: it is of version 99" in cli("explain", "tiny.toml").out
    refused = cli("tune", "tiny.toml")
    assert refused.status == 2 and "upgrade convgen" in refused.err
    with pytest.raises(SpecError, match="version 99"):
        add_entry(FILE, entry)
    assert FILE.read_text() == newer


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1', "Expecting"),
        ("[]", "list"),
        ("{}", "it lacks 'version'"),
        ('{"version": 1, "layers": [{}]}', "layers.0.arch: Field required"),
        ('{"version": 1, "layers": [3]}', "layers.0: "),
        (
            '{"version": 2, "layers": [{"arch": "sm_80", "batch": 1, "task": {}}]}',
            "layers.0.task: Unable to extract tag using discriminator 'op'",
        ),
        pytest.param("[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(cli, text, cause):
    FILE.write_text(text)
    for command in ("build", "tune"):
        done = cli(command, saved(SPEC))
        assert done.status == 2 and "tiny.tuning.json is no tuning file" in done.err and cause in done.err
    assert FILE.read_text() == text


def test_a_file_past_the_limit_is_refused():
    with FILE.open("wb") as file:
        file.truncate(limits.TUNING_BYTES + 1)
    with pytest.raises(SpecError, match="passes the limit"):
        read_tuning(Path(), "tiny")


def test_the_guide_shows_an_entry_that_applies():
    guide = (Path(__file__).parents[3] / "docs/tuning.md").read_text()
    FILE.write_text(re.search(r"```json\n(.*?)```", guide, re.DOTALL)[1])
    spec = spec_of([8, 64, 56, 56], conv(64, 3, name="conv1", padding=1, bias=False, activation="relu"))
    assert list(outcome(saved(spec))[0]) == ["conv1"]
