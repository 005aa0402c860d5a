"""Compile generated C for the host, with a cache keyed by the source and the flags."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mpc2c.errors import MissingToolError
from mpc2c.files import CACHE_DIRECTORY


def find_compiler() -> list[str]:
    """Return the C compiler command: the value of CC, or `cc`."""
    command = _split_command(os.environ.get("CC", "").strip() or "cc")
    if not shutil.which(command[0]):
        raise MissingToolError(f"no C compiler named {command[0]}: install gcc or clang, or set CC")
    return command


def _split_command(text: str) -> list[str]:
    """Split the value of CC into a program and its arguments, unless all of it names a program."""
    if shutil.which(text):
        return [text]
    try:
        # On Windows a backslash separates directories and escapes nothing.
        return shlex.split(text.replace("\\", "/") if platform.system() == "Windows" else text)
    except ValueError as error:
        raise MissingToolError(f"cannot parse CC={text}: {error}. Correct its quoting") from None


def load_library(sources: Mapping[str, str], flags: Sequence[str] = ("-O2",)) -> ctypes.CDLL:
    """Build the `.c` files among `sources`, a map from file name to text, and load the result."""
    # Computers with different processors may share the cache directory.
    host = platform.node() if "-march=native" in flags else platform.machine()
    cache_key = repr((sorted(sources.items()), tuple(flags), host))
    directory = CACHE_DIRECTORY / "native" / _hash_bytes(cache_key.encode())
    # A library is named by its digest, since loading a truncated one can crash the process.
    intact_paths = (p for p in directory.glob("*.so") if p.stem == _hash_bytes(p.read_bytes()))
    library_path = next(intact_paths, None) or _compile_library(sources, flags, directory)
    return ctypes.CDLL(str(library_path))


def _compile_library(sources: Mapping[str, str], flags: Sequence[str], directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as build_directory:
        for name, text in sources.items():
            Path(build_directory, name).write_text(text, encoding="utf-8")
        c_files = [name for name in sources if name.endswith(".c")]
        command = [*find_compiler(), *flags, "-shared", "-fPIC", *c_files, "-lm", "-o", "a.so"]
        result = subprocess.run(command, cwd=build_directory, capture_output=True, text=True)
        if result.returncode:
            raise MissingToolError(f"the C compiler failed:\n{result.stderr[-1000:]}")
        output_path = Path(build_directory, "a.so")
        return output_path.replace(directory / f"{_hash_bytes(output_path.read_bytes())}.so")


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
