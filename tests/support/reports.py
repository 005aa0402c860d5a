"""Hand-made `ReportData` for each kind of report, which needs no sampling or training."""

import numpy as np

from mpc2c import MPC, Input, Plant, State
from mpc2c.integer.quantize import quantize
from mpc2c.rank.report import ActiveSetResult, ProofResult, RankFinding, RankReport
from mpc2c.report.page import ReportData, StageSummary
from mpc2c.signals import Signal
from mpc2c.validation.accuracy import compute_error_metrics
from support.float_networks import create_random_network

DT, STEP_COUNT, START_COUNT = 0.02, 41, 40
WORST_ROW, WORST_RATIO = 7, 90
RETRAIN = "allow a larger network"
EXPORT = {
    "name": "policy",
    "instructions": 110,
    "estimated_cycles": 120,
    "code_bytes": 300,
    "data_bytes": 80,
    "stack_bytes": 48,
}
HIL = {"target": "emulator", "vectors": 10_000, "mismatches": 0}


def create_mpc_data(*, passed, state="position", unit="m"):
    """A double integrator. If it fails, its last rollout diverges, and so do heavy plants."""
    plant = Plant(
        lambda x, u: {state: x.speed, "speed": u.force},
        states={
            state: State(unit, region=(-1, 1)),
            "speed": State(f"{unit}/s", region=(-1, 1), limits=(-2, 2)),
        },
        inputs={"force": Input("N", limits=(-3, 3))},
    )
    mpc = MPC(plant, dt=DT, horizon=3, cost=lambda x, u: getattr(x, state) ** 2 + u.force**2)
    validation = _create_loop_metrics(mpc, passed)
    reasons = [f"{c['finding']}: {c['remedy']}." for c in validation["checks"] if not c["passed"]]
    candidate = {"activation": "relu", "measure": "cost ratio", "goal": 1.03, "passed": False}
    candidates = [
        {"sizes": [2, size, 1], "instructions": 20 * size, "quality": ratio, "chosen": size == 4}
        | {"note": f"Its closed-loop cost is {ratio} times the MPC's (allowed: 1.03)."}
        | candidate
        for size, ratio in ((2, 1.6), (4, validation["cost_ratio"]))
    ]
    summary = _create_summary("mpc", validation, reasons) | {"train": {"candidates": candidates}}
    arrays = _create_loop_arrays(passed)
    stages = _list_stages(validate=reasons)
    return ReportData(summary, stages, mpc.inputs, mpc.outputs, None, mpc, validation=arrays)


def _create_loop_metrics(mpc, passed):
    names, cost_ratio = [state.name for state in mpc.states], 1.05 if passed else 1.4
    levels = {"controller": 4, "mpc": 5, "required": 2.5, "tested": 10}
    sensor = {key: level / 100 for key, level in levels.items()}
    states = [{"name": state.name, "unit": state.unit} | sensor for state in mpc.states]
    delay = {"controller": 30 if passed else 10, "mpc": 40, "required": 20, "tested": 160}
    return {
        "kind": "closed_loop",
        "passed": passed,
        "checks": [
            {"passed": True, "finding": "The MPC is stable", "remedy": ""},
            {"passed": passed, "finding": f"Its cost ratio is {cost_ratio}", "remedy": RETRAIN},
            {"passed": passed, "finding": "Its delay margin", "remedy": "try another `seed`"},
            {"passed": passed, "finding": "Its rollouts", "remedy": RETRAIN},
        ],
        "thresholds": {
            "max_cost_ratio": 1.1,
            "max_failed_fraction": 0.005,
            "max_violation": 0.001,
            "max_flagged_fraction": 0.01,
            "min_margin_ratio": 0.5,
            "max_margin_failed_fraction": 0.1,
        },
        "margins": [
            {"name": "noise", "unit": "% of each state's scale", "states": states} | levels,
            {"name": "delay", "unit": "ms", "states": []} | delay,
        ],
        "uncertain": {} if passed else {"mass": {"value": 1.5, "low": 1, "high": 2}},
        "cost_ratio": cost_ratio,
        "worst_cost_ratio": 1.05 if passed else WORST_RATIO,
        "lost": 0 if passed else 10,
        "settled": START_COUNT - 10 * (not passed),
        "domain_starts": 8 if passed else None,
        "steady_state": dict.fromkeys(names, 0),
        "offset": dict.fromkeys(names, 1e-4),
        "free_states": [],
        "anchor_exact": True,
        "success_bound": 0.6,
        "searched_violation": None,
        **dict.fromkeys(("starts", "eligible", "compared", "mpc_kept"), START_COUNT),
        **dict.fromkeys(("steps", "cost_steps"), 100),
        **dict.fromkeys(("cost", "mpc_cost"), 2.5),
        **dict.fromkeys(("growth_rate", "mpc_growth_rate"), -3),
        **dict.fromkeys(("mpc_failed_fraction", "worst_excess", "left_domain"), 0),
    }


