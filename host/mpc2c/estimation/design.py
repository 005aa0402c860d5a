"""Design the estimator: a nonlinear predictor, corrected with a constant Kalman gain.

A *point* is a row of `mpc.inputs`. Its plant states and disturbances are estimated, and its past
inputs and run-time parameters are known. Each step computes

    point += gain (measurements - measure(point))
    point = predict(point, controls)
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import casadi as ca
import numpy as np
from scipy import linalg

from mpc2c.errors import InputError
from mpc2c.estimation.expressions import require_supported
from mpc2c.problem.mpc import MPC
from mpc2c.problem.probing import sample_probes
from mpc2c.problem.regulator import linearize_problem
from mpc2c.signals import Array, get_bounds, get_half_widths
from mpc2c.solve.batch import CompiledFunction


@dataclass(frozen=True)
class EstimatorConfig:
    prediction_tolerance: float = 0.03  # of the state's change in one period
    max_substeps: int = 16
    model_error: float = 0.1  # of each input's effect, and of each constant with no region
    plant_count: int = 6  # the perturbed plants on which a gain is scored
    model_noise_factors: tuple[float, ...] = tuple(np.logspace(-6, 1, 8))
    disturbance_noise_factors: tuple[float, ...] = tuple(np.logspace(-7, 0, 8))
    """Candidate variances of a disturbance's change in one step, over its squared half range."""
    forgetting_rates: tuple[float, ...] = (0, 0.5, 1.5)
    """Candidate growths of the covariance over one horizon, which speed up the slowest modes."""
    riccati_iterations: int = 600
    max_state_noise: float = 0.004
    max_control_noise: float = 0.02
    """Standard deviations in closed loop, over half a range: a fifth of the settling tolerances."""
    estimate_floor: float = 0.02  # of half a region: a smaller error earns a gain no more credit
    excess_noise_weight: float = 10.0
    min_scored_steps: int = 100
    state_range: float = 100.0
    disturbance_range: float = 3.0
    """Estimates saturate at these multiples of half their region."""
    rank_tolerance: float = 1e-8
    neutral_radius: float = 1e-5  # a mode whose eigenvalue is this near the unit circle is neutral


CONFIG = EstimatorConfig()


class Estimator:
    """The real-valued estimator of an MPC that has one."""

    def __init__(self, mpc: MPC) -> None:
        self.mpc, self.center, self.scale = mpc, mpc.equilibrium.input, get_half_widths(mpc.inputs)
        self.is_estimated = mpc.disturbance_mask | (
            np.arange(len(mpc.inputs)) < mpc.plant_state_count
        )
        midpoint = np.mean(get_bounds(mpc.inputs), axis=0)
        radii = np.where(mpc.disturbance_mask, CONFIG.disturbance_range, CONFIG.state_range)
        radii = np.where([signal.periodic for signal in mpc.inputs], np.inf, radii * self.scale)
        self.low, self.high = midpoint - radii, midpoint + radii
        x, _, p = mpc.make_symbols()
        self.measure = ca.Function("measure", [ca.vertcat(x, p)], [mpc.evaluate_measurements(x, p)])
        """point -> measurements"""
        self.predict = _choose_predictor(mpc)
        """(point, controls) -> the next point"""
        require_supported(self.measure)
        require_supported(self.predict)
        designer = _GainDesigner(self)
        designer.require_detectable()
        designer.require_unambiguous_angles()
        self.initial_gain = designer.compute_initial_gain()
        """For the first measurement, when nothing is known but the region."""
        self.gain, self.process_covariance, self.spectral_radius = designer.choose_gain()
        """(inputs, measurements), the covariance that makes it a Kalman gain, and the magnitude of
        the slowest mode of the estimation error at the set point."""

    def correct(self, point: ca.SX, measurements: ca.SX, gain: Array | None = None) -> ca.SX:
        innovations = measurements - self.measure(point)
        for i, signal in enumerate(self.mpc.measurements):
            if signal.periodic:
                innovations[i] -= 2 * np.pi * ca.floor(innovations[i] * (0.5 / np.pi) + 0.5)
        corrected = point + ca.sparsify(ca.DM(self.gain if gain is None else gain)) @ innovations
        for i in np.flatnonzero(self.is_estimated & np.isfinite(self.low)).tolist():
            corrected[i] = ca.fmin(ca.fmax(corrected[i], self.low[i]), self.high[i])
        return corrected

    @cached_property
    def _batch_functions(self) -> tuple[CompiledFunction, ...]:
        x, u, p = self.mpc.make_symbols()
        point, y = ca.vertcat(x, p), ca.SX.sym("y", len(self.mpc.measurements))
        c = ca.SX.sym("c", len(self.mpc.constants))
        corrected = [self.correct(point, y), self.correct(point, y, self.initial_gain)]
        functions = (
            ca.Function("correct", [point, y], corrected),
            ca.Function("predict", [point, u], [ca.densify(self.predict(point, u))]),
            ca.Function("measure", [point, c], [self.mpc.evaluate_measurements(x, p, c)]),
        )
        return tuple(map(CompiledFunction, functions))

    def initialize_batch(self, points: Array, measurements: Array) -> Array:
        """Return the first estimates. Only the known entries of `points` are read."""
        priors = np.where(self.is_estimated, self.center, points)
        return self._batch_functions[0](priors, measurements)[1]

    def correct_batch(self, points: Array, measurements: Array) -> Array:
        return self._batch_functions[0](points, measurements)[0]

    def predict_batch(self, points: Array, controls: Array) -> Array:
        return self._batch_functions[1](points, controls)[0]

    def measure_batch(self, points: Array, constants: Array) -> Array:
        """Return the sensors' readings without noise, on the plants that have `constants`."""
        return self._batch_functions[2](points, constants)[0]


