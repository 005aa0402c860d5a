from functools import cache
from itertools import product

import casadi as ca
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from mpc2c import MPC, Input, Parameter, Plant, State
from mpc2c.codegen.cost import cost
from mpc2c.errors import CheckError, InputError
from mpc2c.integer.quantize import quantize
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import get_region_bounds, simulate
from mpc2c.network.onnx_read import read_onnx
from mpc2c.network.onnx_write import to_onnx
from mpc2c.sampling.sample import SHARD_SIZE, generate_samples
from mpc2c.training.options import TrainOptions
from mpc2c.training.policy.evaluation import round_weights
from mpc2c.training.train import train_network
from mpc2c.validation.validate import validate_network
from support.plants import LQR, cart


@cache
def get_training_data(mpc):
    criteria = estimate_convergence_criteria(mpc)
    return criteria, generate_samples(criteria, SHARD_SIZE)


def train_controller(mpc, arguments=None, **options):
    trained = train_network(*get_training_data(mpc), TrainOptions(**options), **arguments or {})
    return trained, quantize(
        trained.network, trained.calibration_inputs, tolerance=trained.quantization_tolerance
    )


def test_linear_mpc_trains_to_its_gain():
    trained, quantized_network = train_controller(cart())
    assert quantized_network.sizes == (2, 1)
    np.testing.assert_allclose(quantized_network(np.eye(2) / 2).T, LQR / 2, rtol=2e-3)
    assert to_onnx(train_controller(cart())[0].network) == to_onnx(trained.network)


def test_the_network_grows_until_a_state_limit_holds():
    mpc = cart(2, speed=0.6)
    trained, quantized_network = train_controller(mpc)
    first, *_, last = trained.candidates
    assert not first.passed and first.note and first.sizes == (2, 1)
    assert last.passed and last.chosen
    result = validate_network(
        get_training_data(mpc)[0], quantized_network, counterexamples=trained.counterexamples
    )
    assert len(trained.counterexamples) > 10
    assert result.passed, result.reasons
    corners = np.array(list(product(*zip(*get_region_bounds(mpc), strict=True))))
    speeds = simulate(mpc, quantized_network, corners, 100).inputs[:, :, 1]
    assert 0.58 < abs(speeds).max() < 0.6 + 1e-3 * 1.2


class MemoryCheckpoint:
    """Interrupts a training at its first save of a network with a hidden layer."""

    arrays = None

    def load(self):
        return self.arrays

    def save(self, arrays):
        if self.arrays is None and len(arrays["sizes"]) > 2:
            self.arrays = dict(arrays)
            raise KeyboardInterrupt


def test_a_resumed_training_and_a_warm_start_skip_the_smaller_networks():
    mpc, notes = cart(2, speed=0.6), []
    arguments = {"checkpoint": MemoryCheckpoint()}
    with pytest.raises(KeyboardInterrupt):
        train_controller(mpc, arguments)
    resumed, _ = train_controller(mpc, arguments | {"note": notes.append})
    assert any(candidate.passed for candidate in resumed.candidates)
    assert notes and not any(note.startswith("2-1:") for note in notes)

    restarted, _ = train_controller(mpc, {"initial_network": resumed.network})
    assert [(c.sizes, c.passed) for c in restarted.candidates] == [(resumed.network.sizes, True)]


def test_at_the_time_limit_the_first_candidate_is_returned_with_its_reason():
    notes = []
    trained, _ = train_controller(cart(2, speed=0.6), {"note": notes.append}, time_limit_s=1e-6)
    (candidate,) = trained.candidates
    assert candidate.chosen and not candidate.passed and "violates" in candidate.note
    assert "--time-limit" in notes[-1]


def test_instruction_budget_is_met_or_rejected():
    mpc = cart(0.5)
    assert cost(train_controller(mpc, budget=80)[1]).instructions <= 80
    with pytest.raises(InputError, match="raise the budget"):
        train_controller(mpc, budget=5)


def test_fixed_architecture_is_used_and_rounds_like_its_onnx_file(tmp_path):
    trained, _ = train_controller(cart(), hidden=(5, 4), activation="tanh")
    assert trained.network.sizes == (2, 5, 4, 1)
    assert trained.network.layers[0].activation == "tanh"
    trained.network.layers[1].weight[:, 2] = 0  # as after widening
    (path := tmp_path / "policy.onnx").write_bytes(to_onnx(trained.network))
    expected = quantize(read_onnx(path), trained.calibration_inputs).to_json()
    assert (
        quantize(round_weights(trained.network), trained.calibration_inputs).to_json() == expected
    )


