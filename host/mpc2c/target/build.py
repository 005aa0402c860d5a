"""Build and upload a PlatformIO project. Only the esp32 target needs PlatformIO's registry."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpc2c.errors import InputError, MissingToolError
from mpc2c.files import write_atomically
from mpc2c.link.channel import find_port, open_port
from mpc2c.target.tools import ASSEMBLER, require_target_tools

_ENVIRONMENT_NAMES = {"native": "native", "emulator": "emulator", "esp32": "esp32dev"}
_IMAGE_NAMES = {"native": "program", "emulator": "program.elf", "esp32": "firmware.bin"}
_SANITIZER_FLAGS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"
_LOG_TAIL_LINES = 20


@dataclass(frozen=True)
class Build:
    target: str
    program: Path


def compile_project(project_directory: Path, target: str, *, sanitize: bool = False) -> Build:
    """Build under the project's `.pio`. `sanitize` enables ASan and UBSan on the native target."""
    require_target_tools(target)
    image_path = get_image_path(project_directory, target)
    is_incremental = any(image_path.parent.rglob("*.o"))
    try:
        _run_platformio(project_directory, target, sanitize=sanitize)
    except MissingToolError:
        if not is_incremental:
            raise
        # SCons never compiles an object file again because it is corrupt.
        shutil.rmtree(image_path.parent, ignore_errors=True)
        _run_platformio(project_directory, target, sanitize=sanitize)
    return Build(target, image_path)


def upload_firmware(project_directory: Path, port: str | None = None) -> str:
    """Upload to `port`, or to the only connected board, and return the port that was used."""
    port = port or find_port()
    open_port(port).close()  # Gives a clearer error than esptool for a busy or inaccessible port.
    _run_platformio(project_directory, "esp32", ["-t", "upload", "--upload-port", port])
    return port


def get_image_path(project_directory: Path, target: str) -> Path:
    return project_directory / ".pio" / "build" / _ENVIRONMENT_NAMES[target] / _IMAGE_NAMES[target]


def check_build_directory(directory: Path) -> None:
    if "$" in str(directory.resolve()):  # SCons would expand it, and write to another path.
        raise InputError(
            f"PlatformIO cannot build in {directory.resolve()}: choose a directory with no $ in it"
        )


def _run_platformio(
    project_directory: Path, target: str, arguments: Sequence[str] = (), sanitize: bool = False
) -> None:
    project_directory = project_directory.resolve()
    check_build_directory(project_directory)
    pio_directory = project_directory / ".pio"
    variables = dict(os.environ) if target == "esp32" else _set_up_offline_core(pio_directory)
    variables["PLATFORMIO_BUILD_DIR"] = str(pio_directory / "build")
    if sanitize:
        variables["PLATFORMIO_BUILD_FLAGS"] = _SANITIZER_FLAGS
    command = ["run", "-e", _ENVIRONMENT_NAMES[target], *arguments]
    result = subprocess.run(
        [sys.executable, "-m", "platformio", *command],
        cwd=project_directory,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    log_path = pio_directory / f"{_ENVIRONMENT_NAMES[target]}.log"
    write_atomically(log_path, result.stdout)
    if not result.returncode:
        return
    if "HTTPClientError" in result.stdout or "InternetConnectionError" in result.stdout:
        raise MissingToolError(
            "PlatformIO could not download the ESP32 toolchain, which it does once. Connect to the "
            f"internet and try again, or use --target emulator. The project is {project_directory}"
        )
    tail = "\n".join(result.stdout.splitlines()[-_LOG_TAIL_LINES:])
    raise MissingToolError(f"`pio {' '.join(command)}` failed. The end of {log_path}:\n{tail}")


def _set_up_offline_core(pio_directory: Path) -> dict[str, str]:
    """Create a private PlatformIO core directory whose `tool-scons` is the installed SCons.

    Returns the environment variables that select it.
    """
    from platformio.dependencies import get_core_dependencies

    core_directory = pio_directory / "home"
    package = {"name": "tool-scons", "version": get_core_dependencies()["tool-scons"].lstrip("~^")}
    metadata = {"type": "tool", **package, "spec": {"owner": "platformio", "name": "tool-scons"}}
    for name, text in {
        "package.json": json.dumps(package),
        ".piopm": json.dumps(metadata),
        "scons.py": "from SCons.Script import main\n\nmain()\n",
    }.items():
        write_atomically(core_directory / "packages" / "tool-scons" / name, text)
    return {
        **{key: value for key, value in os.environ.items() if not key.startswith("PLATFORMIO_")},
        "PLATFORMIO_CORE_DIR": str(core_directory),
        "PLATFORMIO_SETTING_ENABLE_TELEMETRY": "no",
        "PLATFORMIO_DISABLE_UPGRADE_CHECK": "true",
        "LLVM_MC": ASSEMBLER.find_path() or ASSEMBLER.programs[0],
    }
