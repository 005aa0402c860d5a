"""The rollout engine's C kernels, from the model: features, one control period, and the loss."""

from dataclasses import dataclass

import casadi as ca
import numpy as np

from mpc2c.estimation.design import get_estimator
from mpc2c.loop.criteria import CONTROL_TOLERANCE, ConvergenceCriteria
from mpc2c.signals import Array, get_bounds, get_half_widths
from mpc2c.solve.vectorize import emit_kernel
from mpc2c.training.policy.network import PolicyFamily
from mpc2c.validation.margins import MARGIN_CONFIG

_FINISHED_ERROR = 0.1  # squared, in settling tolerances
_FREEZING_RANGE = 0.3  # of the divergence threshold: past it, a rollout slows to a stop over this
_FROZEN_SPEED = 0.02
_NOISE_PEAK_FACTOR = 5.0  # weights a variance, since validation limits the peaks of sensor noise
_MAX_ADJOINT = 1e20


@dataclass(frozen=True)
class LossConfig:
    """Each term grows as a logarithm past its knee, so that hopeless rollouts do not dominate."""

    transient_cost: float
    """The MPC's mean cost beyond that of resting, which is the unit of the loss."""
    cost_knee: float = 10.0
    violation_margin: float = 0.004
    violation_knee: float = 0.02
    """These two are fractions of a constraint's range."""
    settled_dead_zone: float = 0.2
    held_dead_zone: float = 0.6
    """These two are of a squared error over its squared limit."""