get_estimator = lru_cache(maxsize=4)(Estimator)
"""Designs each estimator once in a process."""


def _choose_predictor(mpc: MPC) -> ca.Function:
    """Return the predictor with the fewest substeps that is accurate at 95% of the probes."""
    x, u, p = sample_probes(mpc)
    count, scale = mpc.plant_state_count, get_half_widths(mpc.states)[:, None]
    expected = mpc.advance_plant(x, u, p).full()
    allowed = CONFIG.prediction_tolerance * (abs(expected - x) / scale)[:count].max(0)
    substeps = 1
    while True:
        predict = _build_predictor(mpc, substeps)
        errors = abs(predict(np.r_[x, p], u).full()[: len(x)] - expected) / scale
        if np.mean(errors.max(0) > allowed + 1e-12) <= 0.05 or substeps >= CONFIG.max_substeps:
            return predict
        substeps *= 2


def _build_predictor(mpc: MPC, substeps: int) -> ca.Function:
    """Integrate by the exponential midpoint rule, with A the Jacobian at the set point:

        x += integral(exp(A t), 0, h) (f(midpoint) - A (midpoint - x))

    It is exact for a linear plant, has the plant's equilibria, and evaluates a nonlinear term such
    as sin(angle) once, where RK4 would four times.
    """
    (x, u, p), count, equilibrium = mpc.make_symbols(), mpc.plant_state_count, mpc.equilibrium
    state, acting = x[:count], mpc.history.get_acting_input(x, u)
    constants, point = list(mpc.constants.values()), ca.vertcat(x, p)
    change = mpc.plant_dynamics(state, acting, p, constants)
    if mpc.plant.discrete:
        state = change
    else:
        jacobian = ca.Function("jacobian", [point, u], [ca.jacobian(change, state)])
        a = np.nan_to_num(jacobian(equilibrium.input, equilibrium.output).full())
        a[:, [signal.periodic for signal in mpc.states[:count]]] = 0
        h = mpc.dt / substeps
        integral, half_steps = (
            _integrate_exponential(a, h),
            _integrate_exponential(np.diag(np.diag(a)), h / 2),
        )
        for _ in range(substeps):
            offset = half_steps @ mpc.plant_dynamics(state, acting, p, constants)
            slope = mpc.plant_dynamics(state + offset, acting, p, constants)
            state = state + integral @ (slope - ca.sparsify(ca.DM(a)) @ offset)
    result = ca.vertcat(state, mpc.history.shift(x, u), p)
    return ca.Function("predict", [point, u], [result], {"cse": True})


def _integrate_exponential(matrix: Array, duration: float) -> ca.DM:
    """Return the integral of exp(matrix t) over `duration`, with its structural zeros."""
    identity = np.eye(len(matrix))
    block = np.block([[matrix, identity], [0 * identity, 0 * identity]])
    is_coupled = np.linalg.matrix_power(identity + (matrix != 0), len(matrix)) > 0
    return ca.sparsify(
        ca.DM(linalg.expm(block * duration)[: len(matrix), len(matrix) :] * is_coupled)
    )


