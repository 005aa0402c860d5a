"""The past inputs that become states: for a delay, a rate limit, a change cost or a measurement."""

from math import isfinite

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.problem.plant import MAX_STATES, Plant
from mpc2c.signals import Array, Signal

_RATE_TOLERANCE = 1e-3  # of a limit on the change in one step


class InputHistory:
    """The controller's last `depth` outputs, newest first, after the plant's states in `x`."""

    def __init__(self, plant: Plant, dt: float, has_change_cost: bool) -> None:
        self._plant = plant
        self.min_changes, self.max_changes = dt * np.transpose(
            [entry.rate_limits for entry in plant.inputs.values()]
        )
        """The limits on each input's change in one step, which may be infinite."""
        self.rate_constraint_count = int(np.isfinite([self.min_changes, self.max_changes]).sum())
        self._is_measured = plant.measurement_function.jac_sparsity(0, 1).nnz() > 0
        needs_previous = has_change_cost or self.rate_constraint_count > 0
        self.depth = max(plant.delay + self._is_measured, int(needs_previous))
        self.signals = tuple(
            Signal(f"{name}[k-{age}]", str(entry.unit), *entry.limits)
            for age in range(1, self.depth + 1)
            for name, entry in plant.inputs.items()
        )
        self.indices = slice(len(plant.states), len(plant.states) + len(self.signals))
        """Of `signals` among the MPC's states."""
        if self.indices.stop > MAX_STATES:
            raise InputError(
                f"{len(plant.states)} states and {len(self.signals)} past inputs exceed the limit "
                f"of {MAX_STATES} states: reduce `delay`, with a longer dt if need be"
            )

    def get_past_input(self, x: ca.SX, age: int) -> ca.SX:
        """Return the controller's output of `age` steps ago, from 1 to `depth`."""
        count = len(self._plant.inputs)
        first = len(self._plant.states) + (age - 1) * count
        return x[first : first + count]

    def get_acting_input(self, x: ca.SX, u: ca.SX) -> ca.SX:
        """Return the input that acts on the plant in the period in which the output is `u`."""
        return self.get_past_input(x, self._plant.delay) if self._plant.delay else u

    def get_measured_input(self, x: ca.SX) -> ca.SX:
        """Return the input that acted in the last period, if a measurement depends on it."""
        if self._is_measured:
            return self.get_past_input(x, self._plant.delay + 1)
        return ca.SX.zeros(len(self._plant.inputs))

    def shift(self, x: ca.SX, u: ca.SX) -> ca.SX:
        """Return the past inputs of the next step."""
        inputs = [u, *(self.get_past_input(x, age) for age in range(1, self.depth))]
        return ca.vertcat(ca.SX(0, 1), *inputs[: self.depth])

    def build_rate_constraints(self, x: ca.SX, u: ca.SX) -> dict[str, ca.SX]:
        """Return g of each constraint g <= 0, by name."""
        constraints = {}
        for i, (name, entry) in enumerate(self._plant.inputs.items()):
            low, high = entry.rate_limits
            if isfinite(low):
                change = u[i] - self.get_past_input(x, 1)[i]
                constraints[f"rate of {name} >= {low:g}"] = self.min_changes[i] - change
            if isfinite(high):
                change = u[i] - self.get_past_input(x, 1)[i]
                constraints[f"rate of {name} <= {high:g}"] = change - self.max_changes[i]
        return constraints

    def get_rate_limited_mask(self, inputs: Array, controls: Array) -> Array:
        """Return True for each row in which a control is at a rate limit, or nearly."""
        margin = _RATE_TOLERANCE * np.minimum(-self.min_changes, self.max_changes)
        margin = np.where(np.isfinite(margin), margin, 0)
        neighbors = controls - margin, controls + margin
        return np.any([self.limit_rates(inputs, u) != u for u in neighbors], axis=(0, 2))

    def limit_rates(self, inputs: Array, controls: Array) -> Array:
        """Clip each row of `controls` to the rate limits, from the last output in `inputs`."""
        if not self.rate_constraint_count:
            return controls
        previous = inputs[:, self.indices][:, : len(self._plant.inputs)]
        return np.clip(controls, previous + self.min_changes, previous + self.max_changes)
