"""Start a target if it is a local process, open a session, and check its firmware's identity."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from mpc2c.errors import InputError
from mpc2c.integer.network import IntegerNetwork
from mpc2c.link.channel import LinkError, LinkTimeoutError, find_port, open_port
from mpc2c.link.session import FirmwareDescription, Session, WrongFirmwareError, perform_handshake
from mpc2c.target.build import get_image_path
from mpc2c.target.project import DESCRIPTION_PATH
from mpc2c.target.tools import QEMU, require_target_tools

# The firmware replaces the shell, with the terminal as its stdin and stdout. A background job reads
# a pipe from this process. The pipe closes even on SIGKILL, and the job then kills its own group.
_PARENT_WATCHDOG_SCRIPT = """
exec 3<&0 <&1
(read _ <&3; kill -s KILL 0) </dev/null >/dev/null 2>&1 &
exec "$@" 3<&-
"""
_MAX_STDERR_BYTES = 2_000


@contextmanager
def connect(
    target: str,
    project_directory: Path | None = None,
    network: IntegerNetwork | None = None,
    port: str | None = None,
    rebuild_command: str | None = None,
) -> Iterator[Session]:
    """Yield a session on `port`, or else on the connected board or the project's built program.

    If `network` is given, the firmware must contain it, and the rig of `project_directory`.
    Error messages tell the user to run `rebuild_command`.
    """
    subcommand = "flash" if target == "esp32" else "build"
    default_command = f"mpc2c {subcommand} MODEL" + (f" --port {port}" if port else "")
    hint = f"Run: {rebuild_command or default_command}"
    with ExitStack() as stack:
        if port is None and target != "esp32":
            require_target_tools(target)
            image_path = project_directory and get_image_path(project_directory, target)
            if not image_path or not image_path.exists():
                raise InputError(f"the {target} firmware has not been built. {hint}")
            port = stack.enter_context(run_on_pty(get_launch_command(target, image_path)))
        serial_port = stack.enter_context(open_port(port or find_port()))
        try:
            session = perform_handshake(serial_port)
            if network is not None:
                _check_firmware(session, project_directory, network)
        except LinkTimeoutError:
            message = f"no mpc2c firmware replies on {serial_port.name}. {hint}"
            raise LinkTimeoutError(message) from None
        except WrongFirmwareError as error:
            raise WrongFirmwareError(f"{error}. {hint}") from None
        yield session


def _check_firmware(
    session: Session, project_directory: Path | None, network: IntegerNetwork
) -> None:
    actual = session.description
    if actual.policy_id != network.policy_id:
        raise WrongFirmwareError(
            f"the target holds controller {actual.policy_id:08x}, not {network.policy_id:08x}"
        )
    if not session.weights_intact:
        raise WrongFirmwareError("the weights in the target's memory fail their checksum")
    path = project_directory and project_directory / DESCRIPTION_PATH
    if path and path.exists() and FirmwareDescription.from_json(path.read_bytes()) != actual:
        raise WrongFirmwareError("the target holds this controller, but with another rig")


def get_launch_command(target: str, image_path: Path) -> list[str]:
    """Return the command line that runs the native or emulator firmware."""
    if target == "native":
        return [str(image_path.resolve())]
    return [
        QEMU.programs[0],
        *("-M", "kc705-nommu", "-cpu", "de212", "-m", "128M"),
        *("-display", "none", "-monitor", "none", "-nic", "none"),
        *("-serial", "null", "-semihosting"),
        # Each instruction takes 2^10 ns, from which the firmware converts CCOUNT to instructions.
        *("-icount", "shift=10,sleep=off"),
        *_get_single_step_options(),
        *("-kernel", str(image_path.resolve())),
    ]


@cache
def _get_single_step_options() -> tuple[str, ...]:
    """QEMU 7.2 computes wrong MAC16 sums in translation blocks of more than one instruction."""
    usage = subprocess.run([QEMU.programs[0], "-help"], capture_output=True, text=True).stdout
    return ("-accel", "tcg,one-insn-per-tb=on") if "one-insn-per-tb=" in usage else ("-singlestep",)


@contextmanager
def run_on_pty(command: Sequence[str]) -> Iterator[str]:
    """Run `command` with a pseudo-terminal as its stdin and stdout, and yield the port's name."""
    import tty  # Not available on Windows, where the only target is esp32.

    master_fd, slave_fd = os.openpty()
    with os.fdopen(slave_fd, "rb", buffering=0), tempfile.TemporaryFile() as stderr:
        with os.fdopen(master_fd, "rb", buffering=0):
            tty.setraw(slave_fd)
            process = subprocess.Popen(
                ["/bin/sh", "-c", _PARENT_WATCHDOG_SCRIPT, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=master_fd,
                stderr=stderr,
                start_new_session=True,
            )
        with process:  # On exit, closes the pipe and waits for the process.
            try:
                yield os.ttyname(slave_fd)
            except LinkError as error:
                stderr.seek(0)
                lines = stderr.read(_MAX_STDERR_BYTES).decode(errors="replace").splitlines()
                raise type(error)(
                    "\n".join([str(error), *(line for line in lines if "icount" not in line)])
                ) from None
            finally:
                process.kill()