def _transpose(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


class _GainDesigner:
    """Points and controls are divided by half their ranges, and measurements by their noise."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.mpc, self.scale = estimator, estimator.mpc, estimator.scale
        mpc, rng = estimator.mpc, np.random.default_rng(0)
        self.is_estimated, self.control_scale = estimator.is_estimated, get_half_widths(mpc.outputs)
        self.is_relevant = self.is_estimated & ~np.pad(mpc.ignored_mask, (0, len(mpc.parameters)))
        x, u, p = mpc.make_symbols()
        point, c = ca.vertcat(x, p), ca.SX.sym("c", len(mpc.constants))
        self._model = self._differentiate(
            [point, u], estimator.predict(point, u), estimator.measure(point)
        )
        self._plant = self._differentiate(
            [point, u, c],
            ca.vertcat(mpc.advance_plant(x, u, p, c), p),
            mpc.evaluate_measurements(x, p, c),
        )
        self.transition, self.input_matrix, self.output_matrix = self._linearize(
            self._model, estimator.center, mpc.equilibrium.output
        )
        x, self.probe_controls, p = sample_probes(mpc)
        self.probes, (low, high) = np.r_[x, p], mpc.constant_bounds
        signs = rng.choice([-1, 1], (x.shape[1], len(low) + len(mpc.outputs)))
        signs[1::2] = -signs[::2]
        factors, self.control_gains = np.hsplit(1 + CONFIG.model_error * signs, [len(low)])
        self.constants = np.where(low < high, np.where(factors > 1, high, low), low * factors)

    @staticmethod
    def _differentiate(arguments: list[ca.SX], next_point: ca.SX, readings: ca.SX) -> ca.Function:
        point, controls = arguments[:2]
        pairs = (next_point, point), (next_point, controls), (readings, point)
        return ca.Function("jacobians", arguments, [ca.jacobian(*pair) for pair in pairs])

    def _linearize(self, function: ca.Function, *arguments: Array) -> tuple[Array, Array, Array]:
        a, b, c = (np.nan_to_num(m.full(), posinf=0, neginf=0) for m in function(*arguments))
        scale, noise = self.scale, self.mpc.measurement_noise
        return (
            a * scale / scale[:, None],
            b * self.control_scale / scale[:, None],
            c * scale / noise[:, None],
        )

    def _find_unobservable_subspace(self) -> Array:
        """Return an orthonormal basis, as (inputs, dimension)."""
        rows = self.output_matrix / abs(self.output_matrix).max(1, initial=1e-300)[:, None]
        change = self.transition - np.eye(len(self.scale))
        change *= np.outer(self.is_estimated, self.is_estimated)
        change /= abs(change).max(initial=1e-300)
        basis = np.c_[rows.T, np.eye(len(self.scale))[:, ~self.is_estimated]]
        for _ in self.scale:
            basis = linalg.orth(np.c_[basis, change.T @ basis], CONFIG.rank_tolerance)
        return linalg.null_space(basis.T)

    def require_detectable(self) -> None:
        """Raise unless every mode that the measurements miss decays, or affects nothing."""
        basis = self._find_unobservable_subspace()
        if not basis.size:
            return
        _, vectors, count = linalg.schur(
            basis.T @ self.transition @ basis,
            sort=lambda real, imaginary: np.hypot(real, imaginary) > 1 - CONFIG.neutral_radius,
        )
        weights = np.linalg.norm(basis @ vectors[:, :count], axis=1) * self.is_relevant
        if weights.max() > 1e-6:
            names = [
                repr(self.mpc.inputs[i].name)
                for i in np.flatnonzero(weights > 0.01 * weights.max())
            ]
            cause = f"a change in {' and '.join(names)}" + " together" * (len(names) > 1)
            raise InputError(
                f"{cause} cannot be observed from the measurements "
                f"({', '.join(signal.name for signal in self.mpc.measurements)}) at the set point: "
                "add a Measurement that depends on it, or remove a Disturbance"
            )

    def require_unambiguous_angles(self) -> None:
        """Raise if the measurements alias a periodic state that matters, or its speed."""
        mpc = self.mpc
        turns = self.output_matrix * mpc.measurement_noise[:, None] / self.scale
        is_angle = np.array([signal.periodic for signal in mpc.measurements])
        for index, state in enumerate(mpc.states):
            if state.periodic and self.is_relevant[index] and not turns[~is_angle, index].any():
                repeat_count = np.gcd.reduce(np.rint(turns[is_angle, index]).astype(int))
                if repeat_count > 1:
                    raise InputError(
                        f"the measurements repeat {repeat_count} times in one turn of "
                        f"{state.name!r}, so its estimate is ambiguous: count the sensor's turns, "
                        "and give the reading in radians of that state"
                    )
        # The second innovation, by the initial errors that the first measurement does not remove.
        remaining = np.eye(len(self.scale)) - self._initial_gain @ self.output_matrix
        distances = abs(np.array(get_bounds(mpc.inputs)) - self.estimator.center).max(0)
        innovations = abs(turns * self.scale @ self.transition @ remaining) @ (
            self.is_estimated * distances / self.scale
        )
        for index in np.flatnonzero(is_angle & (innovations > np.pi))[:1].tolist():
            raise InputError(
                f"the measurement {mpc.measurements[index].name!r} may turn "
                f"{innovations[index]:.3g} rad from its first prediction in one step, and over "
                "half a turn aliases the speed: shorten dt, or narrow the speed's `region`"
            )

    def _compute_kalman_gains(self, covariances: Array) -> Array:
        cross = covariances @ self.output_matrix.T
        innovation = self.output_matrix @ cross + np.eye(len(self.output_matrix))
        return _transpose(np.linalg.solve(innovation, _transpose(cross)))

    def _to_physical_gain(self, gain: Array) -> Array:
        return self.scale[:, None] * gain / self.mpc.measurement_noise

    @cached_property
    def _initial_gain(self) -> Array:
        return self._compute_kalman_gains(np.diag(self.is_estimated / 3))

    def compute_initial_gain(self) -> Array:
        return self._to_physical_gain(self._initial_gain)

    def _list_process_covariances(self) -> Array:
        """Return multiples of the prediction error on perturbed plants, plus disturbance drift."""
        mpc, count = self.mpc, len(self.mpc.states)
        (x, p), u = np.split(self.probes, [count]), self.probe_controls
        actual_x, gains = x.copy(), self.control_gains.T
        actual_x[mpc.plant_state_count :] *= np.tile(gains, (mpc.history.depth, 1))
        actual = np.r_[mpc.advance_plant(actual_x, gains * u, p, self.constants.T).full(), p]
        errors = (actual - self.estimator.predict(self.probes, u).full()).T / self.scale
        errors = np.nan_to_num(errors).clip(-1, 1) * self.is_estimated
        model = errors.T @ errors / len(errors)
        # Each state has some error of its own, even if no perturbation reaches it.
        floor = 1e-2 * np.diag(model) + 1e-6 * model.max() + 1e-16
        model += np.diag(floor * (self.is_estimated & ~mpc.disturbance_mask))
        drifts = CONFIG.disturbance_noise_factors if mpc.disturbance_mask.any() else [0]
        factors = product(CONFIG.model_noise_factors, drifts)
        return np.array([a * model + b * np.diag(mpc.disturbance_mask) for a, b in factors])

    def choose_gain(self) -> tuple[Array, Array, float]:
        """Return the Kalman gain with the best closed loop, of those stable over the region."""
        drifts, unobservable = self._list_process_covariances(), self._find_unobservable_subspace()
        rates = np.repeat(CONFIG.forgetting_rates, len(drifts))[:, None, None] / self.mpc.horizon
        drifts = np.tile(drifts, (len(CONFIG.forgetting_rates), 1, 1))
        mask = np.outer(self.is_estimated, self.is_estimated)
        transition, identity = self.transition * mask, np.eye(len(self.scale))
        projection = identity - unobservable @ unobservable.T
        covariances = drifts + np.diag(self.is_estimated * 1e-6)
        for _ in range(CONFIG.riccati_iterations):
            gains = self._compute_kalman_gains(covariances)
            update = identity - gains @ self.output_matrix
            posterior = update @ covariances @ _transpose(update) + gains @ _transpose(gains)
            covariances = transition @ posterior @ transition.T
            candidates = drifts + rates * (projection @ covariances @ projection)
            covariances += candidates

        pairs = zip(self.probes.T, self.probe_controls.T, strict=True)
        models = [self._linearize(self._model, *pair) for pair in pairs]
        transitions, _, output_matrices = map(np.array, zip(*models, strict=True))
        worst_radii = []
        for index in np.argsort(self._score_gains(gains), kind="stable"):
            errors = transitions * mask @ (identity - gains[index] @ output_matrices)
            radii = abs(np.linalg.eigvals(errors)).max(1)
            worst_radii.append((radii.max(), radii.argmax()))
            if radii.max() < 1 + CONFIG.neutral_radius:
                errors = transition @ (identity - gains[index] @ self.output_matrix)
                radius = min(1.0, float(abs(np.linalg.eigvals(errors)).max()))
                covariance = candidates[index] * np.outer(self.scale, self.scale)
                return self._to_physical_gain(gains[index]), covariance, radius
        worst = zip(
            self.mpc.inputs, self.probes[:, min(worst_radii)[1]], self.is_estimated, strict=True
        )
        location = ", ".join(f"{s.name} = {value:.3g}" for s, value, is_named in worst if is_named)
        raise InputError(
            f"no constant estimator gain is stable over the whole region, as at {location}: narrow "
            "`region`, or add a Measurement whose slope keeps its sign there"
        )

    def _score_gains(self, gains: Array) -> Array:
        """Return the mean logarithmic error of the linearized closed loop, on perturbed plants.

        The errors of the states and the estimates respond to initial states over the region, and to
        the noise. The logarithm rewards fast convergence until the noise prevails, and excess noise
        is penalized.
        """
        mpc, size, count = self.mpc, len(self.scale), len(self.mpc.states)
        feedback = linearize_problem(mpc).iterate_riccati(mpc.horizon)[1]
        target = np.zeros((count + len(mpc.outputs), size))
        if mpc.disturbance_mask.any():
            p = mpc.make_symbols()[2]
            jacobian = ca.jacobian(ca.vertcat(*mpc.target_function(p)), p)
            jacobian = ca.Function("jacobian", [p], [jacobian])(self.estimator.center[count:])
            row_scale = np.r_[self.scale[:count], self.control_scale]
            target[:, count:] = jacobian.full() * self.scale[count:] / row_scale[:, None]
        to_errors = np.eye(count, size) - target[:count]
        law = feedback @ to_errors + target[count:]
        to_errors = to_errors[self.is_relevant[:count]] / CONFIG.max_state_noise

        point = self.estimator.center, mpc.equilibrium.output
        plants = [
            self._linearize(self._plant, *point, c) for c in self.constants[: CONFIG.plant_count]
        ]
        a, b, c = map(np.array, zip(*plants, strict=True))
        control_gains = self.control_gains[: len(plants), None]
        # Each column is one response: to an initial error, and then to a pulse of noise.
        initial = np.eye(size)[:, self.is_estimated] / np.sqrt(3)
        pulse = np.pad(np.eye(gains.shape[2]), ((0, 0), (initial.shape[1], 0)))
        actual = np.pad(initial, ((0, 0), (0, len(pulse))))
        estimate, noise = self._initial_gain @ c @ actual, pulse
        step_count, split = max(CONFIG.min_scored_steps, 4 * mpc.horizon), initial.shape[1]
        variances = scores = np.zeros(1)
        with np.errstate(all="ignore"):  # an unstable loop may overflow
            for _ in range(step_count):
                innovations = c @ actual + noise - self.output_matrix @ estimate
                estimate = estimate + gains[:, None] @ innovations
                misses = (estimate - actual)[..., self.is_relevant, :split] / CONFIG.estimate_floor
                scores = scores + np.log1p((misses**2).sum(-1)).mean((1, 2)) / step_count
                controls, noise = law @ estimate, 0 * pulse
                actual = a @ actual + b * control_gains @ controls
                estimate = self.transition @ estimate + self.input_matrix @ controls
                squares = (
                    np.concatenate([to_errors @ actual, controls / CONFIG.max_control_noise], -2)
                    ** 2
                )
                variances = variances + squares[..., split:].sum(-1)
                # The holding control differs on each plant, so only its noise counts.
                squares[..., len(to_errors) :, :] = 0
                transients = squares[..., :split].sum(-1)
                scores = scores + np.log1p(transients + variances).mean((1, 2)) / step_count
            excess = variances.max((1, 2)).clip(min=1)
            scores += CONFIG.excess_noise_weight * np.log(excess)
        return np.nan_to_num(scores, nan=np.inf)
