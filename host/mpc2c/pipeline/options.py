"""The options of a command, which the run directory remembers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from mpc2c.errors import InputError
from mpc2c.pipeline.directory import hash_file, to_json_value
from mpc2c.problem.checks import require_number
from mpc2c.sampling.logs import require_log_size
from mpc2c.target.tools import TARGETS, is_emulator_available
from mpc2c.training.options import TrainOptions

# Giving one option of a group discards the remembered values of the others.
_OPTION_GROUPS = ({"hidden", "budget"}, {"samples", "data"}, {"target", "port"})


@dataclass(frozen=True)
class Options:
    """Each field name is a command-line option, a keyword of `run`, and a key in stored files."""

    seed: int = 0
    samples: int | None = None
    data: str | None = None
    multimodal: bool | None = None
    scheduler: str | None = None
    symbols: tuple[str, ...] = ()
    hidden: tuple[int, ...] | None = None
    budget: int | None = None
    activation: str | None = None
    recipe: str = "default"
    time_limit: float | None = None
    tolerance: float | None = None
    name: str = "policy"
    target: str | None = None
    port: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**32):
            raise InputError(f"--seed must be an integer from 0 to 2^32 - 1, not {self.seed}")
        if self.samples is not None and self.data is not None:
            raise InputError(f"--data takes its labels from the log: omit --samples {self.samples}")
        if not isinstance(self.multimodal, bool | None):
            raise InputError(f"multimodal must be True, False or None, not {self.multimodal!r}")
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise InputError(f"--tolerance is a fraction between 0 and 1, not {self.tolerance}")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", self.name):
            raise InputError(
                f"--name {self.name!r} cannot prefix C identifiers: "
                "use a letter, then up to 39 letters, digits and underscores"
            )
        if self.target not in (None, *TARGETS):
            raise InputError(f"--target must be one of {', '.join(TARGETS)}, not {self.target!r}")
        self.to_train_options()  # Validates the training options.

    @property
    def resolved_target(self) -> str:
        """`target`, or its default on this computer."""
        host_target = "emulator" if is_emulator_available() else "native"
        return self.target or ("esp32" if self.port else host_target)

    @property
    def uses_external_target(self) -> bool:
        """Whether the target is reached through a serial port, and not started by mpc2c."""
        return self.resolved_target == "esp32" or self.port is not None

    def to_train_options(self) -> TrainOptions:
        return TrainOptions(self.hidden, self.budget, self.activation, self.recipe, self.time_limit)

    @classmethod
    def merge(cls, remembered: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """Apply `remembered`, then `given`, over the defaults. A value of None is not given."""
        if unknown := given.keys() - {field.name for field in fields(cls)}:
            raise InputError(f"there is no option named {', '.join(sorted(unknown))}")
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() & {"time_limit", "tolerance"}:  # JSON has no NaN or infinity.
            given[name] = require_number(given[name], get_flag(name))
        given = to_json_value(given)
        if "data" in given:
            given["data"] = str(Path(given["data"]).resolve())
        replaced = set(given).union(*(group for group in _OPTION_GROUPS if group & given.keys()))
        if given.get("target") == "esp32":
            replaced.discard("port")
        retained = {name: value for name, value in remembered.items() if name not in replaced}
        return cls(**{name: _to_tuples(value) for name, value in (retained | given).items()})

    def get_non_defaults(self) -> dict[str, Any]:
        """Return the options that differ from their defaults. `scheduler` affects no result."""
        defaults = vars(Options(scheduler=self.scheduler))
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def get_cache_value(self, name: str) -> object:
        """Return what a result depends on: the option's value, or for `data` the log's digest."""
        if name != "data" or self.data is None:
            return getattr(self, name)
        try:
            require_log_size(self.data)
            return hash_file(Path(self.data))
        except OSError as error:
            raise InputError(
                f"cannot read the log {self.data} ({error.strerror}): "
                "give its path with --data, or sample instead with --defaults"
            ) from None


def get_flag(option_name: str) -> str:
    """Return the command-line flag for an attribute of `Options`."""
    return "--" + option_name.removeprefix("resolved_").replace("_", "-")


def format_flags(options: Mapping[str, Any]) -> str:
    """Format options as command-line arguments."""
    flags = []
    for name, value in options.items():
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value)) or "none"
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags.append(f"{get_flag(name)} {value}")
    return " ".join(flags)


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
