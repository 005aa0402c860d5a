"""The rank check on MPCs that are ill-conditioned, degenerate or multimodal."""

import casadi as ca
import numpy as np
import pytest

from mpc2c import MPC, Input, Plant, State
from mpc2c.problem.load import load_model
from mpc2c.rank.check import check_rank_condition
from mpc2c.rank.margins import MarginEstimator
from mpc2c.rank.report import RankReport, format_verdict
from mpc2c.sampling.sample import generate_samples
from mpc2c.solve import get_solver
from mpc2c.solve.kkt import KktPoints, KktSystem
from mpc2c.solve.solutions import Status
from support.programs import run_rank_check


def build_unstable_mpc(weight, horizon=100):
    plant = Plant(
        lambda x, u: {"x": 1.3 * x.x + u.u},
        states={"x": State("m", region=(-3, 3))},
        inputs={"u": Input("m", limits=(-1, 1))},
        discrete=True,
    )
    cost, terminal_cost = (lambda x, u: weight * x.x**2 + u.u**2), (lambda x: x.x**2)
    return MPC(plant, dt=1, horizon=horizon, cost=cost, terminal_cost=terminal_cost)


@pytest.mark.parametrize("weight", [1, 0])
def test_unstable_plant_with_long_horizon_has_only_kinks(weight):
    problem = build_unstable_mpc(weight)
    report = run_rank_check(problem, get_solver(problem), sample_count=60)
    assert (report.verdict, [f.kind for f in report.findings]) == ("holds", ["kink"])


def test_saturated_unstable_dynamics_satisfy_licq_at_long_horizon():
    kkt = KktSystem(build_unstable_mpc(1, horizon=200).nlp)
    multipliers = np.r_[np.zeros(200), np.tile([1, 0], 200)]  # every u(k) at its lower limit
    point = KktPoints(np.array([[10 / 3]]), np.tile([-1, 10 / 3], (1, 200)), multipliers[None])
    margins = MarginEstimator(kkt, point).compute_margins(point)
    assert margins.is_binding.sum() == 400
    assert margins.independence > 0.1
    assert not margins.is_saddle.any()


def test_rollouts_along_state_limits_have_full_rank():
    plant = Plant(
        lambda x, u: {"position": x.speed, "speed": u.acceleration},
        states={
            "position": State("m", region=(-2, 2), limits=(-2, 2)),
            "speed": State("m/s", region=(-1, 1), limits=(-1, 1)),
        },
        inputs={"acceleration": Input("m/s^2", limits=(-1, 1))},
    )
    problem = MPC(
        plant, dt=0.1, horizon=20, cost=lambda x, u: 10 * x.position**2 + 0.1 * u.acceleration**2
    )
    report = check_rank_condition(
        problem.nlp, generate_samples(problem, 1).solutions, get_solver(problem)
    )
    assert report.verdict == "holds"
    assert {finding.kind for finding in report.findings} == {"kink", "infeasible"}


def test_redundant_actuators_with_shared_weight_are_undetermined():
    plant = Plant(
        lambda x, u: {"speed": u.left + u.right - ca.sin(x.speed)},
        states={"speed": State("m/s", region=(-1, 1))},
        inputs={name: Input("N", limits=(-5, 5)) for name in ("left", "right")},
    )
    problem = MPC(plant, dt=0.1, horizon=15, cost=lambda x, u: x.speed**2 + (u.left + u.right) ** 2)
    report = run_rank_check(problem, get_solver(problem), sample_count=30)
    assert report.blocks_training
    assert report.findings[0].undetermined_outputs == ["left", "right"]


def test_swingup_jump_is_not_a_failure():
    problem = load_model("swingup").problem
    report = run_rank_check(problem, get_solver(problem), sample_count=100)
    assert report.verdict == "holds"
    assert {finding.kind for finding in report.findings} == {"kink", "jump"}
    assert "No proof was attempted" in report.proof.note


def test_coulomb_friction_is_named_with_its_smooth_form():
    plant = Plant(
        lambda x, u: [u.force - 0.5 * ca.sign(x.speed)],
        states={"speed": State("m/s", region=(-1, 1))},
        inputs={"force": Input("N", limits=(-5, 5))},
    )
    problem = MPC(plant, dt=0.05, horizon=2, cost=lambda x, u: x.speed**2 + 0.1 * u.force**2)
    solver = get_solver(problem)
    samples = solver.solve(np.linspace(0.5, 1, 8)[:, None])
    advice = "sign(speed) in dynamics with tanh(speed / eps)"
    report = check_rank_condition(problem.nlp, samples, solver)
    assert advice in format_verdict(RankReport.from_json(report.to_json()))
    samples.status[0] = Status.NOT_CONVERGED
    findings = check_rank_condition(problem.nlp, samples, solver).findings
    assert [advice in finding.advice for finding in findings if finding.kind == "unsolved"] == [
        True
    ]