def test_a_reference_and_a_plant_parameter_are_inputs():
    plant = Plant(
        lambda x, u, p: {"level": u.flow - p.leak * ca.sqrt(x.level)},
        {"level": State("m", region=(0.5, 2))},
        {"flow": Input("m/s", limits=(0, 2))},
        {"leak": Parameter(region=(0.4, 0.8))},
    )

    def compute_cost(x, u, p):
        return (x.level - p.goal) ** 2 + 0.1 * (u.flow - p.leak * ca.sqrt(p.goal)) ** 2

    goal = Parameter("m", region=(0.8, 1.6), tracks="level")
    mpc = MPC(plant, 0.2, 10, compute_cost, parameters={"goal": goal})
    _, quantized_network = train_controller(mpc)
    rollouts = simulate(
        mpc, quantized_network, np.array([[2.0, 0.45, 0.85], [0.5, 0.75, 1.55]]), 60
    )
    np.testing.assert_allclose(rollouts.inputs[:, -1, 0], [0.85, 1.55], atol=0.015)


def test_training_stops_at_once_if_the_mpc_itself_never_settles():
    plant = Plant(
        lambda x, u: {"angle": x.rate, "rate": 30 * ca.sin(x.angle) - x.rate + 0.01 * u.torque},
        {"angle": State(region=(-0.5, 0.5)), "rate": State(region=(-2, 2))},
        {"torque": Input(limits=(-0.5, 0.5))},
    )
    with pytest.raises(CheckError, match="The MPC itself"):
        train_controller(MPC(plant, 0.02, 15, lambda x, u: x.angle**2 + x.rate**2 + u.torque**2))


def test_state_limit_holds_while_tracking_an_infeasible_reference():
    plant = Plant(
        lambda x, u: {"position": x.speed, "speed": u.force},
        {
            "position": State(region=(-0.2, 0.2)),
            "speed": State(region=(-0.3, 0.3), limits=(-0.6, 0.6)),
        },
        {"force": Input(limits=(-2, 2))},
    )
    mpc = MPC(
        plant,
        0.1,
        12,
        lambda x, u, p: 10 * (x.position - p.goal) ** 2 + x.speed**2 + 0.1 * u.force**2,
        parameters={"goal": Parameter(region=(0, 1.5), tracks="position")},
        reference={"goal": np.linspace(0, 1.5, 15)},
    )
    _, quantized_network = train_controller(mpc)
    initial_states = np.array([[-0.2, -0.3, 0], [-0.2, 0.3, 0], [0.2, -0.3, 0], [0.2, 0.3, 0]])
    rollouts = simulate(mpc, quantized_network, initial_states, 80)
    assert 0.57 < rollouts.inputs[:, :, 1].max() < 0.6 + 1e-3 * 1.2
    np.testing.assert_allclose(rollouts.inputs[:, -1, 0], 1.5, atol=0.02)


def test_multimodal_mpc_trains_to_a_controller_that_swings_up():
    plant = Plant(
        lambda x, u: {"angle": x.rate, "rate": u.torque - 9 * ca.sin(x.angle) - 0.1 * x.rate},
        {"angle": State("rad", periodic=True), "rate": State("rad/s", region=(-4, 4))},
        {"torque": Input(limits=(-5, 5))},
    )

    def compute_cost(x, u):
        return 5 * (1 + ca.cos(x.angle)) + 0.1 * x.rate**2 + 0.02 * u.torque**2

    mpc = MPC(plant, 0.1, 25, compute_cost, lambda x: 50 * (1 + ca.cos(x.angle)) + x.rate**2)
    criteria, (_, quantized_network) = (
        get_training_data(mpc)[0],
        train_controller(mpc, hidden=(10,)),
    )
    assert criteria.is_multimodal
    assert validate_network(criteria, quantized_network).passed

    state = np.zeros(2)
    for _ in range(100):
        torque = quantized_network(state[None]).item()
        state = solve_ivp(
            lambda _, x, torque=torque: [x[1], torque - 9 * np.sin(x[0]) - 0.1 * x[1]],
            (0, 0.1),
            state,
            rtol=1e-8,
        ).y[:, -1]
    assert abs(state[0] % (2 * np.pi) - np.pi) < 0.02 and abs(state[1]) < 0.05
