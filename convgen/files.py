"""A user's paths and files."""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path

from convgen.errors import SpecError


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
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        raise SpecError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