class RolloutKernels:
    """A rollout's state is its scaled inputs less the equilibrium, its past controls, and
    then its corrected estimates, which are scaled likewise.

    A scaled control is its distance from the equilibrium's, in half ranges. A rollout's settings
    are constant.
    """

    def __init__(
        self,
        criteria: ConvergenceCriteria,
        family: PolicyFamily,
        loss: LossConfig,
        delay_steps: int,
    ) -> None:
        self.criteria, self.family, self.loss, mpc = criteria, family, loss, criteria.mpc
        state_count, control_count = len(mpc.states), len(mpc.outputs)
        self.scale: Array = np.r_[criteria.scale, get_half_widths(mpc.inputs)[state_count:]]
        self.deviation = ca.SX.sym("deviation", state_count)
        self.parameters = ca.SX.sym("parameters", len(mpc.parameters))
        delay_steps = max(delay_steps, mpc.history.depth)
        self.past_controls = [ca.SX.sym("past", control_count) for _ in range(delay_steps)]
        is_estimated = get_estimator(mpc).is_estimated if mpc.has_estimator else np.zeros(0)
        self._estimated_indices = np.flatnonzero(is_estimated).tolist()
        self.estimates = ca.SX.sym("estimates", len(self._estimated_indices))
        self.state = ca.vertcat(
            self.deviation, self.parameters, *self.past_controls, self.estimates
        )
        self.noise = ca.SX.sym(
            "noise", mpc.plant_state_count + mpc.has_estimator * len(mpc.measurements)
        )
        """Of unit variance: the perturbation of each plant state, and then each sensor's."""
        sizes = {
            "step_count": 1,
            "target_state": state_count,
            "target_control": control_count,
            "resting_cost": 1,
            "constants": len(mpc.constants),
            "control_gains": control_count,
            "delay_weights": delay_steps + 1,
            "noise": 1,
            "follows_reference": 1,
            "is_perturbed": 1,
            "weights": 3,
        }
        self.setting = {name: ca.SX.sym(name, size) for name, size in sizes.items()}
        self.settings = ca.vertcat(*self.setting.values())
        is_judged = ~criteria.get_free_mask(criteria.baseline_steps)
        self._is_judged = np.delete(is_judged, np.s_[state_count : len(mpc.inputs)])
        self._tolerances = np.r_[
            criteria.tolerances[:state_count] / criteria.scale, [CONTROL_TOLERANCE] * control_count
        ]

    def emit_source(self, has_gradient: bool) -> str:
        """Return the functions that `engine.c.j2` calls."""
        mpc, common = (
            self.criteria.mpc,
            {"state": self.state, "settings": self.settings, "noise": self.noise},
        )
        features = self._build_features()
        outputs, offsets = (ca.SX.sym(name, len(mpc.outputs)) for name in ("outputs", "offsets"))
        reference = ca.SX.sym("reference", len(mpc.parameters))
        next_state, summed, others = self._build_step(outputs - offsets, reference)
        totals = ca.SX.sym("totals", summed.numel() + 2)
        results = self._build_results(totals)

        step_inputs = common | {"outputs": outputs, "offsets": offsets, "reference": reference}
        step_outputs = {"next": next_state, "metrics": ca.vertcat(summed, others)}
        loss_inputs = {"totals": totals, "settings": self.settings}
        loss_outputs = {"results": results, "seeds": ca.gradient(results[0], totals)[:-2]}
        source = emit_kernel("compute_features", common, {"values": features})
        source += emit_kernel("advance", step_inputs, step_outputs, ("reference",))
        source += emit_kernel("compute_loss", loss_inputs, loss_outputs, is_interleaved=False)
        if not has_gradient:
            return source

        costate, partial = (ca.SX.sym(name, self.state.numel()) for name in ("costate", "partial"))
        seeds, adjoints = (
            ca.SX.sym("seeds", summed.numel()),
            ca.SX.sym("adjoints", features.numel()),
        )
        hamiltonian = ca.dot(costate, next_state) + ca.dot(seeds, summed)
        gradient = ca.gradient(hamiltonian, ca.vertcat(self.state, outputs))
        # A step outside the domain of the dynamics must not erase the earlier steps' gradient.
        gradient = ca.if_else(ca.fabs(gradient) < _MAX_ADJOINT, gradient, 0)
        state_count = self.state.numel()
        source += emit_kernel(
            "reverse_advance",
            step_inputs | {"costate": costate, "seeds": seeds},
            {"partial": gradient[:state_count], "adjoints": gradient[state_count:]},
            ("reference",),
        )
        return source + emit_kernel(
            "reverse_features",
            common | {"adjoints": adjoints, "partial": partial},
            {"costate": partial + ca.gradient(ca.dot(adjoints, features), self.state)},
        )

    def _perturb_states(self, deviation: ca.SX) -> ca.SX:
        count, perturbed = self.criteria.mpc.plant_state_count, ca.SX(deviation)
        perturbed[:count] += self.setting["noise"] * self.noise[:count]
        return perturbed

    def _build_known_inputs(self) -> ca.SX:
        """Return the scaled inputs as the controller knows them, with its own past controls."""
        history = self.criteria.mpc.history
        known = ca.vertcat(self._perturb_states(self.deviation), self.parameters)
        if history.depth:
            known[history.indices] = ca.vertcat(*self.past_controls[: history.depth])
        if self._estimated_indices:
            known[self._estimated_indices] = self.estimates
        return known

    def _build_next_estimates(self, controls: ca.SX, next_inputs: ca.SX) -> ca.SX:
        """Predict under the physical `controls`, and correct by the sensors at `next_inputs`."""
        mpc, center, scale = self.criteria.mpc, self.criteria.equilibrium.input, self.scale
        if not mpc.has_estimator:
            return ca.SX(0, 1)
        estimator, count = get_estimator(mpc), len(mpc.states)
        prior = estimator.predict(center + self._build_known_inputs() * scale, controls)
        actual = center + self._perturb_states(next_inputs) * scale
        for index in mpc.supplied_indices:
            prior[index] = actual[index]
        x, p = ca.vertsplit(actual, [0, count, len(scale)])
        readings = mpc.evaluate_measurements(x, p, self.setting["constants"])
        readings += mpc.measurement_noise * self.noise[mpc.plant_state_count :]
        offsets = estimator.correct(prior, readings) - center
        for index in self._estimated_indices:
            if mpc.inputs[index].periodic:
                offsets[index] = _wrap_angle(offsets[index])
        return (offsets * (1 / scale))[self._estimated_indices]

    def _build_features(self) -> ca.SX:
        """Return those of `PolicyFamily.scale_features`, with no clamp to the domain."""
        equilibrium, family = self.criteria.equilibrium.input, self.family
        offsets, values = self._build_known_inputs() * self.scale, []
        for feature in family.template.features:
            offset = offsets[feature.source] + (equilibrium[feature.source] - feature.center)
            if feature.subtrahend is not None:
                offset -= offsets[feature.subtrahend] + equilibrium[feature.subtrahend]
            if feature.kind != "linear":
                values.append(getattr(ca, feature.kind)(offset))
                continue
            is_periodic = family.template.inputs[feature.source].periodic
            value = (_wrap_angle(offset) if is_periodic else offset) * (1 / feature.scale)
            limit = feature.limit
            values.append(_clip(value, -limit, limit) if np.isfinite(limit) else value)
        return (ca.vertcat(*values) - family.feature_origin) * (1 / family.feature_scales)

    def _build_step(self, outputs: ca.SX, reference: ca.SX) -> tuple[ca.SX, ca.SX, ca.SX]:
        """Return the next state, the metrics that are summed over steps, and the other metrics."""
        criteria, mpc, scale, setting = self.criteria, self.criteria.mpc, self.scale, self.setting
        equilibrium, state_count = criteria.equilibrium, len(mpc.states)
        half_range, limiter = get_half_widths(mpc.outputs), self.family.limiter
        if limiter.layers:
            outputs = (limiter.apply_symbolic(outputs) - equilibrium.output) * (1 / half_range)
        controls = _clip(outputs, *map(self.family.scale_outputs, get_bounds(mpc.outputs)))
        if mpc.history.rate_constraint_count:
            changes = np.array([mpc.history.min_changes, mpc.history.max_changes]) / half_range
            controls = self.past_controls[0] + _clip(
                controls - self.past_controls[0], *changes.clip(-2, 2)
            )
        delayed = ca.horzcat(controls, *self.past_controls) @ setting["delay_weights"]
        center, nominal = np.split(equilibrium.input, [state_count])
        x = center + self.deviation * criteria.scale
        p = nominal + self.parameters * scale[state_count:]
        u = equilibrium.output + setting["control_gains"] * delayed * half_range

        distances = ca.SX(self.deviation)
        errors = ca.vertcat(
            self.deviation - setting["target_state"], controls - setting["target_control"]
        )
        turns = ca.SX.zeros(state_count)
        threshold = criteria.divergence_threshold / criteria.scale
        change = mpc.estimate_state_change(x, u, p, setting["constants"]) * (1 / criteria.scale)
        # This keeps NaN out of the state.
        change = _clip(change, -2 * threshold, 2 * threshold)
        for i, state in enumerate(mpc.states):
            if (index := mpc.reference_indices.get(i)) is not None:
                distances[i] -= self.parameters[index - state_count] * (scale[index] / scale[i])
            if state.periodic:
                unwrapped = (distances[i] + change[i]) * scale[i]
                turns[i] = (unwrapped - _wrap_angle(unwrapped)) * (1 / scale[i])
                if mpc.parameters:
                    errors[i] = _wrap_angle(errors[i] * scale[i]) * (1 / scale[i])
        # A diverging rollout stops gradually, so that its loss is continuous in the weights.
        excess = ca.mmax(ca.fabs(distances) * (1 / threshold)) - 1
        speed = _clip(1 - excess * (1 / _FREEZING_RANGE), 0, 1)
        next_deviation = self.deviation + speed * (change - turns)
        next_parameters = self.parameters + setting["follows_reference"] * (
            reference - self.parameters
        )
        history = [controls, *self.past_controls][: len(self.past_controls)]

        # The controller is judged on its own outputs, and not on the perturbed ones.
        commanded, known_x, past = (
            equilibrium.output + controls * half_range,
            ca.SX(x),
            mpc.history.indices,
        )
        if mpc.history.depth:
            known_x[past] = center[past] + self._build_known_inputs()[past] * scale[past]
        estimates = self._build_next_estimates(
            commanded, ca.vertcat(next_deviation, next_parameters)
        )
        stage = mpc.evaluate_stage(known_x, commanded, p)
        cost = stage.terminal_cost if stage.cost.is_constant() else stage.cost
        next_stage = mpc.evaluate_stage(center + next_deviation * criteria.scale, u, p)
        constraints = ca.vertcat(stage.input_constraints, next_stage.state_constraints)
        is_enforced = np.pad(limiter.is_enforced, (0, next_stage.state_constraints.numel()))
        if (
            rate_count := mpc.history.rate_constraint_count
        ):  # Their clamp may undo the limiter's work.
            is_enforced = np.arange(len(is_enforced)) < rate_count
        violations = ca.vertcat(
            -1,
            *(
                constraints[i] * (1 / mpc.constraint_ranges[i])
                for i in np.flatnonzero(~is_enforced)
            ),
        )
        penalty = ca.sumsqr(ca.fmax(violations + self.loss.violation_margin, 0))
        errors *= self._is_judged / self._tolerances
        domain = [
            (i, s)
            for i, s in enumerate(self.family.template.inputs[:state_count])
            if not s.periodic
        ]
        domain_excess = ca.mmax(
            ca.vertcat(-1, *(ca.fmax(s.low - x[i], x[i] - s.high) for i, s in domain))
        )
        has_diverged = speed < _FROZEN_SPEED
        has_finished = (ca.sumsqr(errors) < _FINISHED_ERROR) + has_diverged
        return (
            ca.vertcat(next_deviation, next_parameters, *history, estimates),
            ca.vertcat(cost - setting["resting_cost"], penalty, errors, errors**2),
            ca.vertcat(ca.mmax(violations), domain_excess, has_finished, has_diverged),
        )

    def _build_results(self, totals: ca.SX) -> ca.SX:
        """Return the fields of `RolloutResults`."""
        loss, setting, margins = self.loss, self.setting, MARGIN_CONFIG
        counts = self.deviation.numel(), setting["target_control"].numel()
        cost, penalty, maxima = totals[0], totals[1], totals[-2:]
        means, mean_squares = ca.vertsplit(totals[2:-2], sum(counts))
        # A margin test limits each state's offset, and each signal's ripple.
        offset_limits = np.repeat([margins.max_offset, np.inf], counts)
        ripple_limits = np.repeat([margins.max_state_ripple, margins.max_control_ripple], counts)
        past = self.criteria.mpc.history.indices
        offset_limits[past] = ripple_limits[past] = np.inf
        perturbed_errors = ca.vertcat(
            means**2 * (self._tolerances / offset_limits) ** 2,
            (mean_squares - means**2) * (self._tolerances / ripple_limits) ** 2,
        )
        if self.criteria.mpc.has_estimator:
            mean_squares = means**2 + _NOISE_PEAK_FACTOR * (mean_squares - means**2)
        is_perturbed = setting["is_perturbed"]
        excess_error = ca.if_else(
            is_perturbed,
            ca.sum1(ca.fmax(perturbed_errors - loss.held_dead_zone, 0)),
            ca.fmax(ca.sum1(mean_squares) - loss.settled_dead_zone, 0),
        )
        terms = ca.vertcat(
            loss.cost_knee * ca.asinh(cost * (1 / (loss.cost_knee * loss.transient_cost))),
            ca.log1p(penalty * loss.violation_knee**-2),
            ca.log1p(excess_error),
        )
        error = ca.if_else(is_perturbed, ca.mmax(perturbed_errors), ca.mmax(mean_squares))
        return ca.vertcat(ca.dot(setting["weights"], terms), error, maxima, cost)


def _clip(value: ca.SX, low: Array | float, high: Array | float) -> ca.SX:
    return ca.fmin(ca.fmax(value, low), high)


def _wrap_angle(angle: ca.SX) -> ca.SX:
    return angle - 2 * np.pi * ca.floor(angle * (0.5 / np.pi) + 0.5)
