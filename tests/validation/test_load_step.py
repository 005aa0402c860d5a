"""The set point under every disturbance: the checks of the declarations, and the load steps."""

from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest

from mpc2c import MPC, Disturbance, Input, Parameter, Plant, State
from mpc2c.errors import InputError
from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.validation.acceptance import check_load_steps
from mpc2c.validation.load_step import simulate_load_steps
from support.stateful import create_linear_network, get_policy, get_problem


def create_heater(loss=(0, 15), element_limits=None, **options):
    """At rest, power = 0.5 block + loss, and element = block + power."""
    plant = Plant(
        lambda x, u, p: [x.element - 1.5 * x.block - p.loss, u.power - x.element + x.block],
        {"block": State(region=(20, 60)), "element": State(region=(0, 99), limits=element_limits)},
        {"power": Input(limits=(0, 50))},
        {"loss": Disturbance(region=loss) if loss else 0.0},
    )
    defaults = {"cost": lambda x, u: (x.block - 40) ** 2 + 0.1 * u.power**2}
    return MPC(plant, 0.2, 10, **defaults | {"setpoint": {"block": 40}} | options)


UNTRACKED_GOAL = {
    "cost": lambda x, u, p: (x.block - p.goal) ** 2,
    "parameters": {"goal": Parameter(region=(30, 50))},
}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": (0, 31)}, "at loss = 31, the set point requires power = 51, beyond its limits"),
        ({"element_limits": (0, 70)}, "at loss = 15, .* violates the constraint 'element <= 70'"),
        ({"setpoint": {"block": 40, "element": 67.5}}, "no input holds it at its set point"),
        ({"setpoint": None}, "'block' would rest at 38.66, .* in `setpoint`"),
        (UNTRACKED_GOAL, "give 'goal' tracks='block'"),
        (UNTRACKED_GOAL | {"loss": None, "terminal_cost": "lqr"}, "give 'goal' tracks='block'"),
    ],
)
def test_declaration_that_would_leave_an_offset_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        create_heater(**options)


def test_parameter_that_only_weights_the_cost_needs_no_tracks():
    mpc = create_heater(
        cost=lambda x, u, p: p.weight * (x.block - 40) ** 2,
        parameters={"weight": Parameter(region=(1, 5))},
        setpoint=None,
    )
    assert mpc.target_function([15, 5])[0].nonzeros() == pytest.approx([40, 75], abs=0.01)


def create_criteria():
    """The criteria have only what a load step reads, so that no solver is compiled."""
    values = dict.fromkeys(field.name for field in fields(ConvergenceCriteria)) | {
        "solver": SimpleNamespace(mpc=get_problem("motor")),
        "settling_steps": np.zeros(5),
        "baseline_steps": 160,
    }
    return ConvergenceCriteria(**values)


def test_exported_controller_recovers_from_load_steps():
    criteria = create_criteria()
    steps = simulate_load_steps(criteria, get_policy("motor"))
    assert check_load_steps(criteria, steps).finding.endswith("set point in all 32 rollouts")
    fast = check_load_steps(criteria, replace(steps, extremes=np.array([[[0, -34], [0, 31]]])))
    assert fast.passed
    assert fast.finding.endswith("speed exceeds its soft limit of -30 by 4 rad/s")
    assert not check_load_steps(criteria, replace(steps, violations=np.full(32, 0.01))).passed
    assert not check_load_steps(criteria, replace(steps, flagged=np.arange(32) == 7)).passed


def test_controller_that_keeps_its_first_estimate_of_the_load_fails():
    network, estimates = create_linear_network(get_problem("motor")), []

    def compute_controls(inputs):
        estimates.append(inputs[:, -1].copy())
        return network(np.c_[inputs[:, :-1], estimates[min(len(estimates), 70) - 1]])

    criteria = create_criteria()
    check = check_load_steps(criteria, simulate_load_steps(criteria, compute_controls))
    assert not check.passed
    assert "After a step of load across the region, it leaves angle" in check.finding
