"""Algorithm 5.1 on problem P5, with the quantized network, the solver and SciPy as its QP solver.

P5 is to minimize (x1 - 5)^4 + (x2 - 3)^2 subject to 3 x1 - x2^2 + 2 <= 0. Each QP solver takes rows
of (x1, x2, lam) and returns rows of (mu, d1, d2): the next multiplier and the step.
"""

import numpy as np
from common import print_call_times, run_from_command_line
from scipy.optimize import minimize

import mpc2c
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.signals import get_bounds
from mpc2c.solve import get_solver

INITIAL_ITERATE = (0, 3.5, 0.5)
RESIDUAL_TOLERANCE = 0.003
MAX_STEPS = 20
MINIMIZER = (4.44046587, 3.91425569)


def compute_gradient(x1, x2):
    return np.array([4 * (x1 - 5) ** 3, 2 * (x2 - 3)])


def compute_residual(x1, x2, lam):
    """Return the norm of the Lagrangian's gradient."""
    return np.linalg.norm(compute_gradient(x1, x2) + lam * np.array([3, -2 * x2]))


def run_sqp(solve_qp):
    """Return the iterates as rows of (x1, x2, lam). An inexact QP solver may not converge."""
    iterates = [INITIAL_ITERATE]
    while compute_residual(*iterates[-1]) > RESIDUAL_TOLERANCE and len(iterates) <= MAX_STEPS:
        x1, x2, _ = iterates[-1]
        mu, d1, d2 = solve_qp(np.array(iterates[-1:]))[0]
        iterates.append((x1 + d1, x2 + d2, mu))
    return np.array(iterates)


def solve_qp_scipy(points):
    ((x1, x2, lam),) = points
    hessian_diagonal = np.array([12 * (x1 - 5) ** 2, 2 - 2 * lam])
    gradient = compute_gradient(x1, x2)
    normal, slack = np.array([-3, 2 * x2]), x2**2 - 3 * x1 - 2
    result = minimize(
        lambda d: (d @ (hessian_diagonal * d / 2 + gradient), hessian_diagonal * d + gradient),
        np.zeros(2),
        jac=True,
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda d: slack + normal @ d, "jac": lambda d: normal},
        tol=1e-10,
    )
    mu = (hessian_diagonal * result.x + gradient) @ normal / (normal @ normal)
    return np.array([[mu, *result.x]])


def build_qp_solvers(problem, quantized_network):
    solver = get_solver(problem)
    return {
        "network": CompiledPolicy(quantized_network),
        "solver": lambda points: solver.solve(points).outputs,
        "SciPy": solve_qp_scipy,
    }


def print_report(problem, quantized_network, call_count=1_000):
    solvers = build_qp_solvers(problem, quantized_network)
    for name, solve_qp in solvers.items():
        iterates = run_sqp(solve_qp)
        print(f"\n{name}\nstep        x1        x2       lam  |grad L|")
        for step, iterate in enumerate(iterates):
            row = (*iterate, compute_residual(*iterate))
            print(f"{step:4}" + "".join(f"{value:10.5f}" for value in row))
        print(f"distance to the minimizer: {np.linalg.norm(iterates[-1, :2] - MINIMIZER):.2g}")
    points = np.random.default_rng(0).uniform(*get_bounds(problem.inputs), (call_count, 3))
    print_call_times(solvers, points)


if __name__ == "__main__":
    result = run_from_command_line("p6", __doc__)
    error = result.summary["validate"]["standardised_mse"]
    print(f"Layer sizes: {result.controller.sizes}")
    print(f"Held-out mean squared error of the standardized outputs: {error:.2g}")
    print_report(mpc2c.load_model("p6").problem, result.controller)
