"""Evaluate an MPC at random probe points, to validate it and to choose scales and step sizes."""

from collections.abc import Callable
from math import ceil
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.signals import Array, Signal, get_half_widths, sample_uniform

if TYPE_CHECKING:
    from mpc2c.problem.mpc import MPC

INTEGRATORS = ("rk4", "euler")

_PROBE_COUNT = 128
_MAX_SUBSTEPS = 64  # bounds the substeps where a discontinuity prevents convergence


def integrate_ode(
    derivative: Callable[[ca.SX], ca.SX], x: ca.SX, dt: float, integrator: str, substeps: int
) -> ca.SX:
    """Return the state after `dt` seconds, by explicit Euler or RK4 in `substeps` equal steps."""
    h = dt / substeps
    for _ in range(substeps):
        k1 = derivative(x)
        if integrator == "euler":
            x = x + h * k1
        else:
            k2 = derivative(x + h / 2 * k1)
            k3 = derivative(x + h / 2 * k2)
            k4 = derivative(x + h * k3)
            x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return x


def sample_probes(mpc: MPC) -> tuple[Array, Array, Array]:
    """Return uniform samples of (x, u, p) over their ranges, with one column per probe."""
    signals = mpc.inputs + mpc.outputs
    values = sample_uniform(signals, _PROBE_COUNT, np.random.default_rng(0)).T
    x, p, u = np.split(values, [len(mpc.states), len(mpc.inputs)])
    return x, u, p


def _require_finite(mpc: MPC, values: Array, names: list[str]) -> None:
    for row, probe in np.argwhere(~np.isfinite(values))[:1]:
        x, u, p = (part[:, probe] for part in sample_probes(mpc))
        signals = zip(mpc.inputs + mpc.outputs, [*x, *p, *u], strict=True)
        location = ", ".join(f"{signal.name} = {value:.3g}" for signal, value in signals)
        raise InputError(
            f"{names[row]} is {values[row, probe]} at {location}: narrow the region or guard the "
            "expression, and take functions such as sin from casadi, not math"
        )


def estimate_stable_substeps(mpc: MPC, dynamics: ca.Function) -> int:
    """Validate the dynamics, and return the number of RK4 substeps for the fastest mode."""
    x, u, p = sample_probes(mpc)
    constants = list(mpc.constants.values())
    change, stacked_jacobians = (value.full() for value in dynamics(x, u, p, constants))
    _require_finite(mpc, change, [f"the dynamics of {state.name!r}" for state in mpc.states])
    if mpc.plant.discrete:
        change = change - x
    for i, state in enumerate(mpc.states):
        if state.periodic:
            shifted = x + 2 * np.pi * (np.arange(len(x)) == i)[:, None]
            shifted_change = (
                dynamics(shifted, u, p, constants)[0].full() - mpc.plant.discrete * shifted
            )
            if np.any(abs(shifted_change - change).max(1) > 1e-6 * abs(change).max(1) + 1e-12):
                raise InputError(
                    f"{state.name!r} is periodic, but the dynamics change when it shifts by 2 pi: "
                    "use radians, or remove periodic=True"
                )
    jacobians = np.stack(np.hsplit(stacked_jacobians, _PROBE_COUNT))
    jacobians = np.nan_to_num(jacobians, posinf=0, neginf=0)
    eigenvalues = np.linalg.eigvals(jacobians)
    spectral_radius = np.quantile(abs(eigenvalues).max(1), 0.95)
    return 1 if mpc.plant.discrete else max(1, ceil(spectral_radius * mpc.dt))


