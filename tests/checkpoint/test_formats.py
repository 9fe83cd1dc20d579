"""Checkpoints as trainers and the Hub's libraries write them."""

import argparse
import json
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from convgen.checkpoint import read_tensors
from convgen.errors import SpecError

torch = pytest.importorskip("torch")

MODULE = torch.nn.Sequential(OrderedDict(fc=torch.nn.Linear(2, 3), norm=torch.nn.BatchNorm1d(3)))
STATE = MODULE.state_dict()
OTHER = {key: value + 1 for key, value in STATE.items()}


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def assert_found(source):
    np.testing.assert_equal(read_tensors(source, STATE), {key: value.numpy() for key, value in STATE.items()})


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.pt", STATE),
        ("a#1.BIN", dict(MODULE.named_parameters()) | dict(MODULE.named_buffers())),
        ("a.pth", MODULE),
        ("a.pt", {"model": torch.nn.DataParallel(MODULE), "ema": None}),
        (
            "a.pth.tar",
            {"state_dict": prefixed("module."), "optimizer": {"state": {0: {}}}, "best": np.float64(1)},
        ),
        (
            "a.ckpt",
            {"state_dict": prefixed("model._orig_mod."), "args": argparse.Namespace(out=Path("runs"))},
        ),
        ("a.pt", {"models": {"generator": STATE}, "log": defaultdict(list, loss=[np.ones(2)])}),
        ("g_02500000", {"state_dict": prefixed("generator."), "recent": deque([1, 2])}),
        ("a.th", [STATE, {"epoch": 1}]),
        ("a.pt", {key.replace("fc.", "fc._orig_mod.module."): value for key, value in STATE.items()}),
    ],
)
def test_pytorchs_files(tmp_path, name, saved):
    torch.save(saved, tmp_path / name)
    assert_found(tmp_path / name)


def test_the_format_before_zip_and_a_nested_mapping(tmp_path):
    saved = {"net": STATE, "args": argparse.Namespace(rate=1), "best": np.float64(1)}
    torch.save(saved, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert_found(tmp_path / "a.pth")
    assert_found({"epoch": 3, "model_state_dict": STATE})


def test_the_user_chooses_between_two_state_dicts(tmp_path):
    torch.save({"model": OTHER, "ema": STATE}, path := tmp_path / "a.pt")
    with pytest.raises(SpecError, match=r"'model', 'ema'; choose one, as in .*a\.pt#model"):
        read_tensors(path, STATE)
    with pytest.raises(SpecError, match="no weights under 'best'"):
        read_tensors(f"{path}#best", STATE)
    assert_found(f"{path}#ema")


def test_the_user_chooses_between_two_submodules(tmp_path):
    both = prefixed("teacher.") | {f"student.{key}": value for key, value in OTHER.items()}
    save_file({key: value.numpy() for key, value in both.items()}, path := tmp_path / "a.safetensors")
    with pytest.raises(SpecError, match="'student', 'teacher'; choose one"):
        read_tensors(path, STATE)
    assert_found(f"{path}#teacher")


def test_a_submodule_may_be_called_module():
    state = {"a.weight": np.zeros(1), "a.module.weight": np.ones(1)}
    np.testing.assert_equal(read_tensors(state, state), state)
    assert list(read_tensors({"a.weight": np.zeros(1)}, state)) == ["a.weight"]


def test_no_file_runs_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    saved = {"state_dict": STATE, "extra": Touches()}
    for is_zip in (True, False):
        torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
        assert_found(tmp_path / "a.pt")
    torch.save(saved, tmp_path / "a.pt", pickle_protocol=4)
    with pytest.raises(SpecError, match="runs no file's code"):
        read_tensors(tmp_path / "a.pt", STATE)
    assert not (tmp_path / "ran").exists()


def test_files_that_hold_no_state_dict(tmp_path):
    torch.save(torch.ones(3), tmp_path / "one.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "one.pt").read_bytes()[:-40])
    (tmp_path / "text.pt").write_text("version https://git-lfs")
    (tmp_path / "empty.pt").touch()
    for name in ("one.pt", "cut.pt", "text.pt", "empty.pt", "absent.pt", ""):
        with pytest.raises(SpecError, match=f"{tmp_path.name}.?{name}"):
            read_tensors(tmp_path / name, STATE)


def test_shards(tmp_path, monkeypatch):
    places = {key: f"model-{n % 2}.safetensors" for n, key in enumerate(STATE)}
    for shard in {*places.values()}:
        save_file({key: STATE[key].numpy() for key in places if places[key] == shard}, tmp_path / shard)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda model, file: (tmp_path / file).resolve(True)
    )
    for source in (index, tmp_path, "hf://owner/model"):
        assert_found(source)

    for shard, cause in [
        ("../a.safetensors", "beside it"),
        ("b.safetensors", "b.safe"),
        (places["fc.bias"], "lacks"),
    ]:
        index.write_text(json.dumps({"weight_map": places | {"fc.weight": shard}}))
        with pytest.raises(SpecError, match=cause):
            read_tensors(tmp_path, STATE)
