"""A cache by content that many processes can share: one checksummed file for each entry."""

import hashlib
import json
import os
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Where a folder cannot be written, its entries last as long as the process.
_in_memory: dict[Path, dict[str, bytes]] = {}


def folder() -> Path:
    return Path(os.environ.get("CONVGEN_CACHE_DIR") or user_cache_path("convgen"))


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """An entry, or None if it is absent or damaged."""
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return _in_memory.get(folder(), {}).get(key)
    checksum, entry = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return entry if hashlib.sha256(entry).digest() == checksum else None


def write(key: str, entry: bytes) -> None:
    directory = folder()
    draft = directory / f"{key}.{uuid.uuid4().hex}.tmp"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(entry).digest() + entry)
        draft.replace(directory / key)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        if directory not in _in_memory:
            warnings.warn(
                f"cannot write the cache in {directory} ({error.strerror}), so compiled kernels are kept "
                "in memory only; set CONVGEN_CACHE_DIR to a folder that can be written",
                stacklevel=2,
            )
        _in_memory.setdefault(directory, {})[key] = entry
