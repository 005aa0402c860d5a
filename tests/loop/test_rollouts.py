import numpy as np
import pytest
from scipy.integrate import solve_ivp

from mpc2c import MPC, Input, Parameter, Plant, State
from mpc2c.loop.baseline import simulate_baseline
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import simulate
from mpc2c.loop.steady_state import find_steady_states
from mpc2c.solve.mpc import MpcSolver
from support.plants import LQR, A, B, P, built_in, cart


def test_the_plant_follows_its_differential_equation():
    mpc = built_in("swingup")
    constants = list(mpc.constants.values())
    rollouts = simulate(mpc, lambda x: np.full((1, 1), 0.1), np.array([[20.0, 3, -5]]), 25)

    def compute_derivative(_, x):
        return mpc.plant.function(x, 0.1, constants).nonzeros()

    expected = solve_ivp(compute_derivative, (0, 0.5), [20.0, 3, -5], rtol=1e-10, atol=1e-10).y[
        :, -1
    ]
    np.testing.assert_allclose(rollouts.inputs[0, -1], expected, atol=1e-3)


def test_the_mpcs_closed_loop_cost_is_the_riccati_value():
    mpc, initial_state = cart(), np.array([0.8, -0.3])
    rollouts = simulate(mpc, RecedingHorizonController(mpc), initial_state[None], 150)
    assert rollouts.costs.sum() == pytest.approx(initial_state @ P @ initial_state)
    expected = np.linalg.matrix_power(A + B @ LQR, 10) @ initial_state
    np.testing.assert_allclose(rollouts.inputs[0, 10], expected, atol=1e-8)


def test_initial_angles_whole_turns_apart_give_the_same_rollout():
    mpc = built_in("swingup")
    initial_states = np.array([[0.5, 1, 0], [0.5 - 6 * np.pi, 1, 0]])
    rollouts = simulate(mpc, RecedingHorizonController(mpc), initial_states, 100)
    np.testing.assert_allclose(rollouts.outputs[0], rollouts.outputs[1], atol=1e-5)
    np.testing.assert_allclose(rollouts.costs[0], rollouts.costs[1], atol=1e-3)


def test_violation_is_a_fraction_of_the_constraint_range():
    rollouts = simulate(cart(speed=0.6), lambda x: np.ones((1, 1)), np.array([[0, 0.5]]), 4)
    np.testing.assert_allclose(
        rollouts.violations[0], np.array([0, 0.1, 0.2, 0.3]) / 1.2, atol=1e-12
    )


def test_parameters_follow_the_reference_and_its_last_row_holds():
    mpc = cart(parameters={"goal": Parameter(region=(0, 1))}, reference={"goal": [0.1, 0.2, 0.3]})
    rollouts = simulate(mpc, lambda x: x[:, 2:], np.array([[0, 0, 0.1], [0, 0, 0.7]]), 5)
    assert rollouts.outputs[..., 0].tolist() == [[0.1, 0.2, 0.3, 0.3, 0.3], [0.7] * 5]


def test_only_rollouts_that_converge_to_the_target_are_settled():
    criteria, initial_state = estimate_convergence_criteria(cart()), np.array([[0.9, 0.2]])

    def is_settled(controller):
        return criteria.get_settled_mask(
            simulate(criteria.mpc, controller, initial_state, criteria.steps)
        )[0]

    assert is_settled(lambda x: x @ LQR.T)
    assert not is_settled(lambda x: x @ LQR.T + 0.2)
    assert not is_settled(lambda x: -x[:, :1])
    assert not is_settled(lambda x: np.full((1, 1), np.nan))


def test_slow_loop_gets_longer_rollouts():
    slow = cart(cost=lambda x, u: x.position**2 + 30 * x.speed**2 + u.force**2, terminal_cost=None)
    criteria = estimate_convergence_criteria(slow)
    assert criteria.steps > 2 * estimate_convergence_criteria(cart()).steps
    assert simulate_baseline(criteria, np.array([[1.0, 0.5]]))[1].all()


