from functools import cache
from types import SimpleNamespace

import casadi as ca
import numpy as np
import pytest

from mpc2c import Program, load_model
from mpc2c.codegen.cost import cost
from mpc2c.errors import InputError
from mpc2c.integer.quantize import quantize
from mpc2c.network.onnx_read import read_onnx
from mpc2c.network.onnx_write import to_onnx
from mpc2c.sampling.sample import generate_samples
from mpc2c.training.options import TrainOptions
from mpc2c.training.regression.search import train_program
from mpc2c.validation.accuracy import validate_accuracy
from support.programs import REFERENCE_PROGRAMS, build_program

GRID = np.linspace(-1, 1, 2001)[:, None]


def run_training(problem, seed=0, **options):
    return train_program(problem, generate_samples(problem, 1), TrainOptions(**options), seed=seed)


def quantize_result(result):
    return quantize(
        result.network, result.calibration_inputs, tolerance=result.quantization_tolerance
    )


def get_chosen_candidate(result):
    (candidate,) = [candidate for candidate in result.candidates if candidate.chosen]
    return candidate


@cache
def build_sine_program():
    """Return a program whose solution is sin(3 d)."""
    return build_program(lambda x, y, d: (x - ca.sin(3 * d)) ** 2 + y**2, outputs="x")


def test_output_limit_from_a_nonlinear_constraint_needs_no_hidden_layer():
    problem = build_program(
        lambda x, y, d: (x - d) ** 2 + y**2, lambda x, y, d: {"cap": x**3 + x - 0.625}
    )
    quantized = quantize_result(run_training(problem))
    assert quantized.sizes == (1, 2)
    np.testing.assert_allclose(quantized(GRID), np.minimum(GRID, 0.5) * [1, 0], atol=2e-3)


def test_output_that_is_zero_up_to_rounding_is_treated_as_constant():
    problem = build_program(
        lambda x, y, d: (x + 0.3 * y - 0.7 * d) ** 2 + (x - 1.7 * y - 0.7 * d) ** 2
    )
    quantized = quantize_result(run_training(problem))
    assert quantized.sizes == (1, 2)
    assert validate_accuracy(problem, quantized).passed


def test_piecewise_linear_solution_is_fitted_exactly_with_the_fewest_neurons():
    quantized = quantize_result(run_training(load_model("p2").problem))
    d = np.random.default_rng(0).uniform(0, 2, (5_000, 3))
    assert quantized.sizes == (3, 3, 2)
    np.testing.assert_allclose(quantized(d), np.c_[d[:, [0, 2]].min(axis=1), d[:, 1]], atol=2e-3)


def test_nonlinear_solution_meets_the_tolerance_in_unscaled_units():
    opti = ca.Opti()
    x, d = opti.variable(2), opti.parameter(2)
    opti.minimize(ca.sumsqr(x - d / 1e3 + 5))
    opti.subject_to(ca.sumsqr(x) <= 1)
    problem = Program(opti, {"d": (d, (5e3, 7e3))}, {"x": 1e-5 * x}, tolerance=0.02)
    points = np.stack(np.meshgrid(*[np.linspace(0, 2, 201)] * 2), axis=-1).reshape(-1, 2)
    expected = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1)
    actual = quantize_result(run_training(problem))(1e3 * (points + 5))
    assert np.abs(1e5 * actual - expected).max() <= 0.02


def test_onnx_round_trip_and_retraining_reproduce_the_evaluated_network(tmp_path):
    result = run_training(build_sine_program())
    (tmp_path / "policy.onnx").write_bytes(to_onnx(result.network))
    network = read_onnx(tmp_path / "policy.onnx")
    quantized = quantize(
        network, result.calibration_inputs, tolerance=result.quantization_tolerance
    )
    assert quantized.policy_id == quantize_result(result).policy_id
    assert cost(quantized).instructions == get_chosen_candidate(result).instructions
    assert to_onnx(run_training(build_sine_program()).network) == to_onnx(result.network)


@pytest.mark.parametrize(
    ("hidden", "activation"), [((), None), ((6,), "sigmoid"), ((5, 1), "tanh"), ((12, 9), "relu")]
)
def test_hidden_and_activation_options_fix_the_architecture(hidden, activation):
    result = run_training(build_sine_program(), hidden=hidden, activation=activation)
    assert result.network.sizes == (1, *hidden, 1)
    assert [layer.activation for layer in result.network.layers[:-1]] == [activation] * len(hidden)
    is_accurate = np.abs(quantize_result(result)(GRID) - np.sin(3 * GRID)).max() <= 0.02
    assert get_chosen_candidate(result).passed == is_accurate == bool(hidden)


def test_budget_selects_the_most_accurate_network_within_it():
    result = run_training(build_sine_program(), budget=55)
    within_budget = [c for c in result.candidates if c.instructions <= 55]
    assert get_chosen_candidate(result) == min(within_budget, key=lambda c: c.quality)
    assert get_chosen_candidate(result).quality < result.candidates[0].quality
    assert not get_chosen_candidate(result).passed
    with pytest.raises(InputError, match="over the budget of 3"):
        run_training(build_sine_program(), budget=3)


def test_discontinuity_stops_the_search_early_and_is_reported():
    problem = build_program(**REFERENCE_PROGRAMS["jump"][0])
    result = run_training(problem)
    assert not any(candidate.passed for candidate in result.candidates)
    assert max(candidate.instructions for candidate in result.candidates) < 1_000
    validation = validate_accuracy(problem, quantize_result(result))
    assert not validation.passed
    assert "jumps there" in validation.reasons[0]


def test_time_limit_returns_the_candidate_in_progress():
    problem, notes = build_sine_program(), []
    options = TrainOptions(hidden=(40, 40), time_limit_s=1e-9)
    result = train_program(problem, generate_samples(problem, 1), options, note=notes.append)
    assert [candidate.sizes for candidate in result.candidates] == [(1, 40, 40, 1)]
    assert notes[0].startswith("1-40-40-1 relu, ") and notes[0].endswith("% allowed")
    assert "time limit" in notes[1]


def test_resumed_search_trains_only_the_remaining_candidates_with_the_same_result():
    problem, saved, trained = build_sine_program(), [], []
    samples = generate_samples(problem, 1)
    checkpoint = SimpleNamespace(load=lambda: None, save=lambda arrays: saved.append(dict(arrays)))
    expected = train_program(problem, samples, TrainOptions(), checkpoint=checkpoint)
    checkpoint = SimpleNamespace(load=lambda: saved[-2], save=trained.append)
    actual = train_program(problem, samples, TrainOptions(), checkpoint=checkpoint)
    assert len(saved) > 2 and len(trained) == 1
    assert actual.candidates == expected.candidates
    assert to_onnx(actual.network) == to_onnx(expected.network)


def test_warm_start_begins_with_the_initial_network():
    problem = build_sine_program()
    initial = run_training(problem, hidden=(6,), activation="sigmoid").network
    options = TrainOptions(time_limit_s=1e-9)
    result = train_program(problem, generate_samples(problem, 1), options, initial_network=initial)
    np.testing.assert_allclose(result.network(GRID), initial(GRID), atol=1e-4)
