"""The options and the result of training. This module does not import torch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from mpc2c.errors import InputError
from mpc2c.network.dense import Network
from mpc2c.problem import checks
from mpc2c.signals import Array

ACTIVATIONS = ("relu", "tanh", "sigmoid")
RECIPES = ("default", "paper")
MAX_HIDDEN_LAYERS = 6
MAX_LAYER_WIDTH = 1_024
MAX_WEIGHT_COUNT = 100_000
MAX_INSTRUCTION_BUDGET = 10_000_000
DEFAULT_TIME_LIMIT_S = 300


@dataclass(frozen=True)
class TrainOptions:
    hidden: tuple[int, ...] | None = None
    """Hidden layer widths; empty for a linear gain. None enables the architecture search."""
    budget: int | None = None
    """The maximum number of LX6 instructions per evaluation."""
    activation: str | None = None
    recipe: str = "default"
    time_limit_s: float | None = None
    """The wall-clock time after which training returns its best network. None is the default."""

    def compute_deadline(self, default_limit_s: float = DEFAULT_TIME_LIMIT_S) -> float:
        """Return the value of `time.monotonic` at which a training that starts now must stop."""
        return time.monotonic() + (self.time_limit_s or default_limit_s)

    def __post_init__(self) -> None:
        checks.require_known([self.recipe], "recipe", RECIPES)
        checks.require_known(
            [self.activation] if self.activation else [], "activation", ACTIVATIONS
        )
        if self.budget is not None:
            checks.require_count(self.budget, "the instruction budget", MAX_INSTRUCTION_BUDGET)
        limit_s = self.time_limit_s
        if limit_s is not None and checks.require_number(limit_s, "the time limit") <= 0:
            raise InputError(f"the time limit must be more than 0 seconds, not {limit_s:g}")
        widths = [
            checks.require_count(w, "a hidden layer's width", MAX_LAYER_WIDTH)
            for w in self.hidden or ()
        ]
        weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
        if len(widths) > MAX_HIDDEN_LAYERS or weight_count > MAX_WEIGHT_COUNT:
            raise InputError(
                f"hidden={self.hidden} is too large: training takes at most {MAX_HIDDEN_LAYERS}"
                f" hidden layers and {MAX_WEIGHT_COUNT:,} weights"
            )


class Checkpoint(Protocol):
    """Storage from which an interrupted training resumes."""

    def load(self) -> dict[str, Array] | None:
        """Return what a training with the same inputs and options last saved, or None."""

    def save(self, arrays: Mapping[str, Array]) -> None:
        """Replace the stored arrays atomically. They may hold numbers or strings, not objects."""


@dataclass(frozen=True)
class Candidate:
    """A network evaluated after quantization: an entry of `train.candidates` in `summary.json`."""

    sizes: tuple[int, ...]
    activation: str
    instructions: int
    measure: str
    """The name of the metric in `quality`, such as "cost ratio". Lower values are better."""
    quality: float
    goal: float
    """The `quality` at which the architecture search stops."""
    passed: bool
    chosen: bool = False
    note: str = ""
    """The reason for a failure."""


@dataclass(frozen=True, eq=False)
class TrainingResult:
    network: Network
    calibration_inputs: Array
    """The calibration inputs for quantization, of shape (samples, inputs)."""
    candidates: tuple[Candidate, ...]
    quantization_tolerance: float | None = None
    """The quantization tolerance at which the network was evaluated."""
    counterexamples: Array | None = None
    """For an MPC: initial states, each followed by constants, from which some candidate failed."""
