"""Generate test vectors, and compare a target's outputs with the integer evaluator's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpc2c.integer.controller import IntegerController
from mpc2c.integer.network import IntegerNetwork
from mpc2c.link.session import Session
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.signals import Array, get_bounds

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_BOUNDARY_PROBABILITY = 0.3
_BISECTION_ITERATIONS = 16
_CHUNK_SIZE = 500
_SEGMENT_STEPS = 50
_AMPLITUDE_OCTAVES = 12
_EXTREME_PROBABILITY = 0.02
_RESET_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class HilResult:
    metrics: dict[str, Any]
    """JSON-serializable metrics for `summary.json`."""
    text: str
    reasons: list[str]
    """One message for each failure."""

    @property
    def passed(self) -> bool:
        return not self.reasons


def verify(
    session: Session,
    network: IntegerNetwork,
    count: int = 10_000,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    controller: IntegerController | None = None,
) -> HilResult:
    """Evaluate `count` test vectors on the target. Every output and flag must be bit-exact.

    If `controller` has a state, `count` consecutive steps and their states must be exact too.
    """
    inputs, chunks = generate_test_vectors(network, count, seed), []
    for start in range(0, count, _CHUNK_SIZE):
        chunks.append(session.evaluate(inputs[start : start + _CHUNK_SIZE]))
        progress("test vectors", min(count, start + _CHUNK_SIZE), count)
    mismatch_count, failures = compare_evaluations(network, inputs, np.concatenate(chunks))
    metrics, scope = {"target": session.target, "vectors": count}, f"{count:,} vectors"
    if controller is not None and controller.has_state:
        inputs, chunks = (
            generate_step_inputs(controller, count + int(_RESET_FRACTION * count), seed),
            [],
        )
        rows = np.arange(len(inputs))
        resets = (rows == 0) | (rows >= count)  # The extra rows test the initialization.
        for chunk in np.array_split(rows, 1 + len(rows) // _CHUNK_SIZE):
            chunks.append(session.advance(inputs[chunk], resets[chunk]))
            progress("consecutive steps", int(chunk[-1]) + 1, len(rows))
        step_mismatch_count, step_failures = compare_steps(
            controller, inputs, resets, np.concatenate(chunks)
        )
        mismatch_count, failures = mismatch_count + step_mismatch_count, failures + step_failures
        metrics, scope = metrics | {"steps": count}, f"{scope} and {count:,} consecutive steps"
    return HilResult(
        metrics | {"mismatches": mismatch_count},
        f"{mismatch_count:,} mismatches in {scope} on the {session.target} target",
        failures,
    )


def compare_evaluations(
    network: IntegerNetwork, inputs: Array, evaluations: Array
) -> tuple[int, list[str]]:
    """Return the number of rows with a wrong output or flag, and a message about the first."""
    outputs, flags = network.evaluate_q(inputs)
    return _report_mismatches(inputs, evaluations, outputs, flags)


def compare_steps(
    controller: IntegerController, inputs: Array, resets: Array, results: Array
) -> tuple[int, list[str]]:
    """Like `compare_evaluations`, for the consecutive `results` of `Session.advance`.

    Each step starts from the target's previous state, so all are checked in one batch. By
    induction from the first row, which must be a reset, the whole sequence is then exact.
    """
    states = np.roll(results["state"], 1, axis=0)
    states[resets] = controller.init_q(inputs[resets])[0]
    next_states, outputs, flags = controller.step_q(states, inputs)
    state_differs = (results["state"] != next_states).any(axis=1)
    mismatch_count, failures = _report_mismatches(inputs, results, outputs, flags)
    if state_differs.any() and not failures:
        return int(state_differs.sum()), [
            f"the target's state differs from the evaluator's after {state_differs.sum():,} of "
            f"{len(inputs):,} steps, first after step {state_differs.argmax()}"
        ]
    return mismatch_count, failures


def _report_mismatches(
    inputs: Array, evaluations: Array, outputs: Array, flags: Array
) -> tuple[int, list[str]]:
    differs = (evaluations["outputs"] != outputs).any(axis=1) | (evaluations["flags"] != flags)
    if not differs.any():
        return 0, []
    mismatch_count, row = int(differs.sum()), differs.argmax()
    return mismatch_count, [
        f"the target differs from the evaluator on {mismatch_count:,} of {len(inputs):,} inputs. "
        f"For {_format_row(inputs[row])} it returned {_format_row(evaluations['outputs'][row])} "
        f"with flags {evaluations['flags'][row]}, not {_format_row(outputs[row])} "
        f"with flags {flags[row]}"
    ]


def _format_row(row: Array) -> str:
    return np.array2string(row, separator=", ", threshold=12, max_line_width=200)


def generate_test_vectors(network: IntegerNetwork, count: int, seed: int = 0) -> Array:
    """Return int32 inputs (count, inputs): boundary, out-of-domain, unsaturated and uniform."""
    rng = np.random.default_rng(seed)
    input_count, group_size = len(network.inputs), count // 8
    shape = (group_size, input_count)
    low, high = (limit.astype(np.int64) for limit in network.domain_q)

    def sample_domain(row_count: int) -> Array:
        return rng.integers(low, high, (row_count, input_count), endpoint=True)

    boundaries = _list_boundaries(low, high)
    choices = rng.integers(len(boundaries), size=(2 * group_size, input_count))
    mixed = boundaries[choices, np.arange(input_count)]
    on_boundary = rng.random(shape) < _BOUNDARY_PROBABILITY
    groups = [
        boundaries,
        mixed[:group_size],
        np.where(on_boundary, mixed[group_size:], sample_domain(group_size)),
        rng.integers(_INT32_MIN, _INT32_MAX, shape) >> rng.integers(32, size=shape),
        _find_unsaturated(
            network, sample_domain(2 * group_size), sample_domain(2 * group_size), rng
        ),
        sample_domain(count),
    ]
    return np.concatenate(groups)[:count].astype(np.int32)


def _list_boundaries(low: Array, high: Array) -> Array:
    """Return rows of int32 extremes, and of values at and next to `low` and `high`."""
    values: list[Any] = [_INT32_MIN, _INT32_MAX, 0, -1, 1]
    values += [low - 1, low, low + 1, high - 1, high, high + 1]
    return np.clip(np.broadcast_arrays(*values), _INT32_MIN, _INT32_MAX).astype(np.int64)


def generate_step_inputs(controller: IntegerController, count: int, seed: int = 0) -> Array:
    """Return int32 inputs (count, inputs) for consecutive steps.

    They are noise around a level. The sizes of both change every few steps, from the whole region
    down to where the outputs do not saturate. Some values are replaced by extremes.
    """
    rng, shape = np.random.default_rng(seed), (count, len(controller.inputs))
    segments = np.arange(count) // _SEGMENT_STEPS
    level_sizes, noise_sizes = 2 ** -rng.uniform(0, _AMPLITUDE_OCTAVES, (2, count, 1))[:, segments]
    levels = level_sizes * rng.uniform(-1, 1, shape)[segments]
    fractions = levels + noise_sizes * rng.uniform(-1, 1, shape)
    low, high = get_bounds(controller.inputs)
    inputs = controller.encode((low + high) / 2 + fractions * (high - low) / 2)
    limits = np.array([(entry.low, entry.high) for entry in controller.integer_inputs], np.int64)
    boundaries = _list_boundaries(*limits.T)
    extremes = boundaries[rng.integers(len(boundaries), size=shape), np.arange(shape[1])]
    return np.where(rng.random(shape) < _EXTREME_PROBABILITY, extremes, inputs).astype(np.int32)


def _find_unsaturated(
    network: IntegerNetwork, starts: Array, ends: Array, rng: np.random.Generator
) -> Array:
    """Bisect each segment for a point where a random output lies between its values at the ends.

    A controller saturates over most of its domain, where wrong weights would go undetected.
    """
    if not len(starts):
        return starts
    selection = np.arange(len(starts)), rng.integers(len(network.outputs), size=len(starts))

    def evaluate(points: Array) -> Array:
        return network.evaluate_q(points.astype(np.int32))[0][selection].astype(float)

    start_outputs = evaluate(starts)
    levels = start_outputs + rng.random(len(starts)) * (evaluate(ends) - start_outputs)
    for _ in range(_BISECTION_ITERATIONS):
        midpoints = (starts + ends) // 2
        same_side = ((evaluate(midpoints) > levels) == (start_outputs > levels))[:, None]
        starts, ends = np.where(same_side, midpoints, starts), np.where(same_side, ends, midpoints)
    return starts
