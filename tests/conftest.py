import gc
import os
import sys
from dataclasses import dataclass

import pytest

# Tests run side by side, and their matrices are small. This must come before NumPy loads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from convgen.cli import main

pytest_plugins = ["tests.standin.plugin"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test or a module that would be skipped.")


def pytest_collection_finish():
    # Or every full collection would walk all that PyTorch and ONNX have imported.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refusing_skips((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refusing_skips((yield), item.config)


def _refusing_skips(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr}"
    return report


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
