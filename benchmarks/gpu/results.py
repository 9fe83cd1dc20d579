"""CARD.json. Each command has its own parts of the file, and leaves the others' as they are."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from convgen import nvrtc
from convgen.base.files import write_whole
from convgen.runtime.gpu import driver

ROOT = Path(__file__).parents[2]


class Results:
    """While the source is the same, a command keeps its parts from its last run, and goes on from there."""

    def __init__(
        self, folder: Path, card: str, command: str, parts: Mapping[str, Any], commit: str | None, again: bool
    ) -> None:
        self.path = folder / f"{re.sub(r'[^a-z0-9]+', '-', card.lower()).strip('-')}.json"
        self._lock = threading.Lock()
        self._data: dict[str, Any] = json.loads(self.path.read_text()) if self.path.exists() else {}
        origin = {
            "commit": commit or _output_of("git", "describe", "--always", "--dirty", "--abbrev=40"),
            "source_sha256": _source_digest(),
            "arguments": sys.argv[1:],
        }
        runs = self._data.get("runs", {})
        if again or runs.get(command, {}).get("source_sha256") != origin["source_sha256"]:
            runs[command] = {"left_out_families": {}}
            self._data |= parts
        runs[command] |= origin
        self._own = runs[command]
        versions = self._data.get("versions", {}) | _versions()
        head = {"card": card, **origin, "versions": versions, "runs": runs, "left_out_families": []}
        self._data = head | {key: part for key, part in self._data.items() if key not in head}

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def get(self, key: str) -> Any:
        """A part of another command's, which may not have run."""
        return self._data.get(key)

    def put(self, key: str, part: Any) -> None:
        with self._lock:
            self._data[key] = part
        self.save()

    def add(self, key: str, entries: Mapping[str, Any]) -> None:
        with self._lock:
            self._data[key] = self._data[key] | entries
        self.save()

    @property
    def left_out(self) -> dict[str, str]:
        """The families that faulted or hung with this source, in any command, and how."""
        runs = [run for run in self["runs"].values() if run["source_sha256"] == self["source_sha256"]]
        return {family: cause for run in runs for family, cause in run["left_out_families"].items()}

    def leave_out(self, family: str, cause: str) -> None:
        with self._lock:
            self._own["left_out_families"] = {family: cause} | self._own["left_out_families"]
        self.save()

    def save(self) -> None:
        with self._lock:
            self._data["left_out_families"] = sorted(self.left_out)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, (json.dumps(self._data, indent=1) + "\n").encode())


def _versions() -> dict[str, str | None]:
    return {
        "driver": _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "-i0"),
        "driver_cuda": "{}.{}".format(*driver.version()),
        "nvrtc": "{}.{}".format(*nvrtc.version()),
        "cuda_bindings": metadata.version("cuda-bindings"),
        "python": sys.version.split()[0],
    }


def _output_of(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def _source_digest() -> str:
    files = sorted([*ROOT.glob("convgen/**/*.py"), *ROOT.glob("templates/**/*.j2")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