def _create_loop_arrays(passed):
    time, amplitudes = DT * np.arange(STEP_COUNT), np.array([0.8, -0.4, 0.6])

    def create_rollouts(rate):
        values = amplitudes[:, None, None] * np.exp(-rate * time)[:, None] * [1, -0.5, 2]
        return values[..., :2], values[..., 2:]

    (inputs, outputs), (mpc_inputs, mpc_outputs) = create_rollouts(3), create_rollouts(5)
    mpc_costs, masses = np.linspace(1, 4, START_COUNT), np.linspace(1, 2, START_COUNT)
    costs, settled = 1.05 * mpc_costs, (masses < 1.75) | passed
    if not passed:
        inputs[-1, 20:], inputs[-1, 30:] = 1e40, np.nan
        costs[WORST_ROW], costs[~settled] = WORST_RATIO * mpc_costs[WORST_ROW], np.inf
    constant_count, worst_label = (0, "worst cost ratio") if passed else (1, "not settled")
    return {
        "run_labels": np.array(["center", "typical", worst_label]),
        "run_constants": np.array([[1.1], [1.2], [1.9]])[:, :constant_count],
        "run_inputs": inputs,
        "run_outputs": outputs,
        "mpc_run_inputs": mpc_inputs,
        "mpc_run_outputs": mpc_outputs,
        "starts": np.random.default_rng(0).uniform(-1, 1, (START_COUNT, 2)),
        "constants": masses[:, None][:, :constant_count],
        "costs": costs,
        "mpc_costs": mpc_costs,
        "settled": settled,
        "succeeded": settled,
        "mpc_kept": np.ones(START_COUNT, bool),
        "nominal_mpc_kept": np.ones(START_COUNT, bool),
    }


def create_accuracy_data(kind, *, passed):
    """A program or a converted network, with one input and one output."""
    network = create_random_network((1, 4, 1))
    quantized, points = quantize(network), np.linspace(-1, 1, 50)[:, None]
    expected = network(points) + 0.1 * (not passed)
    metrics, arrays = compute_error_metrics(quantized, points, expected, np.ones(1), len(points))
    message = "The error is small." if passed else "The error is large. Raise `tolerance`."
    metrics |= {"tolerance": 0.01, "passed": passed, "reasons": [message]}
    reasons = [] if passed else [message]
    return ReportData(
        _create_summary(kind, metrics, reasons),
        _list_stages(validate=reasons),
        network.inputs,
        network.outputs,
        network,
        quantized_network=quantized,
        validation=arrays,
    )


def create_unvalidated_data():
    """A program whose rank check fails without blocking training, as `mpc2c check` leaves it."""
    finding = RankFinding("flat", True, 0.4, False, {"a": 0.5}, [], ["x"], [], "Flat.", "Weight x.")
    proof = ProofResult(False, "No proof.", [ActiveSetResult([], "0", ["0", "a + 2"])])
    summary = {"model": "model", "kind": "program", "passed": None, "reasons": [], "options": {}}
    return ReportData(
        summary,
        _list_stages(sample=[], check=["flat"]),
        [Signal("a", "V", 0, 1)],
        [Signal("x")],
        None,
        rank=RankReport(100, [finding], {}, proof),
    )


def _create_summary(kind, validation, reasons):
    return {
        "model": "model",
        "kind": kind,
        "passed": not reasons,
        "reasons": reasons,
        "options": {},
        "quantize": {"sizes": [2, 4, 1], "identity": "0123abcd"},
        "validate": validation,
        "export": EXPORT,
    } | ({} if reasons else {"hil": HIL})


def _list_stages(**reasons_by_stage):
    return [StageSummary(name, "done", reasons, 1.0) for name, reasons in reasons_by_stage.items()]
