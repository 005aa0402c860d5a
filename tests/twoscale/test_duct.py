import runpy

import numpy as np
from scipy.optimize import lsq_linear

from mpc2c.problem.load import find_model
from mpc2c.solve import get_solver


def test_heater_powers_match_bounded_least_squares():
    duct = runpy.run_path(str(find_model("duct")))
    cell_count, dx, cooling_rate = duct["CELL_COUNT"], duct["dx"], duct["COOLING_RATE"]
    convection, diffusion = duct["SPEED"] / dx, duct["DIFFUSIVITY"] / dx**2
    matrix = (convection + 2 * diffusion + cooling_rate) * np.eye(cell_count)
    matrix -= (convection + diffusion) * np.eye(cell_count, k=-1)
    matrix -= diffusion * np.eye(cell_count, k=1)
    matrix[-1, -1] -= diffusion
    heater_response = np.linalg.solve(matrix, duct["heater_profiles"] / duct["HEAT_CAPACITY"])

    def solve_powers(inflow, target):
        forcing = np.full(cell_count, cooling_rate * duct["ROOM_TEMPERATURE"])
        forcing[0] += (convection + diffusion) * inflow
        deficit = np.sqrt(dx) * (target - np.linalg.solve(matrix, forcing))
        rows = np.r_[np.sqrt(dx) * heater_response, 10 * np.eye(3)]
        return lsq_linear(rows, np.r_[deficit, 0, 0, 0], (0, duct["MAX_POWER"]), "bvls").x

    inputs = np.array([[5.0, 40], [25, 20], [15, 28], [24, 22]])
    expected = np.array([solve_powers(*row) for row in inputs])
    assert (expected.min(), expected.max()) == (0, duct["MAX_POWER"])
    actual = get_solver(duct["problem"]).solve(inputs).outputs
    np.testing.assert_allclose(actual, expected, atol=1e-6)
