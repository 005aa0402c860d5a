"""Detect the packages, programs and boards that each target depends on."""

import os
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from mpc2c.errors import InputError, MissingToolError
from mpc2c.link.channel import list_candidate_ports
from mpc2c.native import find_compiler

TARGETS = ("native", "emulator", "esp32")
_REQUIRED_PACKAGES = ("casadi", "torch", "onnx", "platformio", "scons", "pyserial", "intelhex")


@dataclass(frozen=True)
class Tool:
    description: str
    programs: tuple[str, ...]
    """Alternative executable names, the preferred one first."""
    debian_package: str

    def find_path(self) -> str | None:
        return next(filter(None, map(shutil.which, self.programs)), None)


CROSS_COMPILER = Tool("Xtensa C compiler", ("xtensa-lx106-elf-gcc",), "gcc-xtensa-lx106")
# LLVM assembles the ESP32's MAC16 and windowed instructions from version 22.
ASSEMBLER = Tool("LX6 assembler", tuple(f"llvm-mc-{v}" for v in range(22, 30)), "llvm-22")
QEMU = Tool("LX6 emulator", ("qemu-system-xtensa",), "qemu-system-misc")
_EMULATOR_TOOLS = (CROSS_COMPILER, ASSEMBLER, QEMU)


def _list_missing_emulator_tools() -> list[Tool]:
    return [tool for tool in _EMULATOR_TOOLS if not tool.find_path()]


def is_emulator_available() -> bool:
    return os.name == "posix" and not _list_missing_emulator_tools()


def require_target_tools(target: str) -> None:
    """Raise unless the host can build and run `target`."""
    if target not in TARGETS:
        raise InputError(f"no target named {target!r}: choose from {', '.join(TARGETS)}")
    if target != "esp32" and os.name != "posix":
        raise MissingToolError(f"the {target} target needs Linux or macOS: on Windows, use WSL")
    if target == "native":
        find_compiler()
    if target == "emulator" and (missing := _list_missing_emulator_tools()):
        raise MissingToolError(
            f"the emulator needs {', '.join(tool.programs[0] for tool in missing)}. Run "
            f"`sudo apt-get install {' '.join(tool.debian_package for tool in missing)}`, "
            "or use --target native"
        )


@dataclass(frozen=True)
class DependencyStatus:
    name: str
    is_found: bool
    detail: str
    """The version or path if it was found, and otherwise how to install it."""
    is_required: bool = False


def check_dependencies() -> list[DependencyStatus]:
    """Return the rows that `mpc2c doctor` prints."""
    return [
        *(_check_package(name, "reinstall mpc2c with pip", True) for name in _REQUIRED_PACKAGES),
        _check_package("distributed", "only --scheduler needs it: pip install 'mpc2c[dask]'"),
        _check_c_compiler(),
        *map(_check_emulator_tool, _EMULATOR_TOOLS),
        _check_esp32_toolchain(),
        *_check_ports(),
    ]


def _check_package(name: str, hint: str, is_required: bool = False) -> DependencyStatus:
    try:
        return DependencyStatus(name, True, metadata.version(name), is_required)
    except metadata.PackageNotFoundError:
        return DependencyStatus(name, False, hint, is_required)


def _check_c_compiler() -> DependencyStatus:
    try:
        return DependencyStatus("C compiler", True, str(shutil.which(find_compiler()[0])), True)
    except MissingToolError as error:
        return DependencyStatus("C compiler", False, str(error), True)


def _check_emulator_tool(tool: Tool) -> DependencyStatus:
    path = tool.find_path()
    hint = f"--target emulator needs {tool.programs[0]}: sudo apt-get install {tool.debian_package}"
    return DependencyStatus(tool.description, path is not None, path or hint)


def _check_esp32_toolchain() -> DependencyStatus:
    core_directory = Path(os.environ.get("PLATFORMIO_CORE_DIR") or Path.home() / ".platformio")
    toolchain = next(core_directory.glob("packages/toolchain-xtensa-esp32*"), None)
    hint = "PlatformIO downloads it at the first `mpc2c flash`"
    return DependencyStatus("ESP32 toolchain", toolchain is not None, str(toolchain or hint))


def _check_ports() -> list[DependencyStatus]:
    statuses = []
    for device, description in list_candidate_ports().items():
        is_accessible = os.name != "posix" or os.access(device, os.R_OK | os.W_OK)
        hint = "permission denied: sudo usermod -aG dialout $USER, and log in again"
        detail = f"{device}: {description if is_accessible else hint}"
        statuses.append(DependencyStatus("board", is_accessible, detail))
    return statuses or [
        DependencyStatus("board", False, "no USB serial port; only --target esp32 needs one")
    ]
