"""Measure the execution time of a controller's step with the target's own counter."""

from typing import Any

import numpy as np

from mpc2c.hil.verify import (
    HilResult,
    compare_evaluations,
    compare_steps,
    generate_step_inputs,
    generate_test_vectors,
)
from mpc2c.integer.controller import IntegerController
from mpc2c.integer.network import IntegerNetwork
from mpc2c.link.protocol import Board
from mpc2c.link.session import Session
from mpc2c.signals import Array

_UNITS = {Board.NATIVE: "nanoseconds", Board.EMULATOR: "instructions", Board.ESP32: "cycles"}


def measure_timing(
    session: Session,
    network: IntegerNetwork,
    count: int = 1_000,
    seed: int = 0,
    controller: IntegerController | None = None,
) -> HilResult:
    """Time `count` calls of `policy_eval_q`, or of `policy_step_q` if `controller` has a state.

    The test fails if any output is wrong.
    """
    if controller is not None and controller.has_state:
        inputs, resets = generate_step_inputs(controller, count, seed), np.arange(count) == 0
        evaluations = session.advance(inputs, resets)
        failures = compare_steps(controller, inputs, resets, evaluations)[1]
    else:
        inputs = generate_test_vectors(network, count, seed)
        evaluations = session.evaluate(inputs)
        failures = compare_evaluations(network, inputs, evaluations)[1]
    elapsed, unit = evaluations["elapsed"], _UNITS[session.board]
    statistics = _compute_statistics(elapsed)
    metrics: dict[str, Any] = {
        "target": session.target,
        "timing": {"unit": unit, "runs": count, **statistics},
    }
    text = f"{_format_statistics(statistics, 0)} {unit}"
    if session.board is Board.EMULATOR:
        metrics["instructions"] = statistics["max"]
    if session.board is Board.ESP32:
        microseconds = _compute_statistics(elapsed / session.counter_mhz)
        metrics["timing"] |= {"microseconds": microseconds, "clock_mhz": session.counter_mhz}
        text += f"; {_format_statistics(microseconds, 2)} microseconds at {session.counter_mhz} MHz"
    text += f", over {count:,} evaluations on the {session.target} target"
    return HilResult(metrics, text, failures)


def _compute_statistics(times: Array) -> dict[str, float]:
    values = times.min(), times.mean(), times.max(), times.std()
    names = "min", "mean", "max", "deviation"
    return {name: value.item() for name, value in zip(names, values, strict=True)}


def _format_statistics(statistics: dict[str, float], decimals: int) -> str:
    return ", ".join(f"{name} {value:,.{decimals}f}" for name, value in statistics.items())
