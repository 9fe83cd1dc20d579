import os
import sys
from dataclasses import dataclass

import pytest

# Tests run side by side, and their matrices are small. This must come before NumPy loads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from convgen.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the `convgen` command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["convgen", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code or 0, *capsys.readouterr())

    return run
