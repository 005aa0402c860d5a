"""The shipped swing-up network, run from the counts of its two encoders."""

from dataclasses import replace

import numpy as np
import pytest

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.estimation.synthesis import build_controller
from mpc2c.files import ASSET_ROOT
from mpc2c.hil.verify import compare_steps, generate_step_inputs
from mpc2c.integer.fixed_point import ANGLE_STEP, INT32_MAX, INT32_MIN
from mpc2c.integer.layers import IntegerInput
from mpc2c.integer.network import IntegerNetwork
from mpc2c.loop.rollout import sample_region, simulate
from mpc2c.signals import wrap_angle
from support.stateful import get_problem
from support.targets import run_firmware


@pytest.fixture(scope="module")
def controller():
    """The model's fourth state is the wheel's angle, which the network ignores."""
    mpc = get_problem("pendulum")
    network = IntegerNetwork.from_json((ASSET_ROOT / "firmware/generated/integer.json").read_text())
    wheel_angle = IntegerInput(ANGLE_STEP, INT32_MIN, INT32_MAX, 0.0)
    network = replace(
        network,
        inputs=(*network.inputs, mpc.inputs[3]),
        integer_inputs=(*network.integer_inputs, wheel_angle),
    )
    return build_controller(mpc, network)


def test_pendulum_swings_up_from_encoder_counts(controller):
    mpc, policy = get_problem("pendulum"), CompiledPolicy(controller.network, controller)
    count_angles, state = 2 * np.pi / np.array([4000, 980]), None

    def compute_controls(inputs):
        nonlocal state
        angles = np.c_[inputs[:, 0], inputs[:, 3] - inputs[:, 0]]
        readings = count_angles * np.floor(angles / count_angles)
        state = policy.init(readings)[0] if state is None else state
        state, controls, _ = policy.step(state, readings)
        return controls

    initial_states = sample_region(mpc, 300, np.random.default_rng(0))
    rollouts = simulate(mpc, compute_controls, initial_states, 500, observed=False)
    assert abs(wrap_angle(rollouts.inputs[:, -50:, 0] - np.pi)).max() < 0.02


def test_emulator_matches_specification_within_400_instructions(controller, tmp_path):
    inputs = generate_step_inputs(controller, 5_000)
    resets = np.arange(len(inputs)) == 0
    with run_firmware(tmp_path, controller.network, "emulator", controller=controller) as session:
        results = session.advance(inputs, resets)
    assert compare_steps(controller, inputs, resets, results) == (0, [])
    assert results["elapsed"].max() <= 400
