import sys

import numpy as np
import pytest

COMMANDS = {
    "build net.toml": ["compiling"],
    "explain net.toml": ["compiling"],
    "check net.toml --device emulator": ["compiling", "checking"],
    "run net.toml -i x.npy -o y.npy --device emulator": ["compiling", "emulating"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_progress_shows_on_a_terminal_alone(cli, tmp_path, monkeypatch, command):
    (tmp_path / "net.toml").write_text('input = [1, 8]\nlayers = [{ op = "relu" }]')
    np.save(tmp_path / "x.npy", np.ones((1, 8), np.float32))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    piped = cli(*command.split())
    assert (piped.status, piped.err) == (0, "")

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown = cli(*command.split())
    assert shown.out == piped.out
    assert all(stage in shown.err for stage in COMMANDS[command])
