"""The `simulate` stage: closed-loop rollouts on the host, as a CSV file and a plot."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpc2c.errors import InputError
from mpc2c.files import format_csv_header
from mpc2c.loop.feedback import Controller
from mpc2c.loop.rollout import Rollouts, get_region_center, sample_region, simulate
from mpc2c.pipeline.inputs import PipelineInput
from mpc2c.pipeline.result import StageResult, read_integer_controller
from mpc2c.pipeline.runner import Runner
from mpc2c.pipeline.stages.host import read_float_network
from mpc2c.problem import checks
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, make_rng

CONTROLLER_NAMES = ("solver", "float", "integer")
MAX_CSV_ROWS = 5_000_000
_RANDOM_ROLLOUT_COUNT = 4


@dataclass(frozen=True, eq=False)
class SimulationRequest:
    controllers: tuple[str, ...]
    initial_states: Array
    """One row of controller inputs for each rollout. Empty selects the default rollouts."""
    step_count: int | None


def parse_request(
    source: PipelineInput, controllers: Sequence[str], starts: Sequence[Any], steps: int | None
) -> SimulationRequest:
    """Validate the arguments of `mpc2c.simulate`."""
    if source.kind != "mpc":
        raise InputError(f"{source.name} is a Program, and only an MPC has a plant to simulate")
    names = tuple(dict.fromkeys([controllers] if isinstance(controllers, str) else controllers))
    checks.require_known(names or [""], "controller", CONTROLLER_NAMES)
    if steps is not None:
        rollout_count = len(names) * (len(starts) or 1 + _RANDOM_ROLLOUT_COUNT)
        checks.require_count(
            steps, f"--steps, for {rollout_count} rollouts,", MAX_CSV_ROWS // rollout_count
        )
    initial_states = np.array([_parse_initial_state(source.problem, start) for start in starts])
    return SimulationRequest(names, initial_states, steps)


def _parse_initial_state(mpc: MPC, values: Mapping[str, float] | Sequence[float]) -> Array:
    """Omitted values default to the set point, or to the first row of the reference."""
    names, state_count = [signal.name for signal in mpc.inputs], len(mpc.states)
    initial_state = np.array(mpc.setpoint)
    if mpc.reference is not None:
        initial_state[state_count:], names = mpc.reference[0], names[:state_count]
        initial_state = mpc.get_targets(initial_state)
    if not isinstance(values, Mapping):
        counts = mpc.plant_state_count, state_count, len(names)
        if np.ndim(values) != 1 or len(values) not in counts:
            raise InputError(f"--start needs a value for each of {', '.join(names)}, not {values}")
        values = dict(zip(names, values, strict=False))
    checks.require_known(values, "state", names)
    for name, value in values.items():
        initial_state[names.index(name)] = checks.require_number(
            value, f"the initial value of {name!r}"
        )
    return initial_state


def simulate_closed_loop(runner: Runner, request: SimulationRequest) -> StageResult:
    from mpc2c.report.trajectories import render_simulation_png

    mpc, initial_states = runner.source.problem, request.initial_states
    if not len(initial_states):
        rng = make_rng(runner.options.seed, "simulate")
        random_states = sample_region(mpc, _RANDOM_ROLLOUT_COUNT, rng)
        initial_states = np.vstack([get_region_center(mpc), random_states])
    step_count = request.step_count or runner.criteria.steps
    rollouts = runner.shared["rollouts"] = {
        name: simulate(mpc, _make_controller(runner, name), initial_states, step_count)
        for name in request.controllers
    }
    table, plot = _format_csv(mpc, rollouts), render_simulation_png(mpc, rollouts)
    runner.write_files({"simulation.csv": table, "simulation.png": plot})
    costs = (f"{batch.costs.sum(1).mean():.4g} ({name})" for name, batch in rollouts.items())
    return StageResult(
        f"{len(initial_states)} x {step_count:,} steps, at a mean cost of {', '.join(costs)}"
    )


def _make_controller(runner: Runner, name: str) -> Controller:
    from mpc2c.codegen.compiled import CompiledPolicy
    from mpc2c.loop.receding_horizon import RecedingHorizonController

    if name == "solver":
        return RecedingHorizonController(runner.source.problem, runner.solver)
    root = runner.directory.path
    if name == "float":
        return read_float_network(root)
    controller = read_integer_controller(root)
    return CompiledPolicy(controller.network, controller)


def _format_csv(mpc: MPC, rollouts: Mapping[str, Rollouts]) -> str:
    """The columns have the model's signal names, so that `--data` can read the file."""
    names = [signal.name for signal in (*mpc.inputs, *mpc.outputs)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    text.write(format_csv_header(["controller", "run", "time"], names, ["cost"]))
    for controller, batch in rollouts.items():
        values = np.dstack([batch.inputs[:, :-1], batch.outputs, batch.costs])
        for rollout_index, rows in enumerate(values):
            for step, row in enumerate(rows.tolist()):
                writer.writerow([controller, rollout_index, f"{step * mpc.dt:.12g}", *row])
    return text.getvalue()