def test_diverging_baseline_rollout_is_not_a_success():
    criteria = estimate_convergence_criteria(built_in("balance"))
    initial_states = np.array([[np.pi + 0.1, 0, 0], [np.pi + 0.3, 2, 0]])
    assert simulate_baseline(criteria, initial_states)[1].tolist() == [True, False]


@pytest.mark.parametrize(("control_weight", "at_set_point"), [(0.001, True), (1.0, False)])
def test_equilibrium_is_the_set_point_unless_the_steady_state_is_far_from_it(
    control_weight, at_set_point
):
    plant = Plant(
        lambda x, u: {"level": u.flow - x.level},
        {"level": State(region=(0, 2))},
        {"flow": Input(limits=(0, 3))},
    )

    def cost(x, u):
        return (x.level - 1) ** 2 + control_weight * u.flow**2

    criteria = estimate_convergence_criteria(MPC(plant, 0.2, 40, cost, setpoint={"level": 1}))
    assert criteria.nominal.inputs[0] == pytest.approx([1 / (1 + control_weight)], abs=1e-3)
    assert (criteria.equilibrium.input[0] == 1) == at_set_point


def test_plant_is_integrated_accurately_whatever_the_mpc_predicts_with():
    plant = Plant(
        lambda x, u: {"position": x.speed, "speed": u.force - 400 * x.position},
        {"position": State(region=(-0.1, 0.1)), "speed": State(region=(-2, 2))},
        {"force": Input(limits=(-1, 1))},
    )
    mpc = MPC(plant, 0.05, 5, lambda x, u: x.speed**2 + u.force**2, integrator="euler")
    rollouts = simulate(mpc, lambda x: np.zeros((1, 1)), np.array([[0.1, 0]]), 20)
    expected = 0.1 * np.cos(20 * 0.05 * np.arange(21))
    np.testing.assert_allclose(rollouts.inputs[0, :, 0], expected, atol=3e-5)


def test_steady_state_follows_a_load_and_an_input_limit():
    plant = Plant(
        lambda x, u, p: {"speed": u.torque - p.load - x.speed},
        {"speed": State(region=(-1, 1))},
        {"torque": Input(limits=(-0.3, 0.3))},
        {"load": Parameter(region=(-1, 1))},
    )
    mpc = MPC(plant, 0.1, 100, lambda x, u: x.speed**2 + u.torque**2)
    loads = np.linspace(-1, 1, 9)
    steady_states, torques = (
        find_steady_states(MpcSolver(mpc), loads[:, None]),
        np.clip(loads / 2, -0.3, 0.3),
    )
    np.testing.assert_allclose(steady_states.outputs[:, 0], torques, atol=1e-4)
    np.testing.assert_allclose(steady_states.inputs[:, 0], torques - loads, atol=1e-4)


def test_tolerances_do_not_depend_on_how_the_mpc_behaves():
    for mpc in (cart(), cart(force=0.2), cart(cost=lambda x, u: (x.position - 0.7) ** 2)):
        assert estimate_convergence_criteria(mpc).tolerances[:2] == pytest.approx([0.02, 0.01])


def test_state_outside_the_cost_is_free_and_may_not_grow():
    mpc = cart(cost=lambda x, u: x.speed**2 + u.force**2, terminal_cost=None)
    criteria, initial_state = estimate_convergence_criteria(mpc), np.array([[0.5, 0.2]])
    assert criteria.get_free_mask(criteria.steps).tolist() == [True, False, False]

    def is_settled(controller):
        return criteria.get_settled_mask(simulate(mpc, controller, initial_state, criteria.steps))[
            0
        ]

    assert is_settled(lambda x: -x[:, 1:])
    assert not is_settled(lambda x: 0.002 * x[:, :1] - x[:, 1:])
