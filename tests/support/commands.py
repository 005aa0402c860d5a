"""Run the command line, in this process or in a subprocess."""

import signal
import subprocess
import sys
from functools import partial

import pytest

CLI_COMMAND = [sys.executable, "-m", "mpc2c"]


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs `mpc2c`, and returns its exit status and its output."""
    from mpc2c.cli.app import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MPC2C_TRACEBACK", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers

    def run_main(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_main


def start_cli_process(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A suite that was started in the background ignores Ctrl-C, and its children would too.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        [*CLI_COMMAND, *map(str, arguments)], preexec_fn=restore_sigint, **pipes, **options
    )
