"""The result of one stage, and of a whole command."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mpc2c.errors import InputError

if TYPE_CHECKING:
    from mpc2c.integer.controller import IntegerController
    from mpc2c.integer.network import IntegerNetwork
    from mpc2c.loop.rollout import Rollouts

SUMMARY_FILE = "summary.json"
CONTROLLER_FILE = "controller.json"


@dataclass
class StageResult:
    message: str = ""
    """One line for the console and the report."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The stage's section of `summary.json`."""
    reasons: list[str] = field(default_factory=list)
    """Why the stage's check failed. Empty if it passed."""
    is_fatal: bool = False
    """Whether the failure prevents later stages from running."""


@dataclass(frozen=True)
class Result:
    folder: Path
    """The run directory."""
    summary: dict[str, Any]
    """The content of `summary.json`."""
    reasons: list[str]
    """Why the command's checks failed. Empty if they passed."""
    runs: dict[str, Rollouts] = field(default_factory=dict, repr=False)
    """After `simulate`, the rollouts of each controller."""

    @property
    def passed(self) -> bool:
        return not self.reasons

    @cached_property
    def controller(self) -> IntegerNetwork:
        """The integer network: physical units in and out, bit-exact with the exported C."""
        if "quantize" not in self.summary:
            raise InputError(f"{self.folder} holds no controller yet: make one with `mpc2c run`")
        return read_integer_network(self.folder)

    @cached_property
    def stateful_controller(self) -> IntegerController:
        """An MPC's `policy_init` and `policy_step`, bit-exact with the exported C."""
        return read_integer_controller(self.folder, self.controller)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a run directory without loading the model or running any stage."""
        try:
            summary = json.loads(Path(folder, SUMMARY_FILE).read_bytes())
            return cls(Path(folder), summary, summary["reasons"])
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(
                f"{folder} holds no run: make one with `mpc2c run`, or name its directory with -o"
            ) from None


def get_default_output_directory(model: str | Path) -> Path:
    return Path("runs", Path(model).stem)


def read_integer_network(run_directory: Path) -> IntegerNetwork:
    from mpc2c.integer.network import IntegerNetwork

    return IntegerNetwork.from_json((run_directory / "integer.json").read_text(encoding="utf-8"))


def read_integer_controller(
    run_directory: Path, network: IntegerNetwork | None = None
) -> IntegerController:
    """Return an MPC's controller around the stored `network`. One with no state has no file."""
    from mpc2c.integer.controller import IntegerController

    network, path = network or read_integer_network(run_directory), run_directory / CONTROLLER_FILE
    if not path.exists():
        return IntegerController.from_network(network)
    return IntegerController.from_json(path.read_text(encoding="utf-8"), network)
