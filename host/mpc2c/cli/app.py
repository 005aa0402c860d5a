"""The `mpc2c` entry point: command registration, signal handling and exit statuses."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper
from typing import Annotated, NoReturn

import typer

from mpc2c.cli.commands import COMMANDS
from mpc2c.errors import Mpc2cError

app = typer.Typer(
    help="From a CasADi problem to a verified integer controller on an ESP32.",
    epilog="Exit status: 0 success, 1 a check failed, 2 bad input or a missing tool.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich would double the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("mpc2c", version("mpc2c"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    # Handle these like Ctrl-C, so that cleanup stops any emulator or motor.
    for signal_name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, signal_name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, TextIOWrapper):  # Signal names may be outside its encoding.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # After Ctrl-C, joblib warns of canceled tasks, and its resource tracker of leaked semaphores.
    warnings.filterwarnings("ignore", r"\d+ tasks", module="joblib")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    # Dask logs a traceback for a lost scheduler, which the error message already reports.
    logging.getLogger("distributed.utils").addFilter(_is_traceback_enabled)
    logging.getLogger("distributed.client").addFilter(_is_traceback_enabled)
    try:
        app(args=arguments, prog_name="mpc2c")
    except Exception as error:
        if _is_traceback_enabled():
            raise
        _exit_with_error(error)


def _is_traceback_enabled(*_: object) -> bool:
    return bool(os.environ.get("MPC2C_TRACEBACK"))


def _exit_with_error(error: Exception) -> NoReturn:
    if isinstance(error, Mpc2cError):
        message = str(error)
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        message = (
            f"unexpected {type(error).__name__}: {' '.join(str(error).split())[:400]}\n"
            "This is a bug in mpc2c. Set MPC2C_TRACEBACK=1 to see the traceback."
        )
    print(f"error: {message}", file=sys.stderr)
    sys.exit(getattr(error, "exit_status", 2))
