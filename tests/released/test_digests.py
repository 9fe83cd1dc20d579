"""A stored file that is written again by today's code would prove nothing."""

import hashlib
from pathlib import Path

HERE = Path(__file__).parent
DIGESTS = {
    "0.1.0": "7463226a1a1661d76d3e8d6ecddd2203d59e12cdd0a4293834d9e78e1335dfb7",
    "manifest_2": "14c4ebd29644a09ec88d338dfbbc19ea960c0c14090dd3808e9325d25730f40a",
    "manifest_3": "ba9601f4f6c6777f76588c9dbe2cb2dca2207efada0338167b42b93dc1563435",
    "tuning_2": "5fbed3c48f4245af045a58c9fffd52a1180050d6822c000464dcf351a95a1d4b",
}


def digest(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    sums = sorted(
        (p.relative_to(folder).as_posix(), hashlib.sha256(p.read_bytes()).hexdigest()) for p in files
    )
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def test_no_stored_file_has_changed():
    folders = [path for path in HERE.iterdir() if path.is_dir() and path.name != "__pycache__"]
    assert {folder.name: digest(folder) for folder in folders} == DIGESTS, (
        "restore them, and write a migration"
    )