def estimate_scales(mpc: MPC) -> tuple[float, Array]:
    """Return a typical stage cost and each constraint's range, for unit-independent scaling."""
    stage = mpc.evaluate_stage(*sample_probes(mpc))
    costs = np.vstack([stage.cost.full(), stage.terminal_cost.full()])
    constraints = np.vstack([part.full().reshape(-1, _PROBE_COUNT) for part in stage[3:]])
    _require_finite(mpc, costs, ["cost", "terminal_cost"])
    _require_finite(mpc, constraints, [f"the constraint {name!r}" for name in mpc.constraint_names])
    cost_scale = costs[0].std() + costs[1].std() / mpc.horizon
    if not cost_scale > 1e-14 * abs(costs).max():
        raise InputError("the cost is constant: make it depend on the states or the inputs")
    ranges = np.ptp(constraints, axis=1)
    for i, name in enumerate(mpc.constraint_names):
        for state, declared in mpc.plant.states.items():
            width = declared.limits[1] - declared.limits[0]
            if name.startswith((f"{state} >= ", f"{state} <= ")) and np.isfinite(width):
                ranges[i] = width
    return float(cost_scale), np.where(ranges > 0, ranges, 1.0)


def describe_measurements(mpc: MPC) -> tuple[Signal, ...]:
    """Return each declared measurement with its range over the region.

    It is periodic if a turn of a periodic state changes it by a nonzero number of whole turns.
    """
    (x, _, p), declared = sample_probes(mpc), mpc.plant.measurements
    values = mpc.evaluate_measurements(x, p).full()
    _require_finite(mpc, values, [f"the measurement {name!r}" for name in declared])
    is_periodic = np.zeros(len(declared), bool)
    for i in (i for i, state in enumerate(mpc.states) if state.periodic):
        shifted = x + 2 * np.pi * (np.arange(len(x)) == i)[:, None]
        turns = (mpc.evaluate_measurements(shifted, p).full() - values) / (2 * np.pi)
        for name, row in zip(declared, turns, strict=True):
            if not abs(row - round(row[0])).max() < 1e-6:
                raise InputError(
                    f"the measurement {name!r} changes by {row[0]:.4g} turns when the periodic "
                    f"{mpc.states[i].name!r} turns once: give it in radians of that angle, or "
                    "remove periodic=True"
                )
        is_periodic |= turns[:, 0].round() != 0
    low, high = np.where(is_periodic, [[-np.pi], [np.pi]], [values.min(1), values.max(1)])
    return tuple(
        Signal(name, str(entry.unit), float(low[i]), float(high[i]), bool(is_periodic[i]))
        for i, (name, entry) in enumerate(declared.items())
    )


def estimate_terminal_ranges(mpc: MPC) -> Array:
    """Return each terminal constraint's range over the region."""
    x, _, p = sample_probes(mpc)
    values = mpc.evaluate_terminal_constraints(x, p).full().reshape(-1, _PROBE_COUNT)
    _require_finite(mpc, values, [f"the constraint {n!r}" for n in mpc.terminal_constraint_names])
    ranges = np.ptp(values, axis=1)
    return np.where(ranges > 0, ranges, 1.0)


def build_converged_step(
    mpc: MPC, dynamics: ca.Function, stable_substeps: int, tolerance: float
) -> ca.Function:
    """Return (x, u, p, constants) -> the state's change in one period, by RK4.

    The substeps double, from `stable_substeps`, until the next doubling alters the change by less
    than `tolerance` of itself at 95% of the probes.
    """
    x, u, p = mpc.make_symbols()
    constants = ca.SX.sym("c", len(mpc.constants))
    probes, scale = sample_probes(mpc), get_half_widths(mpc.states)[:, None]

    def build_step(substeps: int) -> tuple[ca.Function, Array]:
        change = integrate_ode(
            lambda change: dynamics(x + change, u, p, constants), 0 * x, mpc.dt, "rk4", substeps
        )
        step = ca.Function("plant_step", [x, u, p, constants], [change])
        return step, step(*probes, list(mpc.constants.values())).full() / scale

    substeps = stable_substeps
    step, change = build_step(substeps)
    while substeps < max(_MAX_SUBSTEPS, 4 * stable_substeps):
        substeps *= 2
        finer_step, finer_change = build_step(substeps)
        # A probe that leaves the domain of the dynamics gives NaN, and counts as converged.
        error = abs(finer_change - change).max(0) - tolerance * abs(change).max(0)
        if np.mean(error > 1e-13) <= 0.05:
            break
        step, change = finer_step, finer_change
    return step
