"""The direction check: jog each motor, and compare the encoders' response with the model's."""

from dataclasses import dataclass

import numpy as np

from mpc2c.errors import InputError
from mpc2c.link.live import LiveRig, describe_fault
from mpc2c.link.protocol import DriveState
from mpc2c.link.session import JogResponse
from mpc2c.signals import Array

_MIN_RESPONSE_RATIO = 0.2
_STANDSTILL_S = 0.5
_STANDSTILL_TIMEOUT_S = 30


@dataclass(frozen=True)
class MotorCheckResult:
    ratios: list[float]
    """The measured change over the predicted change, for each `JogResponse`."""
    text: str
    failures: list[str]


def check_motors(rig: LiveRig) -> MotorCheckResult:
    """The rig must be free to move, and in its power-up position."""
    description, lines, failures, ratios = rig.description, [], [], []
    for motor_index, output in enumerate(description.outputs):
        responses = [r for r in description.jog_responses if r.motor_index == motor_index]
        if not responses:
            raise InputError(
                f"a jog of {output.name} would move no encoder measurably: "
                "check its direction visually"
            )
        expected = np.array([response.change for response in responses])
        before = _wait_for_standstill(rig, responses, _MIN_RESPONSE_RATIO / 2 * abs(expected))
        measured = _measure_changes(rig, responses, before, _run_jog(rig, motor_index))
        names = np.array([description.inputs[response.state_index].name for response in responses])
        lines += [
            f"{output.name} changed {name} by {change:+.3g}; the model predicts {prediction:+.3g}"
            for name, change, prediction in zip(names, measured, expected, strict=True)
        ]
        failures += _diagnose_wiring(output.name, names, measured / expected)
        ratios += list(measured / expected)
    return MotorCheckResult(ratios, "\n".join(lines), failures)


def _diagnose_wiring(motor: str, state_names: Array, ratios: Array) -> list[str]:
    if unmoved := ", ".join(state_names[abs(ratios) < _MIN_RESPONSE_RATIO]):
        return [f"{motor} hardly moved {unmoved}: check the power and the wiring"]
    if (ratios < 0).all():
        return [f"the motor of {motor} turns the wrong way: change its `reverse` and flash again"]
    return [
        f"the encoder of {name} counts the wrong way: change its `reverse` and flash again"
        for name in state_names[ratios < 0]
    ]


def _measure_changes(
    rig: LiveRig, responses: list[JogResponse], before: Array, after: Array
) -> Array:
    """Return each speed's final value and each position's change, modulo 2^32 so angles wrap."""
    indices = [response.state_index for response in responses]
    origins = before["inputs"][indices] * np.array([not r.is_speed for r in responses])
    steps = [rig.description.inputs[index].step for index in indices]
    return np.asarray((after["inputs"][indices] - origins) * steps)


def _wait_for_standstill(rig: LiveRig, responses: list[JogResponse], tolerances: Array) -> Array:
    """Return the first record of an interval in which no state changes by its tolerance."""
    period_s, first_record = rig.description.period_us / 1e6, rig.wait_for_record()
    total_steps = standstill_steps = 0
    while standstill_steps * period_s < _STANDSTILL_S:
        if total_steps * period_s > _STANDSTILL_TIMEOUT_S:
            raise InputError(
                f"the rig is still moving after {_STANDSTILL_TIMEOUT_S} s: stop it, and try again"
            )
        for record in rig.poll():
            if record["drive"]:
                raise InputError("the rig is running: stop it with its button, and try again")
            total_steps += 1
            standstill_steps += 1
            if (abs(_measure_changes(rig, responses, first_record, record)) > tolerances).any():
                standstill_steps, first_record = 0, record
    return first_record


def _run_jog(rig: LiveRig, motor_index: int) -> Array:
    """Return the first record after the jog."""
    start_step = rig.jog(motor_index)
    while True:
        for record in rig.poll():
            if record["step"] > start_step and record["drive"] == DriveState.OFF:
                if fault := int(record["fault"]):
                    raise InputError(f"the jog was stopped by {describe_fault(fault)}")
                return np.asarray(record)
