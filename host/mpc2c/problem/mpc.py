"""A model predictive controller: a plant, a cost, constraints and a horizon."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import isclose, isfinite
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.network.dense import Equilibrium
from mpc2c.problem import checks, probing, regulator
from mpc2c.problem.equilibrium import find_equilibrium
from mpc2c.problem.history import InputHistory
from mpc2c.problem.nlp import Nlp, transcribe_mpc
from mpc2c.problem.plant import (
    MAX_RUN_TIME_PARAMETERS,
    Disturbance,
    Parameter,
    ParameterDeclaration,
    Plant,
    Uncertain,
    validate_parameters,
)
from mpc2c.problem.tracing import stack_column
from mpc2c.signals import Array, Signal, get_half_widths, wrap_angle

MAX_HORIZON = 1_000
MAX_STEPS = 20_000
MAX_CONSTRAINTS = 128

_ACCURATE_TOLERANCE, _TRAINING_TOLERANCE = 1e-5, 3e-3  # of the state's change in one period
_STATE_NOISE = 2e-4  # of half its region: assumed for a state that is measured directly


class StageTerms(NamedTuple):
    """The CasADi expressions of one step of the horizon."""

    next_state: ca.SX
    cost: ca.SX
    terminal_cost: ca.SX
    input_constraints: ca.SX
    """The path constraints g <= 0 that depend on an input."""
    state_constraints: ca.SX
    """State limits and the other path constraints. The initial state is exempt."""


class MPC:
    """Minimize `cost(x, u)` over `horizon` steps of `dt` seconds, plus `terminal_cost(x)`.

    `constraints(x, u)` hold at each step, and `terminal_constraints(x)`, which may use ==, at the
    last predicted state. Each of these functions may take the parameters `p` as a last argument.
    `reference` is a trajectory of the run-time parameters, whose last value is held.
    `steps` is the number of control steps over which the closed-loop cost is summed.
    `input_change_cost(du)` is added at each step, and `terminal_cost="lqr"` is the cost to go of
    the problem linearized at the set point.

    `states` are the plant's, followed by the past inputs of `history`. The control law's `inputs`
    are those, then the run-time parameters and disturbances. Its `outputs` are the plant's inputs.
    """

    def __init__(
        self,
        plant: Plant,
        dt: float,
        horizon: int,
        cost: Callable[..., Any],
        terminal_cost: Callable[..., Any] | str | None = None,
        setpoint: Mapping[str, float] | None = None,
        *,
        parameters: Mapping[str, ParameterDeclaration] | None = None,
        input_change_cost: Callable[..., Any] | None = None,
        constraints: Callable[..., Any] | None = None,
        terminal_constraints: Callable[..., Any] | None = None,
        reference: Mapping[str, Sequence[float]] | None = None,
        integrator: str = "rk4",
        substeps: int | None = None,
        steps: int | None = None,
    ) -> None:
        if not isinstance(plant, Plant):
            raise InputError(f"the first argument of MPC must be a Plant, not {plant!r}")
        self.plant = plant
        self.dt = checks.require_number(dt, "dt")
        if self.dt <= 0:
            raise InputError(f"dt must be positive, not {dt!r}: give the step in seconds")
        if plant.dt is not None and not isclose(self.dt, plant.dt, rel_tol=1e-6):
            raise InputError(
                f"dt is {self.dt:g}, but the plant is sampled every {plant.dt:g} s: make them equal"
            )
        self.horizon = checks.require_count(horizon, "horizon", MAX_HORIZON)
        self.steps = None if steps is None else checks.require_count(steps, "steps", MAX_STEPS)
        checks.require_known([integrator], "integrator", probing.INTEGRATORS)
        if is_lqr := isinstance(terminal_cost, str):
            checks.require_known([terminal_cost], "terminal cost", ["lqr"])
            terminal_cost = None
        self.plant_state_count = len(plant.states)
        self.history = InputHistory(plant, self.dt, input_change_cost is not None)
        self._declare_signals(validate_parameters(parameters, plant.states))
        self.reference = None if reference is None else self._parse_reference(reference)
        self.setpoint = self._compute_nominal_inputs(setpoint or {})
        """The controller's inputs at the set point: states, then nominal parameters."""
        self.declared_setpoint = dict(setpoint or {})
        self.integrator = integrator
        prediction = self._discretize_plant(integrator, substeps)
        self._declare_measurements()
        self._trace_stage(
            prediction, cost, terminal_cost, input_change_cost, constraints, terminal_constraints
        )
        self.cost_scale, self.constraint_ranges = probing.estimate_scales(self)
        self.terminal_constraint_ranges = probing.estimate_terminal_ranges(self)
        self.equilibrium: Equilibrium = find_equilibrium(self)
        self.setpoint = np.where(self.declared_mask, self.setpoint, self.equilibrium.input)
        if is_lqr or self.disturbance_mask.any():
            regulator.require_declared_references(self)
        if self.disturbance_mask.any():
            regulator.require_offset_free_targets(self)
            self._replace_costs(*regulator.center_costs(self))
        if is_lqr:
            self._replace_costs(*regulator.add_lqr_terminal_cost(self))
        constants = self.constants, self.uncertain_regions
        settings = plant.states, self.inputs, self.outputs, constants, self.dt, self.horizon
        table = None if self.reference is None else self.reference.tolist()
        terminal = self._terminal_constraints.serialize(), self.terminal_equality_count
        content = (
            self._stage.serialize(),
            terminal,
            settings,
            self.steps,
            self.setpoint.tolist(),
            table,
            (self._measure.serialize(), self.step_inputs, self.measurement_noise.tolist()),
            (self.has_estimator, self.disturbance_mask.tolist()),
        )
        self._digest = hashlib.sha256(repr(content).encode()).digest()

    # Equal by content, so that a worker process compiles its copies of an MPC only once.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, MPC) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "nlp"}

    def _declare_signals(self, mpc_parameters: dict[str, ParameterDeclaration]) -> None:
        plant = self.plant
        checks.require_unique(plant.states, plant.inputs, plant.parameters, mpc_parameters)
        checks.require_unique(plant.measurements, mpc_parameters)
        for name, entry in mpc_parameters.items():
            if isinstance(entry, Disturbance):
                raise InputError(f"{name!r} is a Disturbance: declare it in the Plant's parameters")
        merged = {
            name: Parameter(p.unit, region=p.region) if isinstance(p, Disturbance) else p
            for name, p in (plant.parameters | mpc_parameters).items()
        }
        self.parameters = {n: p for n, p in merged.items() if isinstance(p, Parameter)}
        self.constants = {
            name: entry.value if isinstance(entry, Uncertain) else entry
            for name, entry in merged.items()
            if not isinstance(entry, Parameter)
        }
        self.uncertain_regions: dict[str, tuple[float, float]] = {
            name: entry.region for name, entry in merged.items() if isinstance(entry, Uncertain)
        }
        checks.require_named_items(
            self.parameters, "run-time parameters", (Parameter,), MAX_RUN_TIME_PARAMETERS
        )
        self.states = tuple(
            Signal(name, str(s.unit), s.region[0], s.region[1], bool(s.periodic))
            for name, s in plant.states.items()
        )
        self.states += self.history.signals
        checks.require_unique([state.name for state in self.states], plant.inputs, merged)
        self.outputs = tuple(Signal(n, str(u.unit), *u.limits) for n, u in plant.inputs.items())
        self.inputs = self.states
        self.reference_indices: dict[int, int] = {}
        """Maps the index of each tracked state to the index of its reference in `inputs`."""
        for name, parameter in self.parameters.items():
            periodic = False
            if parameter.tracks:
                state_index = list(plant.states).index(parameter.tracks)
                self.reference_indices[state_index] = len(self.inputs)
                periodic = self.states[state_index].periodic
            low, high = parameter.region
            self.inputs += (Signal(name, str(parameter.unit), low, high, periodic),)
        self.disturbance_mask = np.array(
            [isinstance(plant.parameters.get(signal.name), Disturbance) for signal in self.inputs]
        )
        """For each of `inputs`: True if it is a `Disturbance`."""

    def _declare_measurements(self) -> None:
        plant, (x, _, p), c = self.plant, self.make_symbols(), ca.SX.sym("c", len(self.constants))
        readings = plant.measurement_function(
            x[: self.plant_state_count],
            self.history.get_measured_input(x),
            self._select_plant_parameters(p, c),
        )
        self._measure = ca.Function("measure", [x, p, c], [ca.densify(readings)])
        self.has_estimator = bool(plant.measurements or self.disturbance_mask.any())
        self.measurements = self.states[: self.plant_state_count]
        self.measurement_noise = (
            self.has_estimator * _STATE_NOISE * get_half_widths(self.measurements)
        )
        """The standard deviation of each of `measurements`."""
        if plant.measurements:
            self.measurements = probing.describe_measurements(self)
            self.measurement_noise = np.array([m.noise for m in plant.measurements.values()])
        self.supplied_indices = [
            i for i in range(len(self.states), len(self.inputs)) if not self.disturbance_mask[i]
        ]
        """The indices in `inputs` of the parameters that the caller supplies."""
        self.step_inputs = (*self.measurements, *(self.inputs[i] for i in self.supplied_indices))
        """The inputs of `policy_step`."""
        self.has_state = self.has_estimator or self.history.depth > 0
        """Whether the controller remembers anything from one step to the next."""

    def _select_plant_parameters(self, p: ca.SX, c: ca.SX) -> ca.SX:
        values = dict(
            zip([*self.parameters, *self.constants], ca.vertcat(p, c).nonzeros(), strict=True)
        )
        return stack_column([values[name] for name in self.plant.parameters])

    def _parse_reference(self, reference: Mapping[str, Sequence[float]]) -> Array:
        """Return the reference trajectory. Shape (steps, run-time parameters)."""
        if not isinstance(reference, Mapping) or not reference:
            raise InputError("reference must be a dict from each run-time parameter to its values")
        if self.disturbance_mask.any():
            raise InputError(
                "`reference` cannot be combined with a Disturbance: remove it, and supply the "
                "trajectory at run time through the Parameter"
            )
        checks.require_known(reference, "run-time parameter", self.parameters)
        try:
            columns = np.broadcast_arrays(*(np.ravel(reference[name]) for name in self.parameters))
            table = np.column_stack(columns).astype(float)
        except KeyError as missing:
            raise InputError(f"reference has no values for {missing}: add them") from None
        except ValueError, TypeError:
            raise InputError("reference values must be numbers or equal-length sequences") from None
        checks.require_count(len(table), "the length of reference", MAX_STEPS)
        for (name, parameter), values in zip(self.parameters.items(), table.T, strict=True):
            if not np.all((parameter.region[0] <= values) & (values <= parameter.region[1])):
                raise InputError(f"the reference for {name!r} leaves its region: widen `region`")
        return table

    def _compute_nominal_inputs(self, setpoint: Mapping[str, float]) -> Array:
        if not isinstance(setpoint, Mapping):
            raise InputError("setpoint must be a dict from state names to values")
        checks.require_known(setpoint, "state", self.plant.states)
        values = {}
        for name, state in self.plant.states.items():
            label = f"the set point of {name!r}"
            values[name] = checks.require_number(setpoint.get(name, 0), label)
            if name in setpoint and not state.limits[0] <= values[name] <= state.limits[1]:
                raise InputError(f"{label} lies outside its limits {state.limits}: correct one")
        values |= {signal.name: 0.0 for signal in self.history.signals}
        for column, (name, parameter) in enumerate(self.parameters.items()):
            if parameter.nominal is not None:
                values[name] = checks.require_number(parameter.nominal, f"`nominal` of {name!r}")
            elif self.reference is not None:
                values[name] = self.reference[-1, column]
            elif parameter.tracks and parameter.tracks in setpoint:
                values[name] = values[parameter.tracks]
            else:
                values[name] = sum(parameter.region) / 2
            if parameter.tracks:
                values[parameter.tracks] = values[name]
        return np.array(list(values.values()))

    def _discretize_plant(self, integrator: str, substeps: int | None) -> ca.Function:
        """Choose the substeps, and return the MPC's prediction: (x, u, p, c) -> next state."""
        plant, (x, u, p), c = self.plant, self.make_symbols(), ca.SX.sym("c", len(self.constants))
        plant_parameters = self._select_plant_parameters(p, c)
        plant_x, past = ca.vertsplit(x, [0, self.plant_state_count, len(self.states)])
        self.plant_dynamics = ca.Function(
            "plant_dynamics", [plant_x, u, p, c], [plant.function(plant_x, u, plant_parameters)]
        )
        """(plant's states, acting input, p, constants) -> derivatives, or next states."""
        acting = self.history.get_acting_input(x, u)
        next_plant_x = plant.function(plant_x, acting, plant_parameters)
        # The past inputs are constant during a period, and shift at its end.
        change = ca.vertcat(next_plant_x, past if plant.discrete else ca.SX.zeros(past.numel()))
        dynamics = ca.Function("dynamics", [x, u, p, c], [change, ca.jacobian(change, x)])
        self._stable_substeps = probing.estimate_stable_substeps(self, dynamics)
        self._dynamics = dynamics.slice("dynamics", range(4), [0])
        self._plant_steps: dict[float, ca.Function] = {}
        substeps = substeps or (self._stable_substeps if integrator == "rk4" else 1)
        self.substeps = checks.require_count(
            substeps, "substeps (whose default grows with dt and the fastest mode)", 100
        )
        if not plant.discrete:
            next_plant_x = probing.integrate_ode(
                lambda x: plant.function(x, acting, plant_parameters),
                plant_x,
                self.dt,
                integrator,
                substeps,
            )
        next_state = ca.vertcat(next_plant_x, self.history.shift(x, u))
        return ca.Function("prediction", [x, u, p, c], [next_state])

    def _trace_stage(
        self,
        prediction: ca.Function,
        cost: Any,
        terminal_cost: Any,
        input_change_cost: Any,
        constraints: Any,
        terminal_constraints: Any,
    ) -> None:
        tracer = self.plant.create_tracer(
            self.parameters
            | self.constants
            | {n: Uncertain(self.constants[n], region=r) for n, r in self.uncertain_regions.items()}
        )
        plant_x, u, parameters = tracer.symbols.values()
        x = ca.vertcat(plant_x, *(ca.SX.sym(signal.name) for signal in self.history.signals))
        p, c = ca.vertsplit(parameters, [0, len(self.parameters), parameters.numel()])
        stage_cost, final_cost = tracer.trace_scalar(cost, "cost", "xup"), ca.SX(0)
        if terminal_cost is not None:
            final_cost = tracer.trace_scalar(terminal_cost, "terminal_cost", "xp")
        if input_change_cost is not None:
            change_cost = tracer.trace_scalar(input_change_cost, "input_change_cost", "up")
            stage_cost += ca.substitute(change_cost, u, u - self.history.get_past_input(x, 1))

        inequalities = self.history.build_rate_constraints(x, u)
        for index, (name, state) in enumerate(self.plant.states.items()):
            low, high = state.limits
            limits = {f"{name} >= {low:g}": low - x[index]} if isfinite(low) else {}
            limits |= {f"{name} <= {high:g}": x[index] - high} if isfinite(high) else {}
            if state.penalty is None:
                inequalities |= limits
            else:
                penalty = state.penalty * sum(ca.fmax(g, 0) ** 2 for g in limits.values())
                stage_cost, final_cost = stage_cost + penalty, final_cost + penalty
        if constraints is not None:
            equalities, declared = tracer.trace_constraints(constraints, "constraints", "xup")
            for name in equalities:
                raise InputError(
                    f"the constraint {name!r} must be one comparison, with <= or >=: eliminate a "
                    "variable to state an equality, or move it to `terminal_constraints`"
                )
            acting = self.history.get_acting_input(x, u)
            inequalities |= {
                name: ca.substitute(g, u, acting) if self.plant.delay and ca.depends_on(g, x) else g
                for name, g in declared.items()
            }
        checks.require_named_items(inequalities, "constraints", (ca.SX,), MAX_CONSTRAINTS)
        input_constraints = {name: g for name, g in inequalities.items() if ca.depends_on(g, u)}
        state_constraints = {n: g for n, g in inequalities.items() if n not in input_constraints}
        self.constraint_names = (*input_constraints, *state_constraints)
        """The path constraints, which the closed loop must satisfy too."""
        stage = StageTerms(
            prediction(x, u, p, c),
            stage_cost,
            final_cost,
            stack_column(list(input_constraints.values())),
            stack_column(list(state_constraints.values())),
        )
        self._stage = ca.Function("stage", [x, u, p, c], list(stage))

        equalities, inequalities = {}, {}
        if terminal_constraints is not None:
            equalities, inequalities = tracer.trace_constraints(
                terminal_constraints, "terminal_constraints", "xp"
            )
        rows = equalities | inequalities
        checks.require_named_items(rows, "terminal constraints", (ca.SX,), MAX_CONSTRAINTS)
        for name, row in rows.items():
            if not ca.depends_on(row, x):
                raise InputError(f"the terminal constraint {name!r} involves no state: remove it")
        self.terminal_constraint_names, self.terminal_equality_count = tuple(rows), len(equalities)
        self._terminal_constraints = ca.Function(
            "terminal_constraints", [x, p, c], [stack_column(list(rows.values()))]
        )
        self.nonsmooth_terms = (*self.plant.nonsmooth_terms, *tracer.nonsmooth_terms)

    def _replace_costs(self, arguments: list[ca.SX], stage: StageTerms) -> None:
        self._stage = ca.Function("stage", arguments, list(stage), {"cse": True})
        self.cost_scale = probing.estimate_scales(self)[0]
        vars(self).pop("ignored_mask", None)

    @cached_property
    def target_function(self) -> ca.Function:
        """p -> (x, u): the steady state that holds the set point, or the references in p."""
        return regulator.build_target_function(self)

    @property
    def reference_steps(self) -> int:
        """The length of the reference trajectory, or 0."""
        return 0 if self.reference is None else len(self.reference)

    @property
    def constant_bounds(self) -> tuple[Array, Array]:
        """The lowest and highest value of each of `constants`, which differ if it is uncertain."""
        regions = [self.uncertain_regions.get(n, (v, v)) for n, v in self.constants.items()]
        low, high = np.reshape(regions, (-1, 2)).T
        return low, high

    @property
    def declared_mask(self) -> Array:
        """For each of `inputs`: True unless it is a state whose set point the user left out."""
        mask = np.array([signal.name in self.declared_setpoint for signal in self.inputs])
        mask[[*self.reference_indices, *range(len(self.states), len(self.inputs))]] = True
        return mask

    @cached_property
    def ignored_mask(self) -> Array:
        """For each state: True if it affects no cost and no constraint, even indirectly."""
        x, u, p = self.make_symbols()
        next_state, *objectives = self.evaluate_stage(x, u, p)
        objectives.append(self.evaluate_terminal_constraints(x, p))
        relevant = np.array(ca.which_depends(ca.vertcat(*objectives), x, 1, False))
        coupling = ca.DM(ca.jacobian_sparsity(next_state, x), 1).full() > 0
        for _ in self.states:
            relevant |= coupling[relevant].any(0)
        return ~relevant

    def advance_plant(self, x: Any, u: Any, p: Any, constants: Any = None) -> Any:
        """Return the true plant's next state, whatever integrator the MPC predicts with."""
        constants = list(self.constants.values()) if constants is None else constants
        return x + self._get_plant_step(_ACCURATE_TOLERANCE)(x, u, p, constants)

    def estimate_state_change(self, x: Any, u: Any, p: Any, constants: Any) -> Any:
        """Return the plant's change of state in one period, with fewer substeps, for training."""
        return self._get_plant_step(_TRAINING_TOLERANCE)(x, u, p, constants)

    def _get_plant_step(self, tolerance: float) -> ca.Function:
        if tolerance not in self._plant_steps:
            step = self._build_plant_step(tolerance)
            x, u, *_ = arguments = step.sx_in()
            change = ca.SX(step(*arguments))
            if self.history.depth:
                past = self.history.indices
                change[past] = self.history.shift(x, u) - x[past]
            self._plant_steps[tolerance] = ca.Function("plant_step", arguments, [change])
        return self._plant_steps[tolerance]

    def _build_plant_step(self, tolerance: float) -> ca.Function:
        if not self.plant.discrete:
            return probing.build_converged_step(
                self, self._dynamics, self._stable_substeps, tolerance
            )
        arguments = self._dynamics.sx_in()
        return ca.Function("plant_step", arguments, [self._dynamics(*arguments) - arguments[0]])

    def make_symbols(self) -> tuple[ca.SX, ca.SX, ca.SX]:
        """Return new symbols for the states, the plant's inputs and the run-time parameters."""
        sizes = {"x": len(self.states), "u": len(self.outputs), "p": len(self.parameters)}
        return tuple(ca.SX.sym(name, size) for name, size in sizes.items())

    def evaluate_stage(self, x: Any, u: Any, p: Any, constants: Any = None) -> StageTerms:
        """Evaluate one step of the horizon, on symbols or on numbers with one column per point."""
        constants = list(self.constants.values()) if constants is None else constants
        return StageTerms(*self._stage(x, u, p, constants))

    def evaluate_terminal_constraints(self, x: Any, p: Any, constants: Any = None) -> Any:
        """Return h of the `terminal_equality_count` constraints h == 0, then g of each g <= 0."""
        constants = list(self.constants.values()) if constants is None else constants
        return self._terminal_constraints(x, p, constants)

    def evaluate_measurements(self, x: Any, p: Any, constants: Any = None) -> Any:
        """Return `measurements` without noise, on symbols or with one column per point."""
        return self._measure(
            x, p, list(self.constants.values()) if constants is None else constants
        )

    def get_targets(self, inputs: Array) -> Array:
        """Return the set point for each row of `inputs`, with tracked states at their reference."""
        targets = np.array(inputs)
        for state in range(len(self.states)):
            tracked = self.reference_indices.get(state)
            targets[..., state] = self.setpoint[state] if tracked is None else inputs[..., tracked]
        return targets

    def wrap_inputs(self, inputs: Array) -> Array:
        """Return `inputs` with each periodic state wrapped to within pi of its target."""
        periodic = [i for i, state in enumerate(self.states) if state.periodic]
        wrapped, targets = np.array(inputs, float), self.get_targets(inputs)[..., periodic]
        wrapped[..., periodic] = targets + wrap_angle(wrapped[..., periodic] - targets)
        return wrapped

    @cached_property
    def nlp(self) -> Nlp:
        return transcribe_mpc(self)
