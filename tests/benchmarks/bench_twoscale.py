"""Maximum errors and CPU times of the two-scale solver, its baselines and EAFE, on one thread.

Arguments select parts: accuracy (about 15 minutes), ablation (2) or eafe (under 1).
"""

import os
import sys
import time
from dataclasses import replace

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from mpc2c.twoscale.benchmarks import BENCHMARKS
from mpc2c.twoscale.discretization import EafeSolver, build_shishkin_mesh, find_layers
from mpc2c.twoscale.problem import SolverOptions, build_grid_points
from mpc2c.twoscale.train import solve

SEEDS = (0, 1, 2)
ACCURACY_CASES = [
    ("boundary-layer", 1e-2, {}, 1e-5),
    ("boundary-layer", 5e-4, {}, 1e-5),
    ("boundary-layer", 1e-8, {}, 1e-4),
    ("boundary-layer", 5e-4, {"inputs": "paper", "steps": 250}, 1e-3),
    ("boundary-layer", 1e-2, {"loss": "penalised", "steps": 400}, 2e-2),
    ("constant-target", 5e-4, {}, 1.4e-3),
    ("interior-layer", 5e-4, {"steps": 250}, 1e-3),
    ("varying-flow", 5e-4, {"steps": 200}, 1e-3),
]
ABLATION_SECONDS = 10
ABLATION_CASES = {
    "defaults": SolverOptions(steps=40),
    "paper inputs": SolverOptions(steps=40, inputs="paper"),
    "plain inputs": SolverOptions(steps=40, inputs="plain"),
    "shared centers": SolverOptions(steps=40, separate_centers=False),
    "no continuation": SolverOptions(steps=40, successive=False),
    "uniform points": SolverOptions(steps=40, graded=False),
    "Adam": SolverOptions(steps=200, optimizer="adam"),
}


def measure_max_error(solution):
    """Use a grid independent of the solver's, graded toward the boundary and the center lines."""
    distances = np.geomspace(solution.problem.eps / 100, 0.5, 60)
    graded = np.r_[distances, 1 - distances, 0.5 - distances, 0.5 + distances]
    points = build_grid_points([np.union1d(np.linspace(0, 1, 101), graded)] * 2)
    return np.abs(solution(points) - solution.problem.evaluate_exact(points)).max()


def time_solve(problem, options, seed=0):
    start = time.process_time()
    return solve(problem, options, seed=seed), time.process_time() - start


def report_accuracy():
    for name, eps, options, target_error in ACCURACY_CASES:
        runs = [time_solve(BENCHMARKS[name](eps), SolverOptions(**options), seed) for seed in SEEDS]
        errors = [measure_max_error(solution) for solution, _ in runs]
        print(
            f"{name}, eps {eps:g} {options or ''}: errors",
            *(f"{error:.1e}" for error in errors),
            f"({max(errors) / target_error:.2f} of the target) in",
            *(f"{seconds:.0f}" for _, seconds in runs),
            "s",
            flush=True,
        )


def report_ablation():
    problem = BENCHMARKS["boundary-layer"](5e-4)
    solve(problem, SolverOptions(optimizer="adam", steps=1))  # torch imports torch.optim lazily
    for name, options in ABLATION_CASES.items():
        # Training has no time limit, so a short run calibrates the number of steps.
        calibration, seconds = time_solve(problem, options)
        step_count = round(calibration.step_count * ABLATION_SECONDS / seconds)
        solution, seconds = time_solve(problem, replace(options, steps=step_count))
        print(
            f"{name}: error {measure_max_error(solution):.1e}",
            f"after {solution.step_count} steps in {seconds:.0f} s",
            flush=True,
        )


def report_eafe():
    for name, eps in dict.fromkeys(case[:2] for case in ACCURACY_CASES):
        problem = BENCHMARKS[name](eps)
        errors = []
        for cell_count in (64, 128, 256):
            start = time.process_time()
            mesh = build_shishkin_mesh(problem.bounds, find_layers(problem), cell_count)
            solver = EafeSolver(problem, mesh)
            fields, seconds = solver.solve_problem(), time.process_time() - start
            errors.append(np.abs(fields - problem.evaluate_exact(solver.points)).max())
        print(
            f"EAFE {name}, eps {eps:g}: errors at 64, 128 and 256 cells per side",
            *(f"{error:.1e}" for error in errors),
            f"(order {np.log2(errors[1] / errors[2]):.2f}), the last in {seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    PARTS = {"accuracy": report_accuracy, "ablation": report_ablation, "eafe": report_eafe}
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
