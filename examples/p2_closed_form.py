"""Problem P2: compare the solver and the quantized network with the closed-form solution."""

import numpy as np
from common import run_from_command_line

import mpc2c
from mpc2c.solve import get_solver


def evaluate_closed_form(d):
    return np.column_stack([np.minimum(d[:, 0], d[:, 2]), d[:, 1]])


def compute_max_errors(problem, network, points_per_axis=41):
    """Evaluate on a grid that includes the corners and the active-set boundary d1 = d3."""
    axes = [np.linspace(signal.low, signal.high, points_per_axis) for signal in problem.inputs]
    d = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    outputs = {"solver": get_solver(problem).solve(d).outputs, "network": network(d)}
    return {name: np.abs(x - evaluate_closed_form(d)).max() for name, x in outputs.items()}


if __name__ == "__main__":
    network = run_from_command_line("p2", __doc__).controller
    print(f"Layer sizes: {network.sizes}")
    for name, error in compute_max_errors(mpc2c.load_model("p2").problem, network).items():
        print(f"Maximum error of the {name}: {error:.2g}")
