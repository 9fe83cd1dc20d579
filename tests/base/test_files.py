"""Writing several files at one instant."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from convgen import SpecError
from convgen.base.files import write_together, write_whole

OLD = {"mine": b"mine", "changed": b"old", "dropped": b"old"}
CHANGES = {"changed": b"new", "added": b"new", "dropped": None}
NEW = {"mine": b"mine", "changed": b"new", "added": b"new"}
STEPS = ("mkdir", "replace", "symlink", "unlink", "rmdir", "chmod")


@pytest.fixture
def folder(tmp_path):
    write_together(tmp_path / "net", OLD)
    return tmp_path / "net"


def seen(folder):
    """By a reader that knows nothing of convgen."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def is_tidy(folder):
    return all(path.is_file() and not path.is_symlink() for path in folder.iterdir())


def before_each_step(monkeypatch, action):
    for name in STEPS:
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, **k: (action(), real(*a, **k))[1])


def test_a_kill_at_any_step_leaves_all_old_or_all_new(folder, tmp_path):
    """A kill leaves the folder as it stands, so a copy is taken before each step."""
    copies, copying = [], []

    def take_a_copy():
        if not copying:
            copying.append(True)
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies)), symlinks=True))
            copying.clear()

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, take_a_copy)
        write_together(folder, CHANGES)
    assert [state for state, _ in itertools.groupby(map(seen, copies))] == [OLD, NEW]
    for copy in (*copies, folder):
        state = seen(copy)
        write_together(copy, {"later": b""})
        assert seen(copy) == {**state, "later": b""} and is_tidy(copy)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_a_failure_before_the_switch_leaves_the_old_files_and_nothing_else(folder, monkeypatch, error):
    real = os.replace

    def replace(source, target):
        if Path(target).name == "current":
            raise error
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(type(error)):
        write_together(folder, CHANGES)
    assert seen(folder) == OLD and is_tidy(folder)


def test_a_file_system_without_links(folder, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "symlink", refuse)
    write_together(folder, CHANGES)
    assert seen(folder) == NEW and is_tidy(folder)


def test_a_stage_that_leads_elsewhere_moves_nothing(folder, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (folder / ".convgen-stage").mkdir()
    (folder / ".convgen-stage/current").symlink_to(tmp_path)
    (folder / "notes").symlink_to(".convgen-stage/current/notes")
    with pytest.raises(SpecError, match="move it away"):
        write_together(folder, CHANGES)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_private_file_stays_private(folder):
    for name in ("mine", "changed"):
        (folder / name).chmod(0o600)
    write_whole(folder / "mine", b"again")
    write_together(folder, CHANGES)
    assert {(folder / name).stat().st_mode & 0o777 for name in ("mine", "changed")} == {0o600}
