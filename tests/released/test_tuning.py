"""The tuning files of 0.1.0 still apply, as they are and as version 2."""

import json
import shutil
from pathlib import Path

import pytest

from convgen.compiler.tuning import read_tuning, write_tuning
from tests.compiler.tuning.support import outcome, reword_comments

HERE = Path(__file__).parent
VERSIONS = {1: HERE / "0.1.0/tuned", 2: HERE / "tuning_2"}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("name", "arch"), [("classifier", "sm_80"), ("classifier", "sm_90"), ("vocoder", "sm_80")]
)
def test_each_entry_finds_its_layer_whatever_the_comments_say(tmp_path, monkeypatch, version, name, arch):
    spec = shutil.copy(VERSIONS[1] / f"{name}.toml", tmp_path)
    file = Path(shutil.copy(VERSIONS[version] / f"{name}.tuning.json", tmp_path))
    written = file.read_bytes()
    reword_comments(monkeypatch)
    tuned, unused = outcome(spec, arch)
    assert tuned and file.read_bytes() == written

    reasons = iter(unused)
    for entry in json.loads(written)["layers"]:
        if entry["arch"] != arch:
            assert next(reasons) == f"it was tuned for {entry['arch']}, not {arch}"
        elif group := next((each for each in tuned.values() if entry["layer"] in each.layers), None):
            assert group.family == entry["family"] and group.schedule.items() >= entry["schedule"].items()
        else:  # a family may change its schedules, and then `explain` has to say so
            assert next(reasons) == f"{entry['family']} does not offer this schedule for the layer"


@pytest.mark.parametrize("name", ["classifier", "vocoder"])
def test_migrating_loses_nothing(tmp_path, name):
    write_tuning(tmp_path / f"{name}.tuning.json", migrated := read_tuning(VERSIONS[1], name))
    assert migrated.entries == read_tuning(tmp_path, name).entries == read_tuning(VERSIONS[2], name).entries

    released = json.loads((VERSIONS[1] / f"{name}.tuning.json").read_text())["layers"]
    for old, new in zip(released, migrated.entries, strict=True):
        assert new.model_dump(exclude_defaults=True) | {"task": old["task"]} == old
