import math
import pickle

import casadi as ca
import numpy as np
import pytest

from mpc2c import MPC, Input, Parameter, Plant, State
from mpc2c.errors import InputError
from support.plants import A, B, built_in, cart


def make_lag_mpc(
    dynamics=lambda x, u: {"level": u.flow - x.level}, level=None, flow=None, **settings
):
    plant = Plant(
        dynamics,
        {"level": level or State(region=(-1, 1))},
        {"flow": flow or Input(limits=(-2, 2))},
        discrete=settings.pop("discrete", False),
    )
    defaults = {"dt": 0.1, "horizon": 5, "cost": lambda x, u: x.level**2 + u.flow**2}
    return MPC(plant, **(defaults | settings))


@pytest.mark.parametrize(
    ("build_problem", "message"),
    [
        (
            lambda: make_lag_mpc(lambda x, u: {"level": x.levle}),
            "no state named 'levle'.*mean 'level'",
        ),
        (lambda: make_lag_mpc(lambda x, u: {"lvel": u.flow}), "no state named 'lvel'"),
        (lambda: make_lag_mpc(lambda x, u: {}), "no value for the state 'level'"),
        (lambda: make_lag_mpc(lambda x, u: [u.flow, 0]), "must return a dict"),
        (lambda: make_lag_mpc(lambda x: {}), r"must take \(x, u\) or \(x, u, p\)"),
        (
            lambda: make_lag_mpc(lambda x, u: {"level": ca.sqrt(x.level)}),
            "dynamics of 'level' is nan at",
        ),
        (lambda: make_lag_mpc(lambda x, u: {"level": math.sin(x.level)}), "from casadi, not math"),
        (lambda: make_lag_mpc(lambda x, u: {"level": ca.SX.sym("k")}), "undeclared symbol k"),
        (
            lambda: make_lag_mpc(level=State(region=(1, -1))),
            r"'level' is reversed: write \(-1, 1\)",
        ),
        (lambda: make_lag_mpc(level=State()), "`region` of 'level' must be a pair"),
        (lambda: make_lag_mpc(level=State(region=(2, 3), limits=(0, 1))), "outside its limits"),
        (lambda: make_lag_mpc(level=State(periodic=True)), "when it shifts by 2 pi"),
        (lambda: make_lag_mpc(flow=Input()), "`limits` of 'flow' must be a pair"),
        (lambda: make_lag_mpc(dt=0), "dt must be positive"),
        (lambda: make_lag_mpc(dt=1e6), "substeps"),
        (lambda: make_lag_mpc(horizon=10**9), "horizon must be an integer from 1 to 1000"),
        (lambda: make_lag_mpc(horizon=2.5), "horizon must be an integer"),
        (lambda: make_lag_mpc(cost=lambda x, u: 3), "cost is constant"),
        (lambda: make_lag_mpc(cost=lambda x, u: ca.log(x.level)), "cost is nan"),
        (lambda: make_lag_mpc(setpoint={"height": 1}), "no state named 'height'"),
        (lambda: make_lag_mpc(setpoint={"level": 3}), "requires flow = 3, beyond its limits"),
        (
            lambda: make_lag_mpc(constraints=lambda x, u: {"c": x.level == 0}),
            "'c' must be one comparison",
        ),
        (lambda: make_lag_mpc(parameters={"flow": 1.0}), "'flow' is used twice"),
        (lambda: make_lag_mpc(reference={"r": [0]}), "no run-time parameter named 'r'"),
        (lambda: cart(setpoint={"speed": 0.4}), "no input holds 'speed' in steady state"),
    ],
)
def test_invalid_argument_raises_input_error(build_problem, message):
    with pytest.raises(InputError, match=message):
        build_problem()


def compute_next_state(mpc, x, u):
    return mpc.evaluate_stage(x, u, []).next_state.full().ravel()


def test_rk4_is_exact_on_a_double_integrator():
    np.testing.assert_allclose(
        compute_next_state(cart(), [0.3, -0.2], 2), A @ [0.3, -0.2] + B @ [2]
    )


def test_stiff_plant_uses_substeps():
    mpc = make_lag_mpc(lambda x, u: {"level": 80 * (u.flow - x.level)})
    assert compute_next_state(mpc, 1, 0) == pytest.approx(np.exp(-8), abs=1e-4)


def test_discrete_dynamics_are_not_integrated():
    mpc = make_lag_mpc(
        lambda x, u: {"level": 0.5 * x.level + u.flow}, discrete=True, setpoint={"level": 1}
    )
    assert compute_next_state(mpc, 1, 0.25) == 0.75
    assert mpc.equilibrium.output == pytest.approx([0.5])


def test_equilibrium_input_matches_analytic_value():
    np.testing.assert_allclose(built_in("reactor").equilibrium.output, [100, 300])
    np.testing.assert_allclose(built_in("quadrotor").equilibrium.output, 0.5 * 9.81 / 4)


def test_parameters_follow_the_states_and_constants_stay_named():
    parameters = {"weight": 3.0, "goal": Parameter("m", region=(0, 1), tracks="level")}
    mpc = make_lag_mpc(
        cost=lambda x, u, p: p.weight * (x.level - p.goal) ** 2, parameters=parameters
    )
    assert [signal.name for signal in mpc.inputs] == ["level", "goal"]
    assert mpc.nlp.constants == {"weight": 3.0}
    np.testing.assert_allclose(mpc.get_targets(np.array([[0.1, 0.8]])), [[0.8, 0.8]])


def test_transcription_names_variables_and_constraints():
    nlp = cart(speed=0.6, horizon=2, constraints=lambda x, u: {"power": u.force * x.speed <= 1}).nlp
    assert nlp.variables[:4] == ("force(1)", "position(2)", "speed(2)", "force(2)")
    variables = np.array([4, 0, 0.9, 0, 0, 0])
    constraints = dict(
        zip(nlp.inequalities, nlp.function(variables, [0, 0.5])[2].nonzeros(), strict=True)
    )
    assert constraints["force(1) <= 10"] == -6
    assert constraints["power at step 1"] == 1
    assert constraints["speed <= 0.6 at step 2"] == pytest.approx(0.3)


def test_equality_compares_content():
    assert pickle.loads(pickle.dumps(cart())) == cart()
    assert cart() != cart(force=9)
    assert cart() != cart(money=2)


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (lambda x, u: (x.level - 298) ** 2, 298),
        (lambda x, u: u.flow**2 - 20 * x.level, 300),
        (lambda x, u: -x.level, 330),
    ],
)
def test_undeclared_setpoint_is_the_equilibrium_of_least_cost(cost, expected):
    plant = Plant(
        lambda x, u: {"level": u.flow - (x.level - 290)},
        {"level": State(region=(295, 325), limits=(280, 330))},
        {"flow": Input(limits=(0, 100))},
    )
    mpc = MPC(plant, 0.1, 5, cost)
    assert mpc.setpoint == pytest.approx([expected], abs=1e-4)
    assert mpc.equilibrium.output == pytest.approx([expected - 290], abs=1e-4)
