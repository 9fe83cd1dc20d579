"""A user's paths and files."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from convgen.errors import SpecError

_STAGE = ".convgen-stage"
_SWITCH = Path(_STAGE, "current")


def path_of(argument: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in (text := os.fsdecode(value)):
        raise SpecError(f"{argument}: give a path, not {value!r:.80}")
    return Path(text)


def write_whole(path: Path, content: bytes) -> None:
    """A failure leaves the earlier file as it was."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not os.access(target, os.W_OK):  # a rename would not ask
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        _write_draft(draft, content, target)
        draft.replace(target)
    except OSError as error:
        raise SpecError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_together(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Change some files of a folder at one instant, and touch no other. None removes a file.

    One rename can change only one name. So each name first becomes a link, through a switch, to its own old
    contents. One rename then points the switch at the new contents, and these take the links' places. Any
    reader, a C compiler too, finds all old or all new contents at every step.
    """
    stage = folder / _STAGE
    if taken := [name for name in files if (folder / name).is_dir()]:
        raise SpecError(f"{folder / taken[0]} is a folder; move it away")
    folder.mkdir(parents=True, exist_ok=True)
    with _alone_in(folder):
        _settle(folder)  # after a writer that was killed
        try:
            (stage / "new").mkdir(parents=True)
            for name, content in files.items():
                if content is not None:
                    _write_draft(stage / "new" / name, content, folder / name)
            if _prepare_links(folder, list(files)):
                for name in files:
                    (stage / "links" / name).replace(folder / name)
                (stage / "next").replace(folder / _SWITCH)
            else:
                for name in files:
                    _move(stage / "new" / name, folder / name)
        finally:
            _settle(folder)


def _write_draft(draft: Path, content: bytes, target: Path) -> None:
    """A private file stays private."""
    draft.touch()
    with suppress(OSError):
        shutil.copymode(target, draft)
        draft.chmod(draft.stat().st_mode | 0o200)
    draft.write_bytes(content)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _prepare_links(folder: Path, names: list[str]) -> bool:
    """False on a file system that has no links, such as FAT."""
    stage = folder / _STAGE
    (stage / "old").mkdir()
    (stage / "links").mkdir()
    try:
        (folder / _SWITCH).symlink_to("old")
        (stage / "next").symlink_to("new")
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            return False
        raise
    for name in names:
        (stage / "links" / name).symlink_to(_SWITCH / name)
        if (folder / name).is_symlink():
            (stage / "old" / name).symlink_to(os.path.realpath(folder / name))
        elif (folder / name).exists():
            shutil.copy2(folder / name, stage / "old" / name)
    return True


def _settle(folder: Path) -> None:
    """Put in each link's place the file that it leads to, old or new."""
    stage = Path(os.path.realpath(folder), _STAGE)
    if not stage.exists():
        return
    if not Path(os.path.realpath(folder / _SWITCH)).is_relative_to(stage):
        raise SpecError(f"{stage} is not as convgen left it; move it away")
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == _SWITCH / path.name:
            _move(folder / _SWITCH / path.name, path)
    shutil.rmtree(folder / _STAGE)


def _move(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        source.replace(target)
    else:
        target.unlink(missing_ok=True)
