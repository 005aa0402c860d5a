"""Assemble the integer controller: the estimator, the network, and the limits on its outputs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mpc2c.errors import InputError
from mpc2c.estimation.design import get_estimator
from mpc2c.estimation.expressions import translate_function
from mpc2c.integer.builder import EXACT, VALUE_BITS, Affine, Precision, ProgramBuilder
from mpc2c.integer.controller import IntegerController, Operation, Table
from mpc2c.integer.fixed_point import ANGLE_STEP, INT32_MAX, INT32_MIN
from mpc2c.integer.layers import IntegerInput, IntegerOutput
from mpc2c.integer.network import IntegerNetwork
from mpc2c.network.dense import sample_box
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_bounds


@dataclass(frozen=True)
class SynthesisConfig:
    state_range: float = 2.0
    """A state's estimate saturates at this multiple of the network's domain."""
    noise_margin: float = 8.0
    """In standard deviations: how far a possible measurement lies beyond that of any such state."""
    rounding_fraction: float = 0.1
    """The rounding error of each term, over the noise that the measurements bring to that value."""
    gain_tolerance: float = 2**-8
    model_tolerance: float = 2**-12
    """These two are relative errors of a coefficient."""
    sample_count: int = 1_024


_CONFIG = SynthesisConfig()


def build_controller(mpc: MPC, network: IntegerNetwork) -> IntegerController:
    """Return the controller around `network`, whose inputs are `mpc.inputs`."""
    if not mpc.has_state:
        return IntegerController.from_network(network)
    synthesis = _Synthesis(mpc, network)
    init, step = synthesis.build_init(), synthesis.build_step()
    controller = IntegerController(
        network, synthesis.inputs, synthesis.input_formats, init, step, tuple(synthesis.tables)
    )
    controller.prove_no_overflow()
    return controller


def _create_format(low: float, high: float, origin: float, unit: float) -> IntegerInput:
    """The step is `unit` times a power of two, so that a conversion is a shift."""
    step = unit * 2.0 ** math.ceil(math.log2(max(-low, high) / unit) - VALUE_BITS)
    return IntegerInput(step, math.floor(low / step), math.ceil(high / step), float(origin))


class _Synthesis:
    """A *point* has a quantity for each of `mpc.inputs`."""

    builder: ProgramBuilder

    def __init__(self, mpc: MPC, network: IntegerNetwork) -> None:
        self.mpc, self.network, self.tables = mpc, network, list[Table]()
        self.estimator = get_estimator(mpc) if mpc.has_estimator else None
        self.past_indices = range(mpc.plant_state_count, len(mpc.states))
        direct_indices = [
            *range(mpc.plant_state_count * (not self.estimator)),
            *mpc.supplied_indices,
        ]
        self.inputs = tuple(network.inputs[i] for i in direct_indices)
        self.input_formats = tuple(network.integer_inputs[i] for i in direct_indices)
        self.direct_indices = direct_indices
        """Those of `mpc.inputs` that are read from the last entries of `in`."""
        self.state_formats: dict[int, IntegerInput] = {}
        """By the index of each estimated entry of `mpc.inputs`."""
        if self.estimator:
            self._choose_estimator_formats()

    def _choose_estimator_formats(self) -> None:
        mpc, network, estimator = self.mpc, self.network, get_estimator(self.mpc)
        low, high = get_bounds(network.inputs)
        low[self.past_indices], high[self.past_indices] = get_bounds(mpc.history.signals)
        is_state = np.arange(len(low)) < mpc.plant_state_count
        rng, margin = (
            np.random.default_rng(0),
            is_state * (_CONFIG.state_range - 1) * (high - low) / 2,
        )
        low, high = np.where(mpc.disturbance_mask, [estimator.low, estimator.high], [low, high])

        def sample_points(margin: Array) -> Array:
            ranges = zip(mpc.inputs, low - margin, high + margin, strict=True)
            signals = [replace(signal, low=a, high=b) for signal, a, b in ranges]
            return sample_box(signals, _CONFIG.sample_count, rng)

        self.samples = sample_points(0 * margin)
        self.control_samples = sample_box(mpc.outputs, _CONFIG.sample_count, rng)
        angle_format = IntegerInput(ANGLE_STEP, INT32_MIN, INT32_MAX, 0.0)
        for i in np.flatnonzero(estimator.is_estimated).tolist():
            limits = float(low[i] - margin[i]), float(high[i] + margin[i])
            unit = network.integer_inputs[i].step
            self.state_formats[i] = (
                angle_format if mpc.inputs[i].periodic else _create_format(*limits, 0, unit)
            )

        readings = estimator.measure(np.r_[self.samples, sample_points(margin)].T).full()
        origins = estimator.measure(estimator.center).full().ravel().tolist()
        signals, formats = [], []
        for signal, row, origin, noise in zip(
            mpc.measurements, readings, origins, mpc.measurement_noise, strict=True
        ):
            if signal.periodic:
                signals.append(signal)
                formats.append(replace(angle_format, origin=origin))
                continue
            row = row[np.isfinite(row)]
            limits = (
                row.min() - _CONFIG.noise_margin * noise,
                row.max() + _CONFIG.noise_margin * noise,
            )
            signals.append(replace(signal, low=float(limits[0]), high=float(limits[1])))
            formats.append(_create_format(*limits, origin, 1.0))
        self.inputs, self.input_formats = (*signals, *self.inputs), (*formats, *self.input_formats)

    def build_init(self) -> tuple[Operation, ...]:
        self.builder = ProgramBuilder(self.tables)
        point = self._read_inputs([Affine(value) for value in self.mpc.equilibrium.input.tolist()])
        outputs = self.network.integer_outputs * self.mpc.history.depth
        for index, output in zip(self.past_indices, outputs, strict=True):
            point[index] = Affine(output.safe_q * output.step)
        if self.estimator:
            point = self._correct(point, self.estimator.initial_gain)
        self._store_state(self._convert_for_network(point), point)
        return self.builder.finish()

    def build_step(self) -> tuple[Operation, ...]:
        mpc, estimator, self.builder = self.mpc, self.estimator, ProgramBuilder(self.tables)
        outputs = self.network.integer_outputs
        formats: list[tuple[int, IntegerInput | IntegerOutput]] = [
            *zip(self.past_indices, outputs * mpc.history.depth, strict=True),
            *self.state_formats.items(),
        ]
        point = [Affine()] * len(mpc.inputs)
        for word, (index, entry) in enumerate(formats, len(point)):
            point[index] = Affine(
                0, {self.builder.append("load", (), word, entry.low, entry.high): entry.step}
            )
        point = self._read_inputs(point)
        if estimator:
            point = self._correct(point, estimator.gain)
        network_inputs = self._convert_for_network(point)
        controls = self._evaluate_network(network_inputs, reports_flags=True)
        if mpc.disturbance_mask.any():
            controls = self._remove_offset(controls, point)
        controls = [self._limit_output(i, u, point) for i, u in enumerate(controls)]
        if estimator:
            samples = np.c_[self.samples, self.control_samples]
            point = translate_function(self.builder, estimator.predict, point + controls, samples)
        else:
            past = mpc.history.indices
            point[past] = (controls + point[past])[: len(self.past_indices)]
        self._store_state(network_inputs, point)
        return self.builder.finish()

    def _read_inputs(self, point: list[Affine]) -> list[Affine]:
        """Return `point` with the entries of `in`, each clamped to the network's domain."""
        point, first = point.copy(), len(self.inputs) - len(self.direct_indices)
        self._raw_inputs = {}
        for position, index in enumerate(self.direct_indices, first):
            entry, raw = self.input_formats[position], self.builder.append("input", (), position)
            self._raw_inputs[index] = raw
            clamped = (
                raw
                if self.inputs[position].periodic
                else self.builder.append("clamp", (raw,), entry.low, entry.high)
            )
            point[index] = Affine(0, {clamped: entry.step})
        return point

    def _get_precision(self, index: int, relative: float) -> Precision:
        """Return the precision of the estimate of `mpc.inputs[index]`."""
        noise = np.linalg.norm(get_estimator(self.mpc).gain[index] * self.mpc.measurement_noise)
        return Precision(_CONFIG.rounding_fraction * float(noise), relative)

    def _saturate_estimate(self, index: int, quantity: Affine, relative: float) -> Affine:
        entry, precision = self.state_formats[index], self._get_precision(index, relative)
        if self.mpc.inputs[index].periodic:
            return Affine(0, {self.builder.round_angle(quantity, precision): ANGLE_STEP})
        return self.builder.saturate(quantity, entry.step, (entry.low, entry.high), precision)

    def _correct(self, point: list[Affine], gain: Array) -> list[Affine]:
        """A rejected step has no innovation, so that its estimate is the prediction."""
        mpc, builder, point = self.mpc, self.builder, point.copy()
        expected = translate_function(builder, get_estimator(mpc).measure, point, self.samples)
        errors = []
        for position, signal in enumerate(mpc.measurements):
            entry, reading = self.input_formats[position], builder.append("input", (), position)
            precision = Precision(
                _CONFIG.rounding_fraction * float(mpc.measurement_noise[position])
            )
            if signal.periodic:
                error = Affine(0, {reading: entry.step}) - expected[position]
                errors.append((builder.round_angle(error, precision), ANGLE_STEP))
            else:
                # The limits themselves are impossible, since the float form clamps to them.
                margin = max(-entry.low, entry.high) >> 20
                reading = builder.append(
                    "check", (reading,), entry.low + margin, entry.high - margin
                )
                error = Affine(0, {reading: entry.step}) - expected[position]
                errors.append(builder.normalize(error, precision))
        zero = builder.append("sum", (), 0)
        innovations = [Affine(0, {builder.append("select", (zero, i)): step}) for i, step in errors]
        for index in self.state_formats:
            terms = (
                e * factor for e, factor in zip(innovations, gain[index].tolist(), strict=True)
            )
            point[index] = self._saturate_estimate(
                index, sum(terms, point[index]), _CONFIG.gain_tolerance
            )
        return point

    def _convert_for_network(self, point: list[Affine]) -> tuple[int, ...]:
        """The entries of `in` are passed on unclamped, so that the network flags them."""
        return tuple(
            self._raw_inputs[i] if i in self._raw_inputs else self._convert_input(i, quantity)
            for i, quantity in enumerate(point)
        )

    def _convert_input(self, index: int, quantity: Affine) -> int:
        """Only a state beyond the domain raises a flag. A disturbance's estimate may be noisy."""
        builder, entry = self.builder, self.network.integer_inputs[index]
        if self.mpc.inputs[index].periodic:
            return builder.round_angle(quantity)
        is_state = index < self.mpc.plant_state_count
        limits = (-INT32_MAX, INT32_MAX) if is_state else (entry.low, entry.high)
        precision = Precision(entry.step / 2)
        return builder.round(builder.saturate(quantity, entry.step, limits, precision), entry.step)

    def _evaluate_network(self, inputs: tuple[int, ...], *, reports_flags: bool) -> list[Affine]:
        call = self.builder.append("network", inputs, reports_flags)
        return [
            Affine(
                0, {self.builder.append("result", (call,), i, entry.low, entry.high): entry.step}
            )
            for i, entry in enumerate(self.network.integer_outputs)
        ]

    def _remove_offset(self, controls: list[Affine], point: list[Affine]) -> list[Affine]:
        """Subtract the network's error at the steady-state target, where the control is known.

        The target is then an exact steady state of the loop for each estimated disturbance,
        whatever the network's accuracy. The estimate of the disturbance is the only integrator.
        """
        count = len(self.mpc.states)
        parameters, samples = point[count:], self.samples[:, count:]
        target = translate_function(self.builder, self.mpc.target_function, parameters, samples)
        inputs = tuple(
            self._convert_input(*pair) for pair in enumerate(target[:count] + parameters)
        )
        actual = self._evaluate_network(inputs, reports_flags=False)
        return [u + a - b for u, a, b in zip(controls, target[count:], actual, strict=True)]

    def _limit_output(self, index: int, control: Affine, point: list[Affine]) -> Affine:
        """Apply the safe value, the rate limits and the limits, and write the output."""
        builder, entry, history = (
            self.builder,
            self.network.integer_outputs[index],
            self.mpc.history,
        )

        def clamp_to_limits(quantity: Affine) -> int:
            return builder.round(
                builder.saturate(quantity, entry.step, (entry.low, entry.high)), entry.step
            )

        output = builder.append(
            "select", (builder.append("sum", (), entry.safe_q), clamp_to_limits(control))
        )
        changes = np.array([-history.min_changes[index], history.max_changes[index]])
        if np.isfinite(changes).any():
            # The conversion of two outputs to float32 must not add up to an excess.
            signal = self.mpc.outputs[index]
            rounding = 8 * float(np.finfo(np.float32).eps) * max(-signal.low, signal.high)
            down, up = np.minimum((changes - rounding) / entry.step, INT32_MAX).astype(int).tolist()
            if min(down, up) < 1:
                raise InputError(
                    f"`rate_limits` of {signal.name!r} allow less than the output's resolution of "
                    f"{entry.step:.3g} in one step: lengthen dt, or narrow `limits`"
                )
            previous = point[self.past_indices[index]]
            change = builder.saturate(
                Affine(0, {output: entry.step}) - previous, entry.step, (-down, up), EXACT
            )
            output = clamp_to_limits(previous + change)
        builder.append("output", (output,), index)
        return Affine(0, {output: entry.step})

    def _store_state(self, network_inputs: tuple[int, ...], point: list[Affine]) -> None:
        builder, values = self.builder, list(network_inputs)
        outputs = self.network.integer_outputs * self.mpc.history.depth
        values += [
            builder.round(point[i], o.step) for i, o in zip(self.past_indices, outputs, strict=True)
        ]
        for index, entry in self.state_formats.items():
            estimate = self._saturate_estimate(index, point[index], _CONFIG.model_tolerance)
            is_angle = self.mpc.inputs[index].periodic
            values.append(
                builder.round_angle(estimate) if is_angle else builder.round(estimate, entry.step)
            )
        for word, value in enumerate(values):
            builder.append("store", (value,), word)
