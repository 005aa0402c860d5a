"""What a run directory keeps for the next training: a checkpoint, and the last trained network.

Both are hidden files outside the manifest, which are deleted when training completes.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from mpc2c.errors import InputError
from mpc2c.pipeline.directory import RunDirectory, encode_npz, hash_file, read_npz
from mpc2c.signals import Array

if TYPE_CHECKING:
    from mpc2c.network.dense import Network
    from mpc2c.pipeline.inputs import PipelineInput

NETWORK_FILE = "policy.onnx"
CHECKPOINT_FILE = ".mpc2c-checkpoint.npz"
PREVIOUS_NETWORK_FILE = ".mpc2c-previous.onnx"
_ARRAY_PREFIX = "state/"


class FileCheckpoint:
    """A `Checkpoint` that is loaded only by a training with the same `key`."""

    def __init__(self, directory: RunDirectory, key: str, notify: Callable[[str], None]) -> None:
        self._directory, self._key, self._notify = directory, key, notify

    def load(self) -> dict[str, Array] | None:
        try:
            arrays = read_npz(self._directory.path / CHECKPOINT_FILE)
        except FileNotFoundError, EOFError, ValueError, BadZipFile:  # Absent or corrupt.
            return None
        if str(arrays.pop("key", "")) != self._key:
            return None
        self._notify("Resuming the interrupted training from its checkpoint.")
        return {name.removeprefix(_ARRAY_PREFIX): array for name, array in arrays.items()}

    def save(self, arrays: Mapping[str, Array]) -> None:
        entries = {_ARRAY_PREFIX + name: array for name, array in arrays.items()}
        content = encode_npz({"key": np.array(self._key), **entries})
        self._directory.replace_untracked_file(CHECKPOINT_FILE, content)


def preserve_network(directory: RunDirectory) -> None:
    """Copy `policy.onnx`, which is about to be discarded, for a later `--warm-start`."""
    if directory.is_unmodified(NETWORK_FILE):
        content = (directory.path / NETWORK_FILE).read_bytes()
        directory.replace_untracked_file(PREVIOUS_NETWORK_FILE, content)


def read_initial_network(directory: RunDirectory, source: PipelineInput) -> tuple[Network, str]:
    """Return the directory's latest network and its digest, if it has the signals of `source`."""
    from mpc2c.network.onnx_read import read_onnx

    paths = (directory.path / name for name in (NETWORK_FILE, PREVIOUS_NETWORK_FILE))
    if not (path := next((path for path in paths if path.is_file()), None)):
        raise InputError(
            f"{directory.path} holds no network to start from: omit --warm-start, "
            "or name the earlier run's directory with -o"
        )
    network = read_onnx(path)
    for side in ("inputs", "outputs"):
        actual, expected = ([s.name for s in getattr(x, side)] for x in (network, source.problem))
        if actual != expected:
            raise InputError(
                f"the network in {directory.path} has the {side} {', '.join(actual)}, and "
                f"{source.name} has {', '.join(expected)}: omit --warm-start"
            )
    return network, hash_file(path)


def delete_resume_files(directory: RunDirectory) -> None:
    for name in (CHECKPOINT_FILE, PREVIOUS_NETWORK_FILE):
        directory.replace_untracked_file(name, None)
