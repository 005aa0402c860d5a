"""The run directory: its lock, its manifest, transactional writes, and its file encodings."""

import hashlib
import io
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout

from mpc2c.errors import CheckError, InputError
from mpc2c.files import write_atomically
from mpc2c.signals import Array

MANIFEST_FILE = "mpc2c-run.json"
MANIFEST_FORMAT = 1
_LOCK_FILE = ".mpc2c.lock"
_BACKUP_DIRECTORY = ".mpc2c-backup"


class RunDirectory:
    """A context manager that locks a run directory and makes all changes to it one transaction.

    The manifest holds the SHA-256 of each file that mpc2c wrote. Only those files are replaced or
    deleted, and only while they match it. A `name` is a POSIX path relative to the directory.

    An error with exit status 2 rolls every change back. Any other exit commits, Ctrl-C included.
    """

    def __init__(self, path: Path, notify: Callable[[str], None] = print) -> None:
        self.path = Path(path)
        self.digests: dict[str, str] = {}
        self.state: dict[str, Any] = {}
        """The runner's part of the manifest."""
        self._notify = notify
        self._messages: list[str] = []
        """Passed to `notify` on commit, as a rollback would make them false."""
        self._undo_log: list[tuple[str, Path | None]] = []
        """Each changed name, and where its previous content was moved, if it had any."""
        self._lock = FileLock(self.path / _LOCK_FILE, blocking=False)

    def __enter__(self) -> Self:
        lock_path = self.path / _LOCK_FILE
        self._created_paths = [p for p in (lock_path, *lock_path.parents) if not os.path.lexists(p)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"another mpc2c process has locked {self.path}: wait for it, or choose another -o"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot use {self.path} as a directory ({error.strerror}): choose another -o"
            ) from None
        with ExitStack() as on_error:
            on_error.push(self)
            self._read_manifest()
            on_error.pop_all()
        self._initial_names = list(self.digests)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if requires_rollback(error):
                self._roll_back()
            else:
                self._commit()
        finally:
            self._lock.release()

    def _read_manifest(self) -> None:
        path = self.path / MANIFEST_FILE
        if not path.exists():
            return
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["format"] != MANIFEST_FORMAT:
                raise InputError(
                    f"{path} has format {manifest['format']}, and this mpc2c reads format "
                    f"{MANIFEST_FORMAT}: choose another -o"
                )
            if any(Path(name).anchor or ".." in Path(name).parts for name in manifest["files"]):
                raise ValueError("a file outside the directory")
            self.digests, self.state = dict(manifest["files"]), dict(manifest["state"])
        except ValueError, KeyError, TypeError:
            raise self.make_corruption_error() from None

    def make_corruption_error(self) -> InputError:
        return InputError(f"{self.path / MANIFEST_FILE} is corrupt: choose another -o")

    def is_tracked(self, path: Path) -> bool:
        """Return True if `path` is a file in the manifest."""
        root, path = self.path.resolve(), path.resolve()
        return path.is_relative_to(root) and path.relative_to(root).as_posix() in self.digests

    def is_unmodified(self, name: str) -> bool:
        """Return True if the file exists and matches its digest in the manifest."""
        path = self.path / name
        return path.is_file() and hash_file(path) == self.digests.get(name)

    def require_no_conflict(self, names: Iterable[str]) -> None:
        """Raise InputError if one of `names` exists and is not in the manifest."""
        for name in names:
            if name not in self.digests and os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path / name} was not written by mpc2c, which will not overwrite it: "
                    "move it, or choose another -o"
                )

    def write_files(self, files: Mapping[str, str | bytes]) -> None:
        """Write the manifest, with the current `state`, and then each file that differs."""
        contents = {n: c.encode() if isinstance(c, str) else c for n, c in files.items()}
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        self.require_no_conflict(files)
        changed_names = [
            name
            for name in files
            if digests[name] != self.digests.get(name) or not self.is_unmodified(name)
        ]
        self.remove_files(changed_names)
        # The manifest goes first, so that a crash cannot leave an untracked file of mpc2c's.
        self.digests |= digests
        self._write_manifest()
        for name in changed_names:
            self._undo_log.append((name, None))
            write_atomically(self.path / name, contents[name])

    def _write_manifest(self) -> None:
        if self._find_initial_content(MANIFEST_FILE) == self.path / MANIFEST_FILE:
            self.back_up(MANIFEST_FILE)
        manifest = {"format": MANIFEST_FORMAT, "files": self.digests, "state": self.state}
        # No indentation, which is much faster: it is written once for each shard of samples.
        write_atomically(self.path / MANIFEST_FILE, json.dumps(manifest) + "\n")

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete tracked files. One that the user modified moves to `edited/N/` instead."""
        for name in [name for name in names if name in self.digests]:
            if self.is_unmodified(name):
                self._move_file(name, self._allocate_backup_path())
            elif os.path.lexists(self.path / name):
                destination = find_unused_path(self.path / f"edited/{n}/{name}" for n in count(1))
                self._move_file(name, destination)
                self._messages.append(
                    f"{name} was modified after mpc2c wrote it. That version is now {destination}."
                )
            del self.digests[name]

    def back_up(self, name: str) -> None:
        """Bring into the transaction a file or directory that is about to change in place."""
        path, backup_path = self.path / name, None
        if path.exists():
            backup_path = self._allocate_backup_path()
            backup_path.parent.mkdir(exist_ok=True)
            path.copy(backup_path, follow_symlinks=False, preserve_metadata=True)
        self._undo_log.append((name, backup_path))

    def replace_untracked_file(self, name: str, content: bytes | None) -> None:
        """Atomically replace a hidden file that is not in the manifest. None deletes it."""
        if self._find_initial_content(name) == self.path / name:
            self.back_up(name)
        if content is None:
            (self.path / name).unlink(missing_ok=True)
        else:
            write_atomically(self.path / name, content)

    def track_file(self, name: str) -> None:
        """Add to the manifest a file that an external tool wrote."""
        self.digests[name] = hash_file(self.path / name)

    def archive_initial_files(self, reason: str) -> None:
        """Copy the run as it was on entry, without samples and build output, to `superseded/N/`."""
        destination = find_unused_path(self.path / f"superseded/{n}" for n in count(1))
        self._undo_log.append((destination.relative_to(self.path).as_posix(), None))
        for name in [*self._initial_names, MANIFEST_FILE]:
            if {"samples", ".pio"}.isdisjoint(Path(name).parts):
                _copy_file(self._find_initial_content(name), destination / name)
        self._messages.append(f"The previous validated results are now in {destination}: {reason}.")

    def copy_current_files(self, destination: Path) -> None:
        """Copy the tracked files and the manifest to a new run directory."""
        for name in [*self.digests, MANIFEST_FILE]:
            _copy_file(self.path / name, destination / name)

    def _find_initial_content(self, name: str) -> Path | None:
        """Return where the content that `name` had on entry is now, or None if it had none."""
        return next((path for logged, path in self._undo_log if logged == name), self.path / name)

    def _allocate_backup_path(self) -> Path:
        return self.path / _BACKUP_DIRECTORY / uuid4().hex

    def _move_file(self, name: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(destination)
        self._undo_log.append((name, destination))
        self._remove_empty_parents(self.path / name)

    def _remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):  # Raised by the first parent that is not empty.
            for parent in path.relative_to(self.path).parents[:-1]:
                (self.path / parent).rmdir()

    def _commit(self) -> None:
        _delete_path(self.path / _BACKUP_DIRECTORY)
        for message in self._messages:
            self._notify(message)

    def _roll_back(self) -> None:
        for name, previous_path in reversed(self._undo_log):
            path = self.path / name
            _delete_path(path)
            if previous_path:
                path.parent.mkdir(parents=True, exist_ok=True)
                previous_path.rename(path)
            self._remove_empty_parents(previous_path or path)
        with suppress(OSError):
            for path in self._created_paths:
                path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)


def requires_rollback(error: BaseException | None) -> bool:
    """Return True if `error` ends the command with exit status 2."""
    return isinstance(error, Exception) and not isinstance(error, CheckError)


def find_unused_path(candidates: Iterable[Path]) -> Path:
    return next(path for path in candidates if not os.path.lexists(path))


def _copy_file(source: Path | None, destination: Path) -> None:
    if source and source.is_file():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, destination)


def _delete_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_json_value(value)).encode()).hexdigest()


def to_json_value(value: Any) -> Any:
    """Convert arrays, tuples and paths to JSON's types. Infinity and NaN become None."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def encode_json(value: Any) -> str:
    return json.dumps(to_json_value(value), indent=2, ensure_ascii=False) + "\n"


def encode_npz(arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def read_npz(path: Path) -> dict[str, Array]:
    with np.load(path) as arrays:
        return dict(arrays)
