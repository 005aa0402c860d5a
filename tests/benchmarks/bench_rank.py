"""CPU time of the rank check against the horizon, and of solving a `Program` in bulk."""

import tempfile
from pathlib import Path
from time import process_time

import casadi as ca
import numpy as np

from mpc2c.problem.load import find_model, load_model
from mpc2c.rank.check import check_rank_condition
from mpc2c.signals import get_bounds
from mpc2c.solve import get_solver

SAMPLE_COUNT = 400
HORIZONS = (15, 30, 60, 120)


def measure_cpu_time(function, *arguments):
    start = process_time()
    return function(*arguments), process_time() - start


def sample_inputs(problem, count):
    return np.random.default_rng(0).uniform(
        *get_bounds(problem.inputs), (count, len(problem.inputs))
    )


def load_swingup(horizon):
    text = find_model("swingup").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "swingup.py")
        path.write_text(text.replace("horizon=60", f"horizon={horizon}"), encoding="utf-8")
        return load_model(path).problem


def benchmark_check(name, problem):
    solver = get_solver(problem)
    samples = solver.solve(sample_inputs(problem, SAMPLE_COUNT))
    report, seconds = measure_cpu_time(check_rank_condition, problem.nlp, samples, solver)
    kinds = ", ".join(finding.kind for finding in report.findings)
    print(f"check {name:22} {seconds:5.1f} s  {report.verdict} ({kinds})", flush=True)
    return seconds


def measure_ipopt_rate(problem, count=300):
    nlp = problem.nlp
    x, p = ca.SX.sym("x", len(nlp.variables)), ca.SX.sym("p", len(nlp.inputs))
    f, h, g, _ = nlp.function(x, p)
    options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
    ipopt = ca.nlpsol("ipopt", "ipopt", {"x": x, "p": p, "f": f, "g": ca.vertcat(h, g)}, options)
    lower_bounds = [0] * h.numel() + [-np.inf] * g.numel()
    inputs = sample_inputs(problem, count)
    _, seconds = measure_cpu_time(lambda: [ipopt(p=p, lbg=lower_bounds, ubg=0) for p in inputs])
    return count / seconds


def benchmark_solver(name, count):
    problem = load_model(name).problem
    _, setup_time = measure_cpu_time(lambda: get_solver(problem).solve(sample_inputs(problem, 1)))
    solutions, seconds = measure_cpu_time(get_solver(problem).solve, sample_inputs(problem, count))
    rate, ipopt_rate = solutions.solved.sum() / seconds, measure_ipopt_rate(problem)
    print(
        f"solve {name:5} {rate:9,.0f} per second after {setup_time:.1f} s of setup; "
        f"IPOPT {ipopt_rate:,.0f} per second; {rate / ipopt_rate:.0f} times",
        flush=True,
    )


if __name__ == "__main__":
    for name, count in (("p2", 100_000), ("p6", 100_000), ("duct", 10_000)):
        benchmark_solver(name, count)
    for name in ("p6", "paper"):
        benchmark_check(name, load_model(name).problem)
    times = [benchmark_check(f"swingup, horizon {n}", load_swingup(n)) for n in HORIZONS]
    print(
        f"time grows as the horizon to the power {np.polyfit(*np.log([HORIZONS, times]), 1)[0]:.2f}"
    )
